"""Calling a driver that may hang.

A call into a hung driver cannot be interrupted. It therefore runs in a thread of its own, which
the caller can leave behind and which does not keep the process from ending.
"""

import _thread
import math
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from gpuselect._errors import DriverError
from gpuselect._interrupts import interruptible
from gpuselect._messages import say_once

T = TypeVar("T")

# Without persistence mode, a healthy NVIDIA driver can take seconds to start.
DEFAULT_TIMEOUT = 15.0
# For the readings of one GPU, which a caller can do without.
SHORT_TIMEOUT = 1.0
# For reading all GPUs, the driver gets this long even if the caller's own timeout is shorter.
_GRACE = 3.0


class Watchdog:
    """Lets one call at a time into a driver, and limits how long callers wait for it."""

    # The thread that is inside the driver, and since when.
    _inside: int | None
    _entered: float | None
    # The thread that holds the lock while it forks.
    _forking: int | None

    def __init__(self, driver: str, tool: str) -> None:
        self._driver = driver
        self._remedy = f"see whether `{tool}` hangs too, and look in `dmesg` for the cause"
        self._has_answered = False
        self._reset()
        # A child must not be forked while a thread is inside the driver and holds its locks.
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._reset
        )

    def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        """Return function(), or raise DriverError. `timeout` is as `Backend.read` takes it."""
        return self._call_in_thread(function, self._limit(timeout))

    def poll(self, function: Callable[[], T]) -> T:
        """For calls that are made many times a second.

        Nobody waits for a daemon thread, so it calls the driver itself and saves a second thread.
        """
        if threading.current_thread().daemon and self._inside != _thread.get_ident():
            return self._call_here(function)
        return self._call_in_thread(function, SHORT_TIMEOUT)

    def _call_in_thread(self, function: Callable[[], T], limit: float) -> T:
        if self._inside == _thread.get_ident():
            return function()
        # Time that the driver has already spent on an earlier call counts towards the limit.
        started = self._entered or time.monotonic()
        if time.monotonic() >= started + limit:
            raise self._no_answer()
        outcome: list[tuple[T] | BaseException] = []
        finished = _thread.allocate_lock()
        finished.acquire()

        def work() -> None:
            try:
                outcome.append((self._call_here(function),))
            except BaseException as error:
                outcome.append(error)
            finished.release()

        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:
            # There is no new thread at the limit of processes, or while Python exits.
            work()
        if not self._wait(finished, started, limit):
            raise self._no_answer()
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        return outcome[0][0]

    def _call_here(self, function: Callable[[], T]) -> T:
        with self._lock:
            self._inside, self._entered = _thread.get_ident(), time.monotonic()
            try:
                return function()
            finally:
                self._inside, self._entered, self._has_answered = None, None, True

    def _limit(self, timeout: float | None) -> float:
        # A timeout of 0 means "do not wait for other people", so a slow start is still allowed.
        if timeout is None or (timeout <= 0 and not self._has_answered):
            return DEFAULT_TIMEOUT
        return max(timeout, _GRACE)

    def _wait(self, finished: _thread.LockType, started: float, limit: float) -> bool:
        def wait_until(seconds: float) -> bool:
            left = started + min(seconds, limit) - time.monotonic()
            return finished.acquire(timeout=max(0, min(left, _thread.TIMEOUT_MAX)))

        # Short calls are made during clean-up too, which Ctrl-C must not cut short.
        if (done := wait_until(SHORT_TIMEOUT)) or limit <= SHORT_TIMEOUT:
            return done
        with interruptible():
            if (done := wait_until(_GRACE)) or limit <= _GRACE:
                return done
            say_once(
                f"waiting for the {self._driver} driver, which is not answering; {self._remedy}"
            )
            return wait_until(limit)

    def _no_answer(self) -> DriverError:
        return DriverError(f"the {self._driver} driver did not answer in time; {self._remedy}")

    def _before_fork(self) -> None:
        patience = (self._entered or math.inf) + SHORT_TIMEOUT - time.monotonic()
        if self._lock.acquire(timeout=max(0, min(patience, SHORT_TIMEOUT))):
            self._forking = _thread.get_ident()

    def _after_fork(self) -> None:
        if self._forking == _thread.get_ident():
            self._forking = None
            self._lock.release()

    def _reset(self) -> None:
        self._lock = _thread.allocate_lock()
        self._inside = self._entered = self._forking = None
