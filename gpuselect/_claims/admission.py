"""Who may take which GPU now: exclusion, budgets and the queue's fairness. Pure."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpuselect._claims.load import Load, has_hidden_user, measure_load
from gpuselect._claims.usage import Owner
from gpuselect._devices.gpu import Gpu, capacity
from gpuselect._scheduling.policies import Candidate
from gpuselect._store.record import Need, Record
from gpuselect._units import Percent, Size, format_size, size_in_bytes


class Situation(NamedTuple):
    gpus: Mapping[str, Gpu]
    claims: Sequence[Record]
    owners: Mapping[int, Owner]
    # GPUs on which a claim has just ended: a dead job's lock frees before its memory does.
    settling: frozenset[str] = frozenset()


class Obstacle(NamedTuple):
    """Why a GPU cannot be had now. `holders` are named after the reason."""

    reason: str
    holders: tuple[Record, ...] = ()


class Admission(NamedTuple):
    candidates: list[Candidate]
    obstacles: dict[str, Obstacle]
    # The claims and waiters whose end could change the answer.
    awaited: list[Record]
    # The GPUs on which memory that frees with no event could change it.
    short_of_memory: list[Gpu]


def scope_of(record: Record, claims: Sequence[Record]) -> Record | None:
    """The nearest outer claim that is still alive. Without one, the record stands on its own."""
    return next((claim for each in record.outer for claim in claims if claim.id == each), None)


def rivals_in(scope: Record | None, claims: Sequence[Record]) -> list[Record]:
    return [
        claim
        for claim in claims
        if scope_of(claim, claims) is scope and not (scope and claim.kind == "member")
    ]


def admit(request: Record, situation: Situation, earlier: Iterable[Record]) -> Admission:
    """Judge a waiter's record. `earlier` are the awake waiters before it, nearest first."""
    need = _need_of(request)
    scope = scope_of(request, situation.claims)
    rivals = rivals_in(scope, situation.claims)
    held_back = _held_back(request, situation, earlier)
    admission = Admission([], {}, list({each.id: each for each in held_back.values()}.values()), [])
    for uuid in need.gpus:
        gpu = situation.gpus[uuid]
        load = measure_load(gpu, rivals, scope, request.process, situation.owners)
        obstacle = _obstacle(need, load)
        if not obstacle and uuid in situation.settling and has_hidden_user(load):
            obstacle = Obstacle("its last job's memory is still being freed")
        if uuid in held_back:
            admission.obstacles[uuid] = obstacle or Obstacle("held back for", (held_back[uuid],))
        elif obstacle:
            admission.obstacles[uuid] = obstacle
            if need.memory is not None or not load.rivals:
                admission.short_of_memory.append(gpu)
        else:
            others = bool(load.rivals) or load.outsiders or gpu.processes is None
            admission.candidates.append(Candidate(gpu, load.room, others))
    blocked = admission.obstacles.keys() - held_back.keys()
    admission.awaited.extend(
        claim for claim in situation.claims if blocked.intersection(claim.gpus)
    )
    return admission


def budget_for(need: Need, candidate: Candidate) -> int:
    full = size_in_bytes(need.memory or 0, capacity(candidate.gpu) or 0)
    return full if candidate.room is None else min(full, candidate.room)


def usable_by(waiter: Record, situation: Situation) -> list[str]:
    """The GPUs that a waiter holds back: those that it could take if all claims ended.

    None, if programs outside gpuselect leave it too few, for then nobody knows when its turn comes.
    """
    need = _need_of(waiter)
    scope = scope_of(waiter, situation.claims)
    rivals = rivals_in(scope, situation.claims)

    def usable(gpu: Gpu) -> bool:
        load = measure_load(gpu, rivals, scope, waiter.process, situation.owners)
        if gpu.uuid in situation.settling and has_hidden_user(load):
            return True
        whole = scope.budget(gpu.uuid) if scope and scope.budgets else capacity(gpu)
        room = None if whole is None else whole - load.outside_memory
        return not gpu.fault and not _obstacle(need, load._replace(rivals=(), room=room))

    # A GPU that only the waiter's container shows is taken to be usable.
    uuids = [
        each for each in need.gpus if each not in situation.gpus or usable(situation.gpus[each])
    ]
    return uuids if len(uuids) >= need.gpu_count else []


def _need_of(waiter: Record) -> Need:
    return waiter.need or Need(1, ())


def _held_back(
    request: Record, situation: Situation, earlier: Iterable[Record]
) -> dict[str, Record]:
    """For each GPU, the nearest waiter that comes first on it. Reads no further than it must."""
    wanted = _need_of(request).gpus
    scope = scope_of(request, situation.claims)
    uses_a_gpu = any(owner.process == request.process for owner in situation.owners.values())
    held_back: dict[str, Record] = {}
    for waiter in earlier:
        if scope_of(waiter, situation.claims) is not scope:
            continue
        # Whatever stops an equal request stops this one, so a long queue costs one comparison.
        same_gang = request.gang is not None and waiter.gang == request.gang
        equal = same_gang or (waiter.need == request.need and not uses_a_gpu)
        for uuid in wanted if equal else usable_by(waiter, situation):
            if uuid in wanted:
                held_back.setdefault(uuid, waiter)
        if len(held_back) == len(wanted):
            break
    return held_back


def _obstacle(need: Need, load: Load) -> Obstacle | None:
    gpu, rivals, room = load.gpu, load.rivals, load.room
    one_at_a_time = gpu.compute_mode == "exclusive-process" or room is None
    shared = not load.is_held_whole()
    if rivals and (need.memory is None or need.idle or one_at_a_time or not shared):
        return Obstacle("shared by" if shared else "held by", rivals)
    if gpu.compute_mode == "exclusive-process" and load.outsiders:
        return Obstacle("in exclusive-process mode, and in use")
    if need.idle and (load.outsiders or has_hidden_user(load)):
        return Obstacle("not idle")
    if room is None:
        return None
    whole = capacity(gpu) or 0
    least = least_room(need.memory, need.min_free, whole)
    if room < least:
        shortage = f"{format_size(max(0, room))} to give, {format_size(least)} needed"
        return Obstacle(f"{shortage}, shared by" if rivals else shortage, rivals)
    crowded = need.threshold is not None and load.outside_memory > size_in_bytes(
        need.threshold, whole
    )
    if crowded and (load.outsiders or has_hidden_user(load)):
        return Obstacle(f"others use {format_size(load.outside_memory)} of {format_size(whole)}")
    return None


def least_room(memory: Size | None, min_free: Size | None, whole: int) -> int:
    budget = size_in_bytes(memory or 0, whole)
    # The driver's own overhead must not keep the fourth 25% out, so a percentage may shrink a bit.
    if isinstance(memory, Percent):
        budget -= min(whole // 50, budget // 10)
    return max(budget, size_in_bytes(min_free or 0, whole))
