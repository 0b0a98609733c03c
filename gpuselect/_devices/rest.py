"""Keeping the driver closed between looks at GPUs.

An administrator cannot reset a GPU while any process has the driver open, even one that only
watches another GPU. But opening it again takes about 10 ms, which is too much for every look.
"""

import contextlib
import time
import weakref
from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import DriverError

# The driver stays open for this long after a claim has begun, or its GPUs have had a process.
_RECENT_USE = 60.0
# The seconds between looks after that, and while some GPU needs a reset.
_IDLE_REST, _RESET_REST = 4.0, 0.2
_HEALTH_PERIOD = 10.0
# A process opens one of these as it starts CUDA or HIP, and the GPUs cannot then be reset anyway.
_RUNTIME_FILES = frozenset(["/dev/nvidia-uvm", "/dev/kfd"])
_JOB_PERIOD = 0.5

# Those of this process that keep the driver open. They all share one session with it.
_needing_driver: "weakref.WeakSet[DriverRest]" = weakref.WeakSet()


class DriverRest:
    """Paces one thread that watches some GPUs for a job. `job` is that job's first process."""

    def __init__(self, backend: Backend, job: _processes.Process | None = None) -> None:
        self._backend = backend
        self._job = job
        self._next_look_at_job = 0.0
        self._last_use = self._rest_ends = self._health_read = time.monotonic()
        self._awaits_reset = False

    def is_over(self) -> bool:
        """A long rest ends early if the job starts to compute, which may be on any GPU."""
        now = time.monotonic()
        if self._job and now - self._last_use >= _RECENT_USE and now >= self._next_look_at_job:
            self._next_look_at_job = now + _JOB_PERIOD
            files = (_processes.open_files(pid) for pid in _processes.descendants(self._job.pid))
            if any(_RUNTIME_FILES.intersection(each.values()) for each in files):
                self._last_use = self._rest_ends = now
        return now >= self._rest_ends

    def after_look(self, gpus: Sequence[Gpu]) -> None:
        """Close the driver and begin a rest, unless these GPUs are or may soon be in use."""
        now = time.monotonic()
        if any(gpu.processes for gpu in gpus):
            self._last_use = now
        is_recent = now - self._last_use < _RECENT_USE
        if is_recent and now - self._health_read >= _HEALTH_PERIOD:
            self._health_read = now
            with contextlib.suppress(DriverError):
                self._awaits_reset = self._backend.needs_reset()
        if is_recent and not self._awaits_reset:
            _needing_driver.add(self)
        else:
            _needing_driver.discard(self)
        if not _needing_driver:
            self._backend.close()
            self._rest_ends = now + (_RESET_REST if is_recent else _IDLE_REST)
