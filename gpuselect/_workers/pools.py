"""Executors whose workers each have a GPU."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack

from gpuselect._errors import UsageError
from gpuselect._pinning.held import Held
from gpuselect._pinning.process import gpus_in_sight, let_go
from gpuselect._scheduling.request import RequestOptions
from gpuselect._scheduling.selectors import Selectors
from gpuselect._workers.pool_claim import Place, PoolClaim
from gpuselect._workers.pool_process import WorkerProcess, refuse_unguarded_script

_T = TypeVar("_T")
_P = ParamSpec("_P")


class _Worker(Protocol):
    def run(self, task: Callable[[], _T]) -> _T: ...

    def dismiss(self) -> None: ...

    def wait(self) -> object: ...


class _GpuPool(Executor):
    """One claim for all the workers, and a thread that feeds each of them."""

    def __init__(self, claim: PoolClaim, make_worker: Callable[[Place], _Worker]) -> None:
        self._claim = claim
        self._owner = os.getpid()
        self._workers = [make_worker(place) for place in claim.places()]
        self._here = threading.local()
        unfed = self._workers[::-1]
        self._threads = ThreadPoolExecutor(
            len(unfed), "gpuselect-worker", lambda: setattr(self._here, "worker", unfed.pop())
        )
        self._closing = threading.Lock()
        self._closed = threading.Event()
        # Unlike atexit, this runs before multiprocessing waits for its children, and also in them.
        # Queues close at priority 10, and the last tasks may need them.
        self._at_exit = multiprocessing.util.Finalize(None, self._close, exitpriority=20)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        return self._threads.submit(self._run, functools.partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """The GPUs are released when the last task has ended, whether or not this waits for it."""
        if self._owner != os.getpid():
            return
        self._threads.shutdown(wait=False, cancel_futures=cancel_futures)
        if not self._closed.is_set():
            try:
                # In a thread, so that Ctrl-C ends the waiting but not the releasing.
                threading.Thread(target=self._close, name="gpuselect-shutdown").start()
            except RuntimeError:
                # From 3.12, Python starts no thread as it exits.
                self._close()
        # A task or a callback would wait for itself.
        if wait and not hasattr(self._here, "worker"):
            self._closed.wait()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        # Ctrl-C ends the running workers, whose replacements would go on with the queue.
        self.shutdown(cancel_futures=isinstance(error, KeyboardInterrupt))

    def _run(self, task: Callable[[], _T]) -> _T:
        worker: _Worker = self._here.worker
        return worker.run(task)

    def _close(self) -> None:
        self._threads.shutdown()
        with self._closing, contextlib.ExitStack() as steps:
            if not self._closed.is_set():
                # In reverse order, and each whatever the others raise.
                steps.callback(self._closed.set)
                steps.callback(self._at_exit.cancel)
                steps.callback(self._claim.release)
                for worker in self._workers:
                    steps.callback(worker.wait)
                for worker in self._workers:
                    steps.callback(worker.dismiss)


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
        sees = functools.partial(gpus_in_sight, through_cuda=True)
        super().__init__(
            PoolClaim(gpus, workers_per_gpu, map, request, sees),
            lambda place: _WorkerThread(place, initialize),
        )


class GpuProcessPool(_GpuPool):
    """Processes that each see one claimed GPU.

    A worker that dies fails only the task that it was running; another takes its seat.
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
        **request: Unpack[RequestOptions],
    ) -> None:
        refuse_unguarded_script()
        initialize = _bind_initializer(initializer, initargs)
        most_tasks = max_tasks_per_child
        if most_tasks is not None and (type(most_tasks) is not int or most_tasks < 1):
            raise UsageError(f"max_tasks_per_child cannot be {most_tasks!r}; give 1 or more")
        # A child that is forked after CUDA has started cannot use it.
        context = multiprocessing.get_context("spawn") if mp_context is None else mp_context
        if not (hasattr(context, "Process") and hasattr(context, "Pipe")):
            raise UsageError(
                f'mp_context cannot be {context!r}; give multiprocessing.get_context("spawn")'
            )
        super().__init__(
            PoolClaim(gpus, workers_per_gpu, map, request),
            lambda place: WorkerProcess(place, initialize, context, most_tasks),
        )


class _WorkerThread:
    """Takes its seat inside its first task, so that an error reaches the caller whole."""

    def __init__(self, place: Place, initialize: Callable[[], object]) -> None:
        self._place = place
        self._initialize = initialize
        self._held: Held | None = None

    def run(self, task: Callable[[], _T]) -> _T:
        if self._held is None:
            self._held = self._place.take()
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
        """Its thread is the pool's, and has ended."""


def _bind_initializer(
    initializer: Callable[..., object] | None, initargs: tuple[Any, ...]
) -> Callable[[], object]:
    if initializer is None:
        return _do_nothing
    if not callable(initializer):
        raise UsageError(f"the initializer cannot be {initializer!r}; give a function, uncalled")
    return functools.partial(initializer, *initargs)


def _do_nothing() -> None:
    pass
