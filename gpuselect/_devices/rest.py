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

# A rest lasts this many times as long as a look. The factor grows by one every second, since a
# job that has left its GPU empty for long is less and less likely to be about to use it.
_FIRST_FACTOR, _LAST_FACTOR = 10, 200
_LONGEST_REST = 60.0
_HEALTH_PERIOD = 10.0

# The watchers in this process that keep the driver open. They all share one session with it.
_needing_driver: "weakref.WeakSet[DriverRest]" = weakref.WeakSet()


class DriverRest:
    """Paces one thread that watches some GPUs. Opening the driver again takes milliseconds."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._empty_since = self._look_began = self._rest_ends = time.monotonic()
        self._last_cost = 0.0
        self._health_read = self._look_began
        self._awaits_reset = False

    def is_over(self) -> bool:
        self._look_began = time.monotonic()
        return self._look_began >= self._rest_ends

    def after_look(self, gpus: Sequence[Gpu]) -> None:
        """Close the driver and begin a rest, unless a job is at work on one of these GPUs."""
        # Opening the driver for each look is too slow to catch a working job's short peaks. Those
        # are given up only while a reset is needed.
        if any(gpu.processes for gpu in gpus) and not self._is_reset_needed():
            _needing_driver.add(self)
            self._empty_since = self._look_began
            return
        _needing_driver.discard(self)
        if _needing_driver:
            return
        self._backend.close()
        now = time.monotonic()
        # One look can be slow only because the machine is busy, so the faster of two counts.
        cost = min(self._last_cost, now - self._look_began)
        self._last_cost = now - self._look_began
        factor = min(_FIRST_FACTOR + now - self._empty_since, _LAST_FACTOR)
        self._rest_ends = now + min(factor * cost, _LONGEST_REST)

    def _is_reset_needed(self) -> bool:
        if self._look_began - self._health_read >= _HEALTH_PERIOD:
            self._health_read = self._look_began
            with contextlib.suppress(DriverError):
                self._awaits_reset = self._backend.needs_reset()
        return self._awaits_reset
