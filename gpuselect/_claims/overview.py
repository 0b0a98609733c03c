"""The whole machine at one moment, for people and programs that only look."""

import os
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.admission import Situation, rivals_in, scope_of, usable_by
from gpuselect._claims.load import Load, measure_load
from gpuselect._claims.look import visit
from gpuselect._claims.usage import Owner, find_owners, memory_used_by
from gpuselect._config import Settings
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu, GpuProcess, Machine
from gpuselect._scheduling.request import parse_request
from gpuselect._scheduling.selectors import selects
from gpuselect._store.record import Record
from gpuselect._store.scan import Waiter, read_waiters


class Holding(NamedTuple):
    record: Record
    # The claim that it lies inside, other than its gang.
    outer: Record | None
    # What its processes use on each of its GPUs, by UUID.
    used: dict[str, int | None]
    # Whether, at this reading, each of its GPUs held nothing of it or ran nothing at all.
    idle: bool | None

    def most_used(self) -> int | None:
        """The use of its fullest GPU."""
        sizes = list(self.used.values())
        return None if None in sizes else max(filter(None, sizes), default=0)


class Queued(NamedTuple):
    record: Record
    asleep: bool
    held_back: list[str]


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
    # One for each request, first come first; a gang's ranks are one request.
    queue: list[Queued]
    strangers: list[Stranger]
    # All live claims, gangs whole, as admission sees them.
    situation: Situation
    # One for each of the machine's GPUs, as a newcomer would find it.
    loads: list[Load]
    never_offered: list[Gpu]


def read_overview(settings: Settings, backend: str | None = None) -> Overview:
    machine = find_backend(backend, settings.machine).read()
    with visit(machine, settings) as (folder, found):
        waiters = list(read_waiters(folder, found.queue)) if folder else []
    gpus = {gpu.uuid: gpu for gpu in machine.gpus}
    claims = [claim for claim in found.claims if gpus.keys() & claim.gpus]
    owners = find_owners(machine.gpus, claims, not machine.backend.is_real)
    situation = Situation(gpus, claims, owners)
    holdings = (_holding(claim, situation, machine) for claim in claims)
    outermost = rivals_in(None, claims)
    excluded = parse_request(None, {}, settings).never_offered
    return Overview(
        machine,
        [holding for holding in holdings if holding.record.gpus],
        _queue([each for each in waiters if gpus.keys() & each.record.gpus], situation),
        [
            _stranger(gpu, process, owners.get(process.pid))
            for gpu in machine.gpus
            for process in gpu.processes or ()
            if not process.graphics and not _is_covered(gpu, process.pid, situation)
        ],
        situation,
        [measure_load(gpu, outermost, None, None, owners) for gpu in machine.gpus],
        [gpu for gpu in machine.gpus if any(selects(word, gpu) for word in excluded)],
    )


def _holding(claim: Record, situation: Situation, machine: Machine) -> Holding:
    claims = situation.claims
    if claim.kind == "gang":
        seated = {uuid for each in claims if claim.id in each.outer for uuid in each.gpus}
        claim = claim.with_gpus(tuple(uuid for uuid in claim.gpus if uuid not in seated))
    outer = scope_of(claim, [each for each in claims if each.kind != "gang"])
    used: dict[str, int | None] = dict.fromkeys(claim.gpus)
    # Nothing runs on a described machine.
    if not machine.backend.is_real:
        return Holding(claim, outer, used, None)
    gpus = [situation.gpus[uuid] for uuid in claim.gpus if uuid in situation.gpus]
    used |= {gpu.uuid: _used_by(claim, gpu, situation) for gpu in gpus}
    rests = [_rests(used[gpu.uuid], gpu.utilization) for gpu in gpus]
    if False in rests:
        return Holding(claim, outer, used, False)
    return Holding(claim, outer, used, True if rests.count(True) == len(used) else None)


def _used_by(claim: Record, gpu: Gpu, situation: Situation) -> int | None:
    # A missing record's processes cannot be told.
    if claim.uid is None:
        return None
    # Nor can those of another user that only their environment ties to a claim.
    if os.geteuid() not in (0, claim.uid) and any(
        owner and not owner.claims and _processes.owner(process.pid) == claim.uid
        for process in gpu.processes or ()
        if not process.graphics
        for owner in [situation.owners.get(process.pid)]
    ):
        return None
    return memory_used_by(claim.id, gpu, situation.owners)


def _rests(used: int | None, utilization: int | None) -> bool | None:
    if 0 in (used, utilization):
        return True
    return None if used is None or utilization is None else False


def _queue(waiters: list[Waiter], situation: Situation) -> list[Queued]:
    queue: dict[str, Queued] = {}
    taken: set[tuple[str | None, str]] = set()
    for record, asleep in waiters:
        if (record.gang or record.id) in queue:
            continue
        scope = scope_of(record, situation.claims)
        usable = [
            (scope and scope.id, uuid) for uuid in ([] if asleep else usable_by(record, situation))
        ]
        held_back = [place[1] for place in usable if place not in taken]
        taken.update(usable)
        queue[record.gang or record.id] = Queued(record, asleep, held_back)
    return list(queue.values())


def _is_covered(gpu: Gpu, pid: int, situation: Situation) -> bool:
    here = [claim for claim in situation.claims if gpu.uuid in claim.gpus]
    owner = situation.owners.get(pid)
    if owner is None:
        # It cannot be told from the holder's own, so it is not accused.
        return bool(here)
    # Another user's environment cannot be read, so their reservation covers all that they run.
    uid = _processes.owner(pid) if owner.process else None
    return any(
        claim.id in owner.claims or (claim.kind == "reservation" and claim.uid == uid)
        for claim in here
    )


def _stranger(gpu: Gpu, process: GpuProcess, owner: Owner | None) -> Stranger:
    uid = _processes.owner(process.pid) if owner and owner.process else None
    if uid is None:
        return Stranger(gpu, process.pid, process.memory, None, None)
    user, program = _processes.user_name(uid), _processes.program_name(process.pid)
    return Stranger(gpu, process.pid, process.memory, user, program)
