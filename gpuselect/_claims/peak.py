"""The most memory that a claim is seen to use."""

import contextlib
import threading
from collections.abc import Callable, Sequence

from gpuselect._claims.usage import find_owners, memory_used_by
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu, capacity
from gpuselect._errors import GpuSelectError
from gpuselect._store.record import Record


class PeakMeter:
    """Samples a claim's GPUs. A figure is that of its fullest GPU; None until one is observed."""

    def __init__(self, record: Record, gpus: Sequence[Gpu], backend: Backend) -> None:
        self.peak: int | None = None
        self.latest: int | None = None
        # Everyone's use together, for when the driver does not say whose is whose.
        self.device_peak: int | None = None
        self._record = record
        self._gpus = gpus if backend.is_real else ()
        self._backend = backend
        self._stop = threading.Event()
        self._lock = threading.Lock()

    def sample(self) -> None:
        if not self._gpus:
            return
        with self._lock, contextlib.suppress(GpuSelectError, OSError):
            gpus = [self._backend.read_again(gpu) for gpu in self._gpus]
            owners = find_owners(gpus, [self._record], described=False)
            self.latest = _most(*(memory_used_by(self._record.id, gpu, owners) for gpu in gpus))
            self.peak = _most(self.peak, self.latest)
            if self.latest is None and not self.peak:
                # An early "nothing yet" must not pass for the peak of a job that cannot be seen.
                self.peak = None
            self.device_peak = _most(self.device_peak, *map(_in_use, gpus))

    def start(self, period: float, on_sample: Callable[[], None] | None = None) -> None:
        def run() -> None:
            # Short jobs are sampled sooner, but never in the way of their start.
            pause = min(period, 0.2)
            while not self._stop.wait(pause):
                self.sample()
                if on_sample:
                    on_sample()
                pause = min(period, pause * 1.2)

        if self._gpus:
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=run, name="gpuselect-peak", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()


def _most(*sizes: int | None) -> int | None:
    return max((size for size in sizes if size is not None), default=None)


def _in_use(gpu: Gpu) -> int | None:
    whole = capacity(gpu)
    return None if whole is None or gpu.memory_free is None else max(0, whole - gpu.memory_free)
