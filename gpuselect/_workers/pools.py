"""Executors whose workers each have a GPU."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar, Unpack

from gpuselect._base.errors import UsageError
from gpuselect._base.interrupts import (
    SureExit,
    interruptible,
    raise_held_off_interrupt,
    uninterrupted,
    when_block_is_left,
)
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._pinning.process import let_go
from gpuselect._scheduling.request import RequestOptions, Selectors
from gpuselect._workers.pool_workers import (
    Assignment,
    PoolClaim,
    WorkerProcess,
    claim_for_pool,
    refuse_unguarded_script,
)

_T = TypeVar("_T")
_P = ParamSpec("_P")
_Worker: TypeAlias = "WorkerProcess | _WorkerThread"


class _GpuPool(Executor):
    """The object that users hold. If they drop it, the pool closes once its tasks have ended."""

    def __init__(
        self, take_claim: Callable[[], PoolClaim], make_worker: Callable[[Assignment], _Worker]
    ) -> None:
        pool = None
        try:
            with uninterrupted():
                claim = take_claim()
                try:
                    self._pool = pool = RunningPool(claim, make_worker)
                    self._when_dropped = weakref.finalize(self, pool.abandon, False)
                    self._when_dropped.atexit = False
                    # Raise a pending Ctrl-C here, where a second one cannot interrupt the clean-up.
                    raise_held_off_interrupt()
                except BaseException:
                    clean_up = self.shutdown if pool else claim.release
                    clean_up()
                    raise
        except BaseException:
            # Ctrl-C came just as the block above ended, after its own check.
            if pool:
                self.shutdown()
            raise

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        return self._pool.submit(functools.partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """The GPUs are released when the last task has ended, whether or not this waits for it."""
        with uninterrupted():
            self._when_dropped.detach()
            self._exit_guard: object = None
            self._pool.unlock_futures()
            try:
                self._pool.shutdown(wait, cancel_futures)
            except KeyboardInterrupt:
                self._pool.shutdown(wait=False, cancel_futures=True)
                raise

    def __enter__(self) -> Self:
        self._exit_guard = when_block_is_left(self, self._abandon)
        return self

    def _abandon(self) -> None:
        with uninterrupted():
            self.shutdown(wait=False, cancel_futures=True)
            self._pool.abandon(cancel_futures=True)

    @SureExit
    def __exit__(self, kind: object, error: object, trace: object) -> None:
        # Ctrl-C kills the worker processes too. If the queued tasks were not cancelled, new
        # workers would start and run them.
        self.shutdown(cancel_futures=isinstance(error, KeyboardInterrupt))


class GpuThreadPool(_GpuPool):
    """Threads that each have a claimed GPU as their current device. The mask is left alone."""

    def __init__(
        self,
        gpus: int | None = None,
        workers_per_gpu: int = 1,
        *,
        map: Selectors | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        **request: Unpack[RequestOptions],
    ) -> None:
        initialize = _bind_initializer(initializer, initargs)
        super().__init__(
            lambda: claim_for_pool(gpus, workers_per_gpu, map, request, has_threads=True),
            lambda assignment: _WorkerThread(assignment, initialize),
        )


class GpuProcessPool(_GpuPool):
    """Processes that each see one claimed GPU.

    A worker that dies fails only the task that it was running, and a new worker gets its GPU.
    """

    def __init__(
        self,
        gpus: int | None = None,
        workers_per_gpu: int = 1,
        *,
        map: Selectors | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        max_tasks_per_child: int | None = None,
        mp_context: BaseContext | None = None,
        mps: bool = False,
        **request: Unpack[RequestOptions],
    ) -> None:
        refuse_unguarded_script()
        initialize = _bind_initializer(initializer, initargs)
        most_tasks = max_tasks_per_child
        if most_tasks is not None and (type(most_tasks) is not int or most_tasks < 1):
            raise UsageError(f"max_tasks_per_child cannot be {most_tasks!r}", "give 1 or more")
        # A child that is forked after CUDA has started cannot use it.
        context = multiprocessing.get_context("spawn") if mp_context is None else mp_context
        if not (hasattr(context, "Process") and hasattr(context, "Pipe")):
            raise UsageError(
                f"mp_context cannot be {context!r}", 'give multiprocessing.get_context("spawn")'
            )
        super().__init__(
            lambda: claim_for_pool(gpus, workers_per_gpu, map, request, mps=mps),
            lambda assignment: WorkerProcess(assignment, initialize, context, most_tasks),
        )


class _WorkerThread:
    """Claims its GPU inside its first task, so that an error in doing so fails that task."""

    def __init__(self, assignment: Assignment, initialize: Callable[[], object]) -> None:
        self._assignment = assignment
        self._initialize = initialize
        self._held: PinnedClaim | None = None

    def run(self, task: Callable[[], _T]) -> _T:
        if self._held is None:
            self._held = self._assignment.take()
            try:
                self._initialize()
            except BaseException:
                self.dismiss()
                raise
        return task()

    def dismiss(self) -> None:
        held, self._held = self._held, None
        if held:
            let_go(held)

    def wait(self) -> None:
        """There is nothing to wait for: the pool has already joined this worker's thread."""


def _bind_initializer(
    initializer: Callable[..., object] | None, initargs: tuple[Any, ...]
) -> Callable[[], object]:
    if initializer is None:
        return _do_nothing
    if not callable(initializer):
        raise UsageError(f"the initializer cannot be {initializer!r}", "give a function, uncalled")
    return functools.partial(initializer, *initargs)


def _do_nothing() -> None:
    pass


# What a pool has while it runs: one claim, its workers, and a thread that feeds each of them.

# A shutdown holds off Ctrl-C for this many seconds, in which an idle pool releases its GPUs.
_CLOSING_GRACE = 1.0


class RunningPool:
    def __init__(self, claim: PoolClaim, make_worker: Callable[[Assignment], _Worker]) -> None:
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
        worker: _Worker = self._here.worker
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
