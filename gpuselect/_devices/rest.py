"""Keeping the driver closed between looks at GPUs.

An administrator cannot reset a GPU while any process has the driver open, even one that only
watches another GPU.
"""

import contextlib
import time
import weakref
from collections.abc import Sequence

from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import DriverError

# Opening a real driver again takes about 10 ms of processor time, which is too much to spend on
# every look. So such a driver stays open for a while after a claim begins or its GPU is used.
_CHEAP_LOOK = 0.002
_RECENT_USE = 60.0
# After that the driver is closed, and a rest lasts this many times as long as a look.
_REST_FACTOR = 400
_LONGEST_REST = 10.0
# While some GPU needs a reset, even a working job's watcher rests, though not for as long.
_RESET_FACTOR = 10
_HEALTH_PERIOD = 10.0

# Those of this process whose GPUs have processes. They all share one session with the driver.
_needing_driver: "weakref.WeakSet[DriverRest]" = weakref.WeakSet()


class DriverRest:
    """Paces one thread that watches some GPUs."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._empty_since = self._rest_ends = self._health_read = time.monotonic()
        self._awaits_reset = False
        self._thread_time_before_look = 0.0
        self._has_closed = False
        # The processor time of the last two looks that had to open the driver.
        self._costs = (0.0, 0.0)

    def is_over(self) -> bool:
        if self._has_closed:
            self._thread_time_before_look = time.thread_time()
        return time.monotonic() >= self._rest_ends

    def after_look(self, gpus: Sequence[Gpu]) -> None:
        """Close the driver and begin a rest, unless these GPUs are or may soon be in use."""
        now = time.monotonic()
        if self._has_closed:
            self._costs = self._costs[1], time.thread_time() - self._thread_time_before_look
        # One look can be slow by chance, so the faster of the two counts.
        cost = min(self._costs)
        is_in_use = any(gpu.processes for gpu in gpus)
        if is_in_use:
            self._empty_since = now
        is_recent = now - self._empty_since < _RECENT_USE
        wants_driver = is_in_use or (is_recent and cost > _CHEAP_LOOK)
        if wants_driver and not self._is_reset_needed(now):
            _needing_driver.add(self)
        else:
            _needing_driver.discard(self)
        self._has_closed = not _needing_driver
        if self._has_closed:
            self._backend.close()
            factor = _RESET_FACTOR if is_recent else _REST_FACTOR
            self._rest_ends = now + min(factor * cost, _LONGEST_REST)

    def _is_reset_needed(self, now: float) -> bool:
        if now - self._health_read >= _HEALTH_PERIOD:
            self._health_read = now
            with contextlib.suppress(DriverError):
                self._awaits_reset = self._backend.needs_reset()
        return self._awaits_reset
