"""Care in using a driver: not hanging with it, and closing it between looks."""

import _thread
import contextlib
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TypeVar

from gpuselect._base import proc
from gpuselect._base.errors import DriverError
from gpuselect._base.interrupts import interruptible
from gpuselect._base.messages import say_once
from gpuselect._base.records import Process
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu

# Calling a driver that may hang.
#
# A call into a hung driver cannot be interrupted. It therefore runs in a thread of its own, which
# the caller can leave behind and which does not keep the process from ending.

T = TypeVar("T")

# Without persistence mode, a healthy NVIDIA driver can take seconds to start.
DEFAULT_TIMEOUT = 15.0
# For the readings of one GPU, which a caller can do without.
SHORT_TIMEOUT = 1.0
# Even after the caller's timeout, the driver counts as hung only once it has been silent this long.
_GRACE = 2.0
_NOTICE_AFTER = 3.0
_CHECK_PERIOD = 0.25

# Modules that the caller is about to need. A wait for the driver is used to import them.
imports_while_waiting: set[str] = set()


def timeout_for_a_look(timeout: float | None) -> float | None:
    """For a command that takes a request but does not wait for GPUs, such as `pick`."""
    return timeout and min(timeout, DEFAULT_TIMEOUT)


class Watchdog:
    """Lets one call at a time into a driver, and limits how long callers wait for it."""

    # The thread that is inside the driver, and since when.
    _inside: int | None
    _entered: float | None
    # When the driver last answered, or was asked after a time in which nobody had asked it.
    _silent_since: float
    # The thread that holds the lock while it forks.
    _forking: int | None

    def __init__(self, driver: str, tool: str) -> None:
        self._driver = driver
        self._remedy = f"see whether `{tool}` hangs too, and look in `dmesg` for the cause"
        # How long the slowest call has taken, or None if none has returned yet.
        self._slowest: float | None = None
        self._reset()
        # A child must not be forked while a thread is inside the driver and holds its locks.
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._reset
        )

    def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        """Return function(), or raise DriverError. `timeout` is as `Backend.read` takes it."""
        # A timeout of 0 means "do not wait for other people", so a slow start is still allowed.
        if timeout is None or (timeout <= 0 and self._slowest is None):
            timeout = DEFAULT_TIMEOUT
        # A driver that was slow to open once will be as slow each time that it is opened again.
        grace = min(max(_GRACE, 2 * (self._slowest or 0)), DEFAULT_TIMEOUT)
        return self._call_in_thread(function, timeout, grace)

    def note_answer(self) -> None:
        """Call this between the steps of a long reading, so that a slow driver is not cut off."""
        self._silent_since = time.monotonic()

    def poll(self, function: Callable[[], T]) -> T:
        """For calls that are made many times a second.

        Nobody waits for a daemon thread, so it calls the driver itself and saves a second thread.
        """
        if threading.current_thread().daemon and self._inside != _thread.get_ident():
            return self._call_here(function)
        return self._call_in_thread(function, SHORT_TIMEOUT, grace=0)

    def _call_in_thread(self, function: Callable[[], T], limit: float, grace: float) -> T:
        if self._inside == _thread.get_ident():
            return function()
        # Time that the driver has already spent on an earlier call counts towards the limit.
        started = self._entered or time.monotonic()

        def time_left() -> float:
            extended = max(started, self._silent_since) + grace if grace else 0
            return max(started + limit, extended) - time.monotonic()

        if time_left() <= 0:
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
        if not self._wait(finished, time_left):
            raise self._no_answer()
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        return outcome[0][0]

    def _call_here(self, function: Callable[[], T]) -> T:
        with self._lock:
            self._inside = _thread.get_ident()
            entered = self._entered = self._silent_since = time.monotonic()
            try:
                return function()
            finally:
                self._inside = self._entered = None
                self._slowest = max(self._slowest or 0, time.monotonic() - entered)

    def _wait(self, finished: _thread.LockType, time_left: Callable[[], float]) -> bool:
        for name in imports_while_waiting.copy():
            import_module(name)
        # Short calls are made during clean-up too, which Ctrl-C must not cut short.
        if finished.acquire(timeout=max(0, min(time_left(), SHORT_TIMEOUT))):
            return True
        while (left := time_left()) > 0:
            if time.monotonic() - self._silent_since > _NOTICE_AFTER:
                say_once(
                    f"waiting for the {self._driver} driver, which is not answering; {self._remedy}"
                )
            with interruptible():
                if finished.acquire(timeout=min(left, _CHECK_PERIOD)):
                    return True
        return False

    def _no_answer(self) -> DriverError:
        return DriverError(f"the {self._driver} driver did not answer in time", self._remedy)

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
        self._silent_since = time.monotonic()


# Keeping the driver closed between looks at GPUs.
#
# An administrator cannot reset a GPU while any process has the driver open, even one that only
# watches another GPU. But opening it again takes about 10 ms, which is too much for every look.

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

    def __init__(self, backend: Backend, job: Process | None = None) -> None:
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
            files = (proc.open_files(pid) for pid in proc.descendants(self._job.pid))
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
