"""The whole machine at one moment, for people and programs that only look."""

import os
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.planning import read_plan, visit
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu, GpuProcess, Machine
from gpuselect._records import Activity, ClaimRecord, Gang, Reservation, Waiter
from gpuselect._scheduling.forecast import start_times
from gpuselect._scheduling.load import Load, measure_load, memory_used_by
from gpuselect._scheduling.plan import Plan, Start, Wait
from gpuselect._scheduling.request import never_offered
from gpuselect._scheduling.selectors import selected
from gpuselect._scheduling.snapshot import Owner, Snapshot, claims_inside, outer_claim
from gpuselect._settings import Settings
from gpuselect._store.notes import read_activity
from gpuselect._store.scan import lost_records


class Holding(NamedTuple):
    record: ClaimRecord
    # The claim that it lies inside, other than its gang.
    outer: ClaimRecord | None
    # What its processes use on each of its GPUs, by UUID.
    used: dict[str, int | None]
    # Whether, at this reading, each of its GPUs held nothing of it or ran nothing at all.
    idle: bool | None
    activity: Activity = Activity()
    is_paused: bool = False

    def most_used(self) -> int | None:
        """The use of its fullest GPU."""
        sizes = list(self.used.values())
        return None if None in sizes else max(filter(None, sizes), default=0)


class Queued(NamedTuple):
    record: Waiter
    # Its place in the machine's queue, or in the queue inside its outer claim.
    place: int
    held_back: list[str]
    starts_by: float | None


class Stranger(NamedTuple):
    """A process that computes on a GPU with no claim on it."""

    gpu: Gpu
    pid: int
    memory: int | None
    user: str | None
    program: str | None


class Overview(NamedTuple):
    machine: Machine
    # A gang stands here only with the GPUs that it keeps for ranks that are not running.
    holdings: list[Holding]
    # One for each request, in the order in which they would be served.
    queue: list[Queued]
    strangers: list[Stranger]
    plan: Plan
    # One for each of the machine's GPUs, as a newcomer would find it.
    loads: list[Load]
    never_offered: list[Gpu]
    # The paths of damaged records, which may have been reservations.
    lost_records: list[str]


def read_overview(settings: Settings, backend_name: str | None = None) -> Overview:
    backend = find_backend(backend_name, settings.machine)
    machine = backend.read()
    # A lost GPU may have no UUID, and any claim on an unknown GPU could then be on it.
    here = {gpu.uuid for gpu in machine.gpus}
    with visit(backend, settings, machine) as (folder, contents):
        plan = read_plan(machine, settings, folder, contents)
        shown = [c for c in (*contents.claims, *contents.paused) if here & {"", *c.gpus}]
        activities = {claim.id: read_activity(folder, claim) for claim in shown if folder}
        lost = lost_records(folder, contents) if folder else []
    snapshot = plan.snapshot
    holdings = (
        _holding(claim, snapshot)._replace(
            activity=activities[claim.id], is_paused=claim in contents.paused
        )
        for claim in shown
    )
    outermost = claims_inside(None, snapshot.claims)
    return Overview(
        machine,
        [holding for holding in holdings if holding.record.gpus],
        [each for each in _queue(plan) if here & {"", *each.record.requires.gpus}],
        [
            _stranger(gpu, process, snapshot.owners.get(process.pid))
            for gpu in machine.gpus
            for process in gpu.processes or ()
            if not process.graphics and not _is_covered(gpu, process.pid, snapshot)
        ],
        plan,
        [measure_load(gpu, outermost, snapshot.owners) for gpu in machine.gpus],
        selected(never_offered(settings), machine.gpus),
        lost,
    )


def _holding(claim: ClaimRecord, snapshot: Snapshot) -> Holding:
    claims = snapshot.claims
    if isinstance(claim.holder, Gang):
        seated = {uuid for each in claims if claim.id in each.outer for uuid in each.gpus}
        claim = claim.with_gpus(tuple(uuid for uuid in claim.gpus if uuid not in seated))
    outer = outer_claim(claim, [each for each in claims if not isinstance(each.holder, Gang)])
    used: dict[str, int | None] = dict.fromkeys(claim.gpus)
    # Nothing runs on a described machine.
    if not snapshot.machine.backend.is_real:
        return Holding(claim, outer, used, None)
    gpus = [gpu for gpu in snapshot.machine.gpus if gpu.uuid in claim.gpus]
    used |= {gpu.uuid: _used_by(claim, gpu, snapshot) for gpu in gpus}
    rests = [_rests(used[gpu.uuid], gpu.utilization) for gpu in gpus]
    if False in rests:
        return Holding(claim, outer, used, False)
    return Holding(claim, outer, used, True if rests.count(True) == len(used) else None)


def _used_by(claim: ClaimRecord, gpu: Gpu, snapshot: Snapshot) -> int | None:
    # A missing record's processes cannot be told.
    if claim.uid is None:
        return None
    # Nor can those of another user that only their environment ties to a claim.
    owners = (snapshot.owners.get(each.pid) for each in gpu.processes or () if not each.graphics)
    if os.geteuid() not in (0, claim.uid) and any(
        owner and not owner.claims and owner.uid == claim.uid for owner in owners
    ):
        return None
    return memory_used_by(claim.id, gpu, snapshot.owners)


def _rests(used: int | None, utilization: int | None) -> bool | None:
    if 0 in (used, utilization):
        return True
    return None if used is None or utilization is None else False


def _queue(plan: Plan) -> list[Queued]:
    starts, queue = start_times(plan), []
    for _, order in plan.queues:
        for place, waiter in enumerate(plan.requests(order), 1):
            verdict = plan.verdicts[waiter.id]
            held_back = list(verdict.held_back) if isinstance(verdict, Wait) else []
            held_back += verdict.claim.gpus if isinstance(verdict, Start) else ()
            queue.append(Queued(waiter, place, held_back, starts.get(waiter.id)))
    return queue


def _is_covered(gpu: Gpu, pid: int, snapshot: Snapshot) -> bool:
    here = [claim for claim in snapshot.claims if gpu.uuid in claim.gpus]
    owner = snapshot.owners.get(pid)
    if owner is None:
        # It cannot be told from the holder's own, so it is not accused.
        return bool(here)
    # Another user's environment cannot be read, so their reservation covers all that they run.
    return any(
        claim.id in owner.claims
        or (isinstance(claim.holder, Reservation) and claim.uid == owner.uid)
        for claim in here
    )


def _stranger(gpu: Gpu, process: GpuProcess, owner: Owner | None) -> Stranger:
    if owner is None or owner.uid is None:
        return Stranger(gpu, process.pid, process.memory, None, None)
    user, program = _processes.user_name(owner.uid), _processes.program_name(process.pid)
    return Stranger(gpu, process.pid, process.memory, user, program)
