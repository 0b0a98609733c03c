"""What a pool has while it runs: one claim, its workers, and a thread that feeds each of them."""

import contextlib
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from gpuselect._interrupts import interruptible, uninterrupted
from gpuselect._workers.pool_claim import Assignment, PoolClaim

_T = TypeVar("_T")

# A shutdown holds off Ctrl-C for this many seconds, in which an idle pool releases its GPUs.
_CLOSING_GRACE = 1.0


class Worker(Protocol):
    def run(self, task: Callable[[], _T]) -> _T: ...

    def dismiss(self) -> None: ...

    def wait(self) -> object: ...


class RunningPool:
    def __init__(self, claim: PoolClaim, make_worker: Callable[[Assignment], Worker]) -> None:
        self._claim = claim
        self._owner = os.getpid()
        self._workers = [make_worker(assignment) for assignment in claim.assignments()]
        self._here = threading.local()
        unfed = self._workers[::-1]
        self._threads = ThreadPoolExecutor(
            len(unfed), "gpuselect-worker", lambda: setattr(self._here, "worker", unfed.pop())
        )
        self._unfinished: set[Future[Any]] = set()
        self._closing = threading.Lock()
        self._is_closed = False
        # Held until the pool has closed. Unlike an Event, a lock cannot be broken by Ctrl-C.
        self._open = threading.Lock()
        self._open.acquire()
        # Close at exit. Unlike atexit, this runs before multiprocessing waits for its children, and
        # it works in such a child too. Priority 20 puts it before the closing of queues, at 10.
        self._at_exit = multiprocessing.util.Finalize(None, self._close, exitpriority=20)

    def submit(self, task: Callable[[], _T]) -> Future[_T]:
        # Interrupted halfway, the executor would lose track of a thread that it had started.
        with uninterrupted():
            future = self._threads.submit(self._run, task)
            self._unfinished.add(future)
            future.add_done_callback(self._unfinished.discard)
        return future

    def unlock_futures(self) -> None:
        """Ctrl-C inside a method of Future can leave it locked by the interrupted thread.

        Its worker could then never store the result, and the pool would never release its GPUs.
        """
        for future in list(self._unfinished):
            lock: Any = future._condition
            while lock._is_owned():
                lock.release()

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if self._owner != os.getpid():
            return
        with uninterrupted():
            self._claim.note_shutdown()
            self._threads.shutdown(wait=False, cancel_futures=cancel_futures)
            if not self._is_closed:
                self._start_closing()
            # A task or a callback that calls this must not wait, as it would be waiting for itself.
            if wait and not hasattr(self._here, "worker"):
                self._wait_until_closed()

    def abandon(self, cancel_futures: bool) -> None:
        """Shut down without waiting for tasks. If there are none, the GPUs are free on return."""
        with uninterrupted():
            self.shutdown(wait=False, cancel_futures=cancel_futures)
            if self._owner == os.getpid() and not self._unfinished:
                self._closes_soon()

    def _closes_soon(self) -> bool:
        if has_closed := self._open.acquire(timeout=_CLOSING_GRACE):
            self._open.release()
        return has_closed

    def _start_closing(self) -> None:
        try:
            # Closing runs in a thread, so that Ctrl-C can stop the caller's wait without
            # stopping the release.
            threading.Thread(target=self._close, name="gpuselect-shutdown").start()
        except RuntimeError:
            # From 3.12, Python starts no thread as it exits.
            self._close()

    def _wait_until_closed(self) -> None:
        if not self._closes_soon():
            with interruptible(), self._open:
                pass

    def _run(self, task: Callable[[], _T]) -> _T:
        worker: Worker = self._here.worker
        return worker.run(task)

    def _close(self) -> None:
        self._threads.shutdown()
        with self._closing, contextlib.ExitStack() as steps:
            if not self._is_closed:
                self._is_closed = True
                # These run in reverse order, and each runs even if another raises.
                steps.callback(self._open.release)
                steps.callback(self._at_exit.cancel)
                steps.callback(self._claim.release)
                for worker in self._workers:
                    steps.callback(worker.wait)
                for worker in self._workers:
                    steps.callback(worker.dismiss)
