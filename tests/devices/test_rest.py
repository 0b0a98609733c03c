"""When a supervisor closes the driver, on a clock that the test moves."""

from types import SimpleNamespace

from gpuselect._devices import watchdog
from gpuselect._devices.gpu import Gpu

EMPTY = [Gpu(index=0, uuid="GPU-0", name="card", processes=())]


def test_a_driver_that_is_slow_to_open_is_reopened_rarely_and_yet_left_closed(monkeypatch):
    state = SimpleNamespace(now=0.0, spent=0.0, is_open=True)
    clock = SimpleNamespace(monotonic=lambda: state.now, thread_time=lambda: state.spent)
    monkeypatch.setattr(watchdog, "time", clock)
    backend = SimpleNamespace(close=lambda: setattr(state, "is_open", False), needs_reset=bool)
    pace = watchdog.DriverRest(backend)
    looks = []
    for tick in range(6000):
        state.now = tick / 10
        if pace.is_over():
            looks.append(state.now)
            state.spent += 0 if state.is_open else 0.01
            state.is_open = True
            pace.after_look(EMPTY)
    assert looks[:600] == [tick / 10 for tick in range(600)]
    assert not state.is_open and looks[-1] > 590
    assert state.spent < 600 * 0.003
