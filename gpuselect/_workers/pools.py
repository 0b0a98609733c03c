"""Executors whose workers each have a GPU."""

import functools
import multiprocessing
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from gpuselect._api.sure_exit import SureExit, when_block_is_left
from gpuselect._errors import UsageError
from gpuselect._interrupts import raise_held_off_interrupt, uninterrupted
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._pinning.process import let_go
from gpuselect._scheduling.request import RequestOptions, Selectors
from gpuselect._workers.pool_claim import Assignment, PoolClaim
from gpuselect._workers.pool_process import WorkerProcess, refuse_unguarded_script
from gpuselect._workers.running_pool import RunningPool, Worker

_T = TypeVar("_T")
_P = ParamSpec("_P")


class _GpuPool(Executor):
    """The object that users hold. If they drop it, the pool closes once its tasks have ended."""

    def __init__(
        self, take_claim: Callable[[], PoolClaim], make_worker: Callable[[Assignment], Worker]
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
            lambda: PoolClaim(gpus, workers_per_gpu, map, request, has_threads=True),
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
            lambda: PoolClaim(gpus, workers_per_gpu, map, request, mps=mps),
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
