"""The Dask worker plugin."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

from gpuselect._base.config import load_settings
from gpuselect._base.errors import UsageError
from gpuselect._devices.backend import backend_of
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._pinning.claim import Claim, claim_gpus
from gpuselect._pinning.pinned_claims import as_whole_thread, on_main_thread
from gpuselect._scheduling.request import RequestOptions, parse_request

try:
    from distributed import Worker, WorkerPlugin
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "GpuWorkerPlugin needs Dask; install it with `pip install distributed`", name=error.name
    ) from error

# Only the main thread's claim sets the mask. That thread runs the worker's event loop, so the
# worker cannot answer Dask while it waits for a GPU, and the wait must be short.
_DEFAULT_TIMEOUT = 30.0
_TASK_EXECUTORS = ("default", "gpu", "actor")


class GpuWorkerPlugin(WorkerPlugin):
    """Gives each Dask worker a claimed GPU. A worker that got none fails its tasks, saying why."""

    # Dask keeps one plugin of each name, so registering a second replaces the first.
    name = "gpuselect"
    # The claim of this process's one worker.
    _claims: ClassVar[dict[str, Claim[Any]]] = {}

    def __init__(self, *, optional: bool = False, **request: Unpack[RequestOptions]) -> None:
        parsed = parse_request(1, request, load_settings())
        if parsed.pause_idle is not None:
            raise UsageError("pause_idle: a Dask worker is no notebook", "use preemptible=True")
        timeout = parsed.timeout
        if timeout is not None and math.isinf(timeout):
            raise UsageError(
                "timeout: a Dask worker is unresponsive while it waits", "give a limit"
            )
        self._optional = optional
        self._request = request
        self._request["timeout"] = _DEFAULT_TIMEOUT if timeout is None else timeout

    def setup(self, worker: Worker) -> None:
        try:
            gpu = self._claim(worker)
        except Exception as error:
            # Dask only logs a plugin's failure, and would run the tasks on anyone's GPU.
            _before_each_task(worker, functools.partial(_refuse, error))
            raise
        # If CUDA had started already, the mask could not hide the other GPUs. The claim then only
        # set the main thread's device, so each task's thread must set its own.
        backend = backend_of(gpu)
        if gpu.ordinal and backend.runtime.has_started():
            _before_each_task(worker, functools.partial(backend.runtime.set_current, gpu.ordinal))

    def teardown(self, worker: Worker) -> None:
        for executor in _task_executors(worker):
            vars(executor).pop("submit", None)
        if claim := self._claims.pop(worker.id, None):
            claim.release()

    def _claim(self, worker: Worker) -> ClaimedGpu:
        if not on_main_thread() or self._claims:
            raise UsageError(
                "a Dask worker needs a process of its own to get a GPU of its own",
                "use LocalCluster(processes=True), or `dask worker`",
            )
        # `setup` gives each task's thread its device, as a claim in that thread would.
        claim = claim_gpus(1, optional=self._optional, allow_late=True, **self._request)
        with as_whole_thread():
            gpu = claim.acquire()[0]
        self._claims[worker.id] = claim
        return gpu


def _task_executors(worker: Worker) -> list[Any]:
    executors = (worker.executors.get(name) for name in _TASK_EXECUTORS)
    return [executor for executor in executors if executor is not None]


def _before_each_task(worker: Worker, step: Callable[[], None]) -> None:
    """Dask has no hook that runs in a task's thread, so wrap its executors' `submit`.

    The executors themselves cannot be replaced, because Dask acts on their types.
    """
    for executor in _task_executors(worker):
        submit = type(executor).submit
        executor.submit = functools.partial(submit, executor, _run_after, step)


def _run_after(step: Callable[[], None], task: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    step()
    return task(*args, **kw)


def _refuse(error: Exception) -> None:
    raise error.with_traceback(None)
