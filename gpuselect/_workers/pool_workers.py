"""The workers of a pool: their seats in its claim, and their processes."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeVar

from gpuselect._base import features, proc
from gpuselect._base.config import load_settings
from gpuselect._base.errors import GpuSelectError, UsageError
from gpuselect._base.messages import plural, say_once
from gpuselect._base.records import Pool, PythonCode, Seat
from gpuselect._base.settings import Settings
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._pinning.pinned_claims import PinnedClaim, open_pools
from gpuselect._pinning.process import (
    acquire_blocking,
    from_this_thread,
    gpus_in_sight,
    hold,
    let_go,
    start_sampling,
)
from gpuselect._pinning.protection import free_leftovers
from gpuselect._scheduling.rank_map import LocalRanks, parse_layout, seat_claim
from gpuselect._scheduling.request import Request, Selectors, parse_count, parse_request, with_mps
from gpuselect._store import history


class Assignment(NamedTuple):
    """All that a worker needs to claim its part of the pool's claim. It can be pickled."""

    pool_id: str
    seat: Seat | None
    request: Request
    settings: Settings
    # What a worker process needs in its environment to use a private MPS server.
    to_server: Mapping[str, str]

    def take(self) -> PinnedClaim:
        # The worker holds its own claim, so its GPU stays claimed if the pool's owner is killed.
        process = proc.this_process()
        claimant = Claimant(PythonCode, process, os.environ, inside=self.pool_id, may_join=True)
        return hold(self.request, claimant, self.settings, self.seat)


class PoolClaim:
    """Claims the GPUs when it is created. It sets no mask or device, as each worker does that."""

    def __init__(
        self, request: Request, settings: Settings, claimant: Claimant, has_threads: bool = False
    ) -> None:
        self._request, self._settings = request, settings
        # Threads can use only what this process's CUDA sees. New processes go by the mask.
        in_sight = functools.partial(gpus_in_sight, through_cuda=True) if has_threads else None
        claimant = from_this_thread(claimant)._replace(runtime_gpus=in_sight)
        self._has_threads = has_threads
        self.grant = grant = acquire_blocking(self._request, claimant, self._settings)
        self._to_servers = _join_servers(grant) if request.mps else {}
        self._meter = PeakMeter(grant.record, grant.gpus, grant.machine.backend)
        start_sampling(self._meter, grant, self._settings)
        open_pools[grant.record.id] = threading.current_thread()
        self._stop_watching: Callable[[], None] = lambda: None
        if self._request.has_limits(self._settings.limits):
            self._stop_watching = features.limits.watch_python_claim(grant, self._settings)

    def assignments(self) -> list[Assignment]:
        """One for each worker, ordered so that every GPU gets a worker before any gets a second."""
        holder = self.grant.record.holder
        seats = holder.seats if isinstance(holder, Pool) else ()
        gpus = [seat.gpus for seat in seats]
        order = sorted(range(len(seats)), key=lambda at: gpus[:at].count(gpus[at]))
        return [self._assign_seat(seats, seats[at]) for at in order]

    def assign(self, gpus: Sequence[Gpu]) -> Assignment:
        """For a worker that has no seat, and so no budget of its own."""
        own = self._request.for_worker()._replace(only=tuple(map(short_name, gpus)))
        to_server = self._to_servers.get(gpus[0].uuid, {})
        return Assignment(self.grant.record.id, None, own, self._settings, to_server)

    def note_shutdown(self) -> None:
        """From now on the claim ends by itself, so it is worth waiting for."""
        open_pools.pop(self.grant.record.id, None)

    def release(self) -> None:
        grant = self.grant
        self.note_shutdown()
        try:
            self._stop_watching()
            if self._meter.finish() and self._has_threads:
                free_leftovers(grant, self._meter)
        finally:
            peak, idle_seconds = self._meter.peak or None, self._meter.idle_seconds
            history.note_end(grant.files.folder, grant.record, peak, idle_seconds)
            grant.files.release()

    def _assign_seat(self, seats: tuple[Seat, ...], seat: Seat) -> Assignment:
        record, request = self.grant.record, self._request
        budgets = seat_claim(record, seats, seat).budgets
        share = budgets[0] if budgets else None
        # A budget that comes from an outer claim is in force already. A worker asks for one of its
        # own only if several workers divide that budget.
        inherited = request.memory is None and share == record.budget(seat.gpus[0])
        plain = self.assign([gpu for gpu in self.grant.gpus if gpu.uuid in seat.gpus])
        own = plain.request._replace(memory=None if inherited else share)
        variables = plain.to_server
        if variables and share and request.enforce:
            mps = self.grant.machine.backend.mps
            variables = {**variables, **mps.limit_variables({seat.gpus[0]: share})}
        return plain._replace(seat=seat, request=own, to_server=variables)


def claim_for_pool(
    gpus: int | None,
    workers_per_gpu: int,
    map: Selectors | None,
    options: Mapping[str, object],
    has_threads: bool = False,
    mps: bool = False,
) -> PoolClaim:
    if "max_workers" in options:
        raise UsageError("a GPU pool has no max_workers", "give gpus and workers_per_gpu")
    settings = load_settings()
    request = with_mps(parse_request(None, options, settings), mps)
    if request.pause_idle is not None:
        raise UsageError("pause_idle: a pool cannot be paused", "shut it down while it is idle")
    ranks = _local_ranks(gpus, workers_per_gpu, map)
    claimant = Claimant(Pool, proc.this_process(), os.environ, ranks=ranks)
    return PoolClaim(request, settings, claimant, has_threads)


def _join_servers(grant: Grant) -> dict[str, dict[str, str]]:
    """By UUID, the variables that lead to each GPU's private MPS server."""
    try:
        return {
            gpu.uuid: features.mps_server.join_server(grant, grant.record.id, [gpu], say_once)
            for gpu in grant.gpus
        }
    except BaseException:
        grant.files.release()
        raise


def _local_ranks(gpus: int | None, workers_per_gpu: int, map: Selectors | None) -> LocalRanks:
    per_gpu = parse_count(workers_per_gpu, "workers_per_gpu")
    layout = parse_layout(ranks_per_gpu=per_gpu, map=map)
    count = (len(layout.map or ()) or 1) if gpus is None else parse_count(gpus, "gpus")
    if layout.map is not None and len(layout.map) < count:
        raise UsageError(
            f"the map names {plural(len(layout.map), 'GPU')}, but the pool needs {count}",
            "add entries to the map",
        )
    return LocalRanks(None, parse_count(count * per_gpu, "the number of workers"), 0, layout)


# One worker of a GpuProcessPool: its process, and the messages to and from it.
#
# ProcessPoolExecutor is not used, because one worker's death breaks the whole of it, and because it
# refuses the tasks that are still queued when the script ends.

_T = TypeVar("_T")
_NAME = "gpuselect-worker"
_STOP = b""
# A child that a worker has forked keeps the pipe open, so the pipe may not show the worker's
# death. The process itself is therefore checked this often.
_PULSE = 0.5

# In a spawned worker: its claim, and whether it is still importing the user's script.
_early: PinnedClaim | None = None
_importing_script = False


class WorkerProcess:
    """Starts a process for its first task, and a new one whenever the last has ended."""

    def __init__(
        self,
        assignment: Assignment,
        initialize: Callable[[], object],
        context: Any,
        most_tasks: int | None,
    ) -> None:
        self._assignment = assignment
        self._initialize = initialize
        self._context = context
        self._most_tasks = most_tasks
        # Copied now, since another claim may change the mask and limits before a worker starts.
        self._environment = {**os.environ, **assignment.to_server}
        self._process: multiprocessing.Process | None = None
        self._tasks = 0

    def run(self, task: Callable[[], _T]) -> _T:
        message = _pack(task)
        if self._process is None or not self._process.is_alive():
            self._stop()
            self._start()
        self._tasks += 1
        try:
            self._send(message)
            result: _T = self._receive("while it ran this task; a new worker takes its place")
            return result
        except Exception as error:
            # After a fault of its MPS server, every later task of this process would fail too.
            if self._assignment.to_server and features.mps_control.shows_shared_fault(str(error)):
                self._stop()
            raise
        finally:
            if self._tasks == self._most_tasks:
                self._stop()

    def dismiss(self) -> None:
        if self._process:
            self._send(_STOP)

    def wait(self) -> int | None:
        """Wait for the process to end, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.join()
        self._pipe.close()
        return process.exitcode

    def _stop(self) -> int | None:
        self.dismiss()
        return self.wait()

    def _start(self) -> None:
        self._pipe, theirs = self._context.Pipe()
        process = self._context.Process(
            target=_serve,
            args=(theirs, self._assignment, self._environment, self._initialize),
            name=_EarlySeating(self._assignment, self._environment),
        )
        with theirs:
            process.start()
        self._process, self._tasks = process, 0
        try:
            self._receive("as it started; see its stderr")
        except BaseException:
            self._stop()
            raise

    def _send(self, message: bytes) -> None:
        # If the worker has died, `_receive` will report that.
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(message)

    def _receive(self, when: str) -> Any:
        try:
            while not self._pipe.poll(_PULSE):
                if not (self._process and self._process.is_alive()) and not self._pipe.poll():
                    raise EOFError
            message = self._pipe.recv_bytes()
        except (EOFError, OSError):
            code = self._stop()
            fate = f"was killed by signal {-code}" if code and code < 0 else f"exited with {code}"
            gpu = ",".join(self._assignment.request.only or ())
            raise BrokenProcessPool(f"the worker on GPU {gpu} {fate} {when}") from None
        value, trace = pickle.loads(message)
        if trace is not None:
            raise value from WorkerError(trace)
        return value


class WorkerError(Exception):
    """Carries a worker's traceback, which cannot be pickled with its error."""


class _EarlySeating(str):
    """A process name that claims the worker's GPU as a side effect of being unpickled.

    A spawned process imports the user's script before it runs its target, and the script may
    start CUDA, after which the mask has no effect. The process's name is the only object of ours
    that it unpickles before that import.
    """

    _arguments: tuple[Assignment, dict[str, str]]

    def __new__(cls, assignment: Assignment, environment: dict[str, str]) -> "_EarlySeating":
        name = super().__new__(cls, _NAME)
        name._arguments = (assignment, environment)
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return _seat_early, self._arguments


def _seat_early(assignment: Assignment, environment: dict[str, str]) -> str:
    global _early, _importing_script
    if not _importing_script:
        _importing_script = True
        # On failure `_serve` tries again, since it has a pipe through which to report the error.
        with contextlib.suppress(GpuSelectError):
            _early = _seat(assignment, environment)
    return _NAME


def _seat(assignment: Assignment, environment: dict[str, str]) -> PinnedClaim:
    os.environ.clear()
    os.environ.update(environment)
    return assignment.take()


def refuse_unguarded_script() -> None:
    if _importing_script:
        raise UsageError(
            "each worker imports your script, and would make a pool of its own",
            'put the pool under `if __name__ == "__main__":`',
        )


def _serve(
    pipe: Connection,
    assignment: Assignment,
    environment: dict[str, str],
    initialize: Callable[[], object],
) -> None:
    global _early, _importing_script
    held, _early, _importing_script = _early, None, False
    threading.Thread(target=_exit_with_parent, name="gpuselect-orphan", daemon=True).start()

    def start() -> None:
        nonlocal held
        held = held or _seat(assignment, environment)
        initialize()

    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        pipe.send_bytes(_outcome(start))
        while (message := pipe.recv_bytes()) != _STOP:
            pipe.send_bytes(_outcome(lambda: pickle.loads(message)()))
        # The pool's claim covers the GPU until this process has ended.
        if held:
            let_go(held)


def _outcome(task: Callable[[], object]) -> bytes:
    try:
        return _pack((task(), None))
    except BaseException as error:
        trace = "\n" + traceback.format_exc().rstrip()
        try:
            message = _pack((error, trace))
            pickle.loads(message)
        except Exception:
            return _pack((RuntimeError(repr(error)), trace))
        return message


def _pack(value: object) -> bytes:
    # `dumps` gives a memoryview, and Python 3.12 prints an error if one of those is garbage-
    # collected as part of a traceback. So make a copy.
    return bytes(ForkingPickler.dumps(value))


def _exit_with_parent() -> None:
    """A worker whose pool was killed must not go on holding its GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
