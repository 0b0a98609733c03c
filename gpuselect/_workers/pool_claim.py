"""One claim for all the workers of a pool, and each worker's part of it."""

import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.peak import PeakMeter
from gpuselect._config import load_settings
from gpuselect._devices.gpu import short_name
from gpuselect._errors import UsageError
from gpuselect._messages import plural, say_once
from gpuselect._pinning.leftovers import free_leftovers
from gpuselect._pinning.pinned_claims import PinnedClaim, open_pools
from gpuselect._pinning.process import (
    acquire_blocking,
    from_this_thread,
    gpus_in_sight,
    hold,
    start_sampling,
)
from gpuselect._records import Pool, PythonCode
from gpuselect._scheduling.gang import LocalRanks, seat_claim
from gpuselect._scheduling.rank_map import Seat, parse_layout
from gpuselect._scheduling.request import Request, Selectors, parse_count, parse_request, with_mps
from gpuselect._settings import Settings
from gpuselect._store import history


class Assignment(NamedTuple):
    """All that a worker needs to claim its part of the pool's claim. It can be pickled."""

    pool_id: str
    seat: Seat
    request: Request
    settings: Settings
    # What a worker process needs in its environment to use a private MPS server.
    to_server: Mapping[str, str]

    def take(self) -> PinnedClaim:
        # The worker holds its own claim, so its GPU stays claimed if the pool's owner is killed.
        process = _processes.this_process()
        claimant = Claimant(PythonCode, process, os.environ, inside=self.pool_id, may_join=True)
        return hold(self.request, claimant, self.settings, self.seat)


class PoolClaim:
    """Claims the GPUs when it is created. It sets no mask or device, as each worker does that."""

    def __init__(
        self,
        gpus: int | None,
        workers_per_gpu: int,
        map: Selectors | None,
        options: Mapping[str, object],
        has_threads: bool = False,
        mps: bool = False,
    ) -> None:
        if "max_workers" in options:
            raise UsageError("a GPU pool has no max_workers", "give gpus and workers_per_gpu")
        self._settings = load_settings()
        self._request = with_mps(parse_request(None, options, self._settings), mps)
        if self._request.pause_idle is not None:
            raise UsageError("pause_idle: a pool cannot be paused", "shut it down while it is idle")
        ranks = _local_ranks(gpus, workers_per_gpu, map)
        claimant = Claimant(Pool, _processes.this_process(), os.environ, ranks=ranks)
        # Threads can use only what this process's CUDA sees. New processes go by the mask.
        in_sight = functools.partial(gpus_in_sight, through_cuda=True) if has_threads else None
        claimant = from_this_thread(claimant)._replace(runtime_gpus=in_sight)
        self._has_threads = has_threads
        self._grant = grant = acquire_blocking(self._request, claimant, self._settings)
        self._to_servers = _join_servers(grant) if mps else {}
        self._meter = PeakMeter(grant.record, grant.gpus, grant.machine.backend)
        start_sampling(self._meter, grant, self._settings)
        open_pools[grant.record.id] = threading.current_thread()
        self._stop_watching: Callable[[], None] = lambda: None
        if self._request.has_limits(self._settings.limits):
            from gpuselect._supervisor.python_limits import watch

            self._stop_watching = watch(grant, self._settings)

    def assignments(self) -> list[Assignment]:
        """One for each worker, ordered so that every GPU gets a worker before any gets a second."""
        holder = self._grant.record.holder
        seats = holder.seats if isinstance(holder, Pool) else ()
        gpus = [seat.gpus for seat in seats]
        order = sorted(range(len(seats)), key=lambda at: gpus[:at].count(gpus[at]))
        return [self._assign(seats, seats[at]) for at in order]

    def note_shutdown(self) -> None:
        """From now on the claim ends by itself, so it is worth waiting for."""
        open_pools.pop(self._grant.record.id, None)

    def release(self) -> None:
        grant = self._grant
        self.note_shutdown()
        try:
            self._stop_watching()
            if self._meter.finish() and self._has_threads:
                free_leftovers(grant, self._meter)
        finally:
            peak, idle_seconds = self._meter.peak or None, self._meter.idle_seconds
            history.note_end(grant.files.folder, grant.record, peak, idle_seconds)
            grant.files.release()

    def _assign(self, seats: tuple[Seat, ...], seat: Seat) -> Assignment:
        record, request = self._grant.record, self._request
        budgets = seat_claim(record, seats, seat).budgets
        share = budgets[0] if budgets else None
        # A budget that comes from an outer claim is in force already. A worker asks for one of its
        # own only if several workers divide that budget.
        inherited = request.memory is None and share == record.budget(seat.gpus[0])
        own = request.for_worker()._replace(
            memory=None if inherited else share,
            only=tuple(short_name(gpu) for gpu in self._grant.gpus if gpu.uuid in seat.gpus),
        )
        variables = self._to_servers.get(seat.gpus[0], {})
        if variables and share and request.enforce:
            variables = variables | self._grant.machine.backend.mps.limit_variables(
                {seat.gpus[0]: share}
            )
        return Assignment(record.id, seat, own, self._settings, variables)


def _join_servers(grant: Grant) -> dict[str, dict[str, str]]:
    """By UUID, the variables that lead to each GPU's private MPS server."""
    from gpuselect._supervisor.mps.joining import join_server

    try:
        return {
            gpu.uuid: join_server(grant, grant.record.id, [gpu], say_once) for gpu in grant.gpus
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
