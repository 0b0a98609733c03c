"""Executors whose workers each have a GPU."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple, ParamSpec, TypeVar, Unpack

from gpuselect import _processes
from gpuselect._claims import history
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Crew
from gpuselect._claims.gang import seat_budgets
from gpuselect._config import Settings, load_settings
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._pinning.held import Held
from gpuselect._pinning.process import from_this_thread, gpus_in_sight, hold, let_go
from gpuselect._selection.rank_map import Seat, parse_layout
from gpuselect._selection.request import Request, RequestOptions, parse_count, parse_request
from gpuselect._selection.selectors import Selectors

_T = TypeVar("_T")
_P = ParamSpec("_P")


class _Place(NamedTuple):
    """All that a worker needs to take its seat. It can be pickled."""

    pool_id: str
    seat: Seat
    request: Request
    settings: Settings
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]

    def take(self) -> Held:
        # The worker holds its own claim, so its GPU stays claimed if the pool's owner is killed.
        process = _processes.this_process()
        claimant = Claimant("python", process, os.environ, inside=self.pool_id, may_join=True)
        held = hold(self.request, claimant, self.settings, self.seat)
        try:
            if self.initializer:
                self.initializer(*self.initargs)
        except BaseException:
            let_go(held)
            raise
        return held


class _GpuPool(ThreadPoolExecutor):
    """One claim for all the workers, and a thread for each seat."""

    def __init__(
        self,
        gpus: int | None,
        workers_per_gpu: int,
        map: Selectors | None,
        options: Mapping[str, object],
        initializer: Callable[..., object] | None,
        initargs: tuple[Any, ...],
        sees: Callable[[Machine], list[Gpu]] | None,
    ) -> None:
        settings = load_settings()
        request = parse_request(None, options, settings)
        crowd = parse_count(workers_per_gpu, "workers_per_gpu")
        layout = parse_layout(ranks_per_gpu=crowd, map=map)
        count = parse_count(len(layout.map or "1") if gpus is None else gpus, "gpus")
        crew = Crew(None, parse_count(count * crowd, "the number of workers"), 0, layout)
        claimant = from_this_thread(
            Claimant("pool", _processes.this_process(), os.environ, crew=crew)
        )
        self._grant = acquire(request, claimant._replace(sees=sees), settings)
        self._owner = os.getpid()
        record = self._grant.record
        self._free_places = []
        for seat in reversed(record.seats):
            budgets = (
                seat_budgets(record, record.seats, seat) if request.memory is not None else None
            )
            own = Request(
                memory=budgets[0] if budgets else None,
                only=tuple(uuid.lower() for uuid in seat.gpus),
                label=request.label,
                ids=request.ids,
                enforce=request.enforce,
                backend=request.backend,
                bind_cpu=request.bind_cpu,
            )
            self._free_places.append(_Place(record.id, seat, own, settings, initializer, initargs))
        self._closing = threading.Lock()
        super().__init__(crew.size, "gpuselect-worker", lambda: self._open(self._free_places.pop()))

    def _open(self, place: _Place) -> None:
        """Runs once in each of the pool's threads."""
        raise NotImplementedError

    def _close_workers(self) -> None:
        raise NotImplementedError

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """The GPUs are released when the last task has ended, whether or not this waits for it."""
        super().shutdown(wait=False, cancel_futures=cancel_futures)
        closer = threading.Thread(target=self._close, name="gpuselect-shutdown")
        closer.start()
        if wait:
            closer.join()

    def _close(self) -> None:
        super().shutdown(wait=True)
        with self._closing:
            if self._owner != os.getpid():
                return
            self._owner = 0
            try:
                self._close_workers()
                history.append(self._grant.lease.folder, self._grant.record, time.time())
            finally:
                self._grant.lease.release()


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
        self._held: list[Held] = []
        super().__init__(gpus, workers_per_gpu, map, request, initializer, initargs, _seen_by_cuda)

    def _open(self, place: _Place) -> None:
        self._held.append(place.take())

    def _close_workers(self) -> None:
        for held in self._held:
            let_go(held)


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
        # A child that is forked after CUDA has started cannot use it.
        self._context = mp_context or multiprocessing.get_context("spawn")
        self._most_tasks = max_tasks_per_child
        self._here = threading.local()
        self._workers: list[_Worker] = []
        super().__init__(gpus, workers_per_gpu, map, request, initializer, initargs, None)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        return super().submit(lambda: self._here.worker.run(fn, args, kwargs))

    def _open(self, place: _Place) -> None:
        self._here.worker = _Worker(place, self._context, self._most_tasks)
        self._workers.append(self._here.worker)

    def _close_workers(self) -> None:
        for worker in self._workers:
            worker.stop()


class _Worker:
    """One seat's process. Each has an executor to itself, so that its death breaks no other."""

    def __init__(self, place: _Place, context: BaseContext, most_tasks: int | None) -> None:
        self._place = place
        self._context = context
        self._most_tasks = most_tasks
        self._tasks = 0
        self._executor: ProcessPoolExecutor | None = None

    def run(self, function: Callable[..., _T], args: Any, kwargs: Any) -> _T:
        try:
            future = self._started().submit(function, *args, **kwargs)
        except BrokenProcessPool:
            # It died while idle, so the task has not run.
            self.stop()
            future = self._started().submit(function, *args, **kwargs)
        self._tasks += 1
        if isinstance(future.exception(), BrokenProcessPool) or self._tasks == self._most_tasks:
            self.stop()
        return future.result()

    def _started(self) -> ProcessPoolExecutor:
        if self._executor is None:
            self._tasks = 0
            self._executor = ProcessPoolExecutor(1, self._context)
            try:
                # As a task, not an initializer, so that its error reaches the caller whole.
                self._executor.submit(_take_place, self._place).result()
            except BaseException:
                self.stop()
                raise
        return self._executor

    def stop(self) -> None:
        if self._executor:
            self._executor.shutdown()
            self._executor = None


def _seen_by_cuda(machine: Machine) -> list[Gpu]:
    return gpus_in_sight(machine, through_cuda=True)


def _take_place(place: _Place) -> None:
    place.take()
    threading.Thread(target=_exit_with_parent, name="gpuselect-orphan", daemon=True).start()


def _exit_with_parent() -> None:
    """A worker whose pool was killed would wait for tasks, and hold its GPU, for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
