"""Drivers that hang, and letting go of the driver."""

import math
import os
import signal
import threading
import time

import pytest

from gpuselect._devices import watchdog
from gpuselect._errors import DriverError
from tests.standin import Card
from tests.support import GIB, PATIENCE, cli, holder, python_job, waiter, watchers


def until(condition):
    """For states that no process announces."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_callers_give_up_without_piling_up_and_the_driver_may_recover(monkeypatch):
    for limit in ("SHORT_TIMEOUT", "DEFAULT_TIMEOUT", "_GRACE"):
        monkeypatch.setattr(watchdog, limit, 0.2)
    dog, answers, calls = watchdog.Watchdog("Acme", "acme-smi"), threading.Event(), []
    for timeout in (None, 0, 0.1) * 3:
        with pytest.raises(DriverError, match="the Acme driver did not answer"):
            dog.call(lambda: calls.append(answers.wait()), timeout)
    answers.set()
    assert dog.call(lambda: dog.call(lambda: len(calls)), math.inf) <= 2


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        watchdog.Watchdog("Acme", "acme-smi").call(lambda: 1 / 0)


READ = """
    import math, os
    from gpuselect import DriverError
    from gpuselect._devices import watchdog
    from gpuselect._devices.backend import find_backend
    from gpuselect._interrupts import uninterrupted
    watchdog.SHORT_TIMEOUT = watchdog._GRACE = 0.3
    backend = find_backend("cuda", None)
"""


def test_a_process_can_fork_and_end_while_the_driver_hangs(driver):
    driver([Card()], hung=True)
    code = """
    try:
        backend.read(0.1)
    except DriverError as error:
        print(error)
    if os.fork():
        os.wait()
    """
    result = python_job(READ + code).finish()
    assert (result.returncode, "the NVIDIA driver did not answer" in result.stdout) == (0, True)


def test_a_wait_with_no_limit_says_so_and_ends_with_the_hang_or_ctrl_c(driver):
    machine = driver([Card()], hung=True)
    code = "    with uninterrupted(): print(len(backend.read(math.inf).gpus))"
    patient, interrupted = (python_job(READ + code) for _ in range(2))
    for job in (patient, interrupted):
        job.says("waiting for the NVIDIA driver")
    interrupted.signal(signal.SIGINT)
    assert "KeyboardInterrupt" in interrupted.finish().stderr
    machine.hung = False
    machine.save()
    assert patient.line() == "1"


def test_a_closed_driver_opens_again_for_the_next_reading(driver):
    machine = driver([Card(reserved=0)])
    code = """
    gpu = backend.read().gpus[0]
    for step in (backend.close, lambda: backend.free_memory(gpu)):
        print(step())
        input()
    """
    job = python_job(READ + code)
    assert (job.line(), machine.is_open_in(job.pid)) == ("None", False)
    job.tell()
    assert (job.line(), machine.is_open_in(job.pid)) == (str(80 * GIB), True)


def test_a_watcher_keeps_the_driver_open_only_while_its_gpu_has_a_process(driver, claims_dir):
    machine = driver([Card(processes=[(os.getpid(), GIB)])])
    holder()
    until(lambda: any(machine.is_open_in(each.name) for each in watchers(claims_dir)))
    (watcher,) = watchers(claims_dir)
    machine.cards[0].processes = []
    machine.save()
    until(lambda: not machine.is_open_in(watcher.name))


def test_a_request_gives_up_on_a_hung_driver_at_its_timeout(driver):
    driver([Card()], hung=True)
    result = cli("run", "--timeout=1s", "--", "true")
    assert (result.returncode, "NVIDIA driver did not answer" in result.stderr) == (69, True)


def test_a_waiter_sleeps_with_the_driver_closed(driver):
    machine = driver([Card()])
    holder()
    job = waiter()
    until(lambda: not machine.is_open_in(job.pid))
