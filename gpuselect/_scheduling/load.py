"""Who uses each GPU at one moment, and how much memory is left on it for a new claim."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from gpuselect._base.records import ClaimRecord, Moment, Pool, Process, RecentUse, Waiter
from gpuselect._base.settings import Limits, Settings
from gpuselect._base.units import GIB, MIB
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import Gpu, GpuProcess, capacity, takes_one_process

# Everything that a plan depends on, as it was at one moment.


class Owner(NamedTuple):
    """What is known about a running process that the driver lists on a GPU."""

    process: Process | None = None
    # The IDs of the claims that it works under, outer ones included.
    claims: frozenset[str] = frozenset()
    uid: int | None = None
    # Whether it is a private MPS server, which works for all those claims and belongs to no job.
    is_mps_server: bool = False
    # The claims that it worked under, and that have ended.
    former: tuple[ClaimRecord, ...] = ()


class Snapshot(NamedTuple):
    machine: Machine
    claims: Sequence[ClaimRecord]
    # In the order of arrival.
    waiters: Sequence[Waiter]
    settings: Settings
    now: Moment
    # By PID. A process that the driver lists and /proc does not is left out.
    owners: Mapping[int, Owner] = {}
    # By user ID.
    recent_use: Mapping[int, RecentUse] = {}
    # GPUs on which a claim has just ended. A dead job's memory is freed later than its lock.
    settling: frozenset[str] = frozenset()
    # The drains that have begun or are to come.
    drains: Sequence[ClaimRecord] = ()
    # By user ID, if the site has rules for groups or users.
    limits: Mapping[int, Limits] = {}

    def limits_of(self, uid: int) -> Limits:
        return self.limits.get(uid, self.settings.limits)

    def gpus(self) -> dict[str, Gpu]:
        return {gpu.uuid: gpu for gpu in self.machine.gpus}


def outer_claim(inner: ClaimRecord | Waiter, claims: Sequence[ClaimRecord]) -> ClaimRecord | None:
    """The nearest of its outer claims that is still alive."""
    return next((claim for each in inner.outer for claim in claims if claim.id == each), None)


def claims_inside(outer: ClaimRecord | None, claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """The claims that compete for the GPUs of `outer` or, given None, for the whole machine."""
    return [
        claim
        for claim in claims
        if outer_claim(claim, claims) is outer and not (outer and claim.is_member)
    ]


# Who uses one GPU, and how much memory is left on it for a new claim.

# A process with no more than this on a GPU has only a CUDA context there, with its libraries.
BARE_CONTEXT = GIB
# Such a process still counts as at work if the GPU is this many percent busy.
_BUSY = 10

# The driver gives one memory figure for each process, however many claims that process holds.
# So budgets are compared with use for each process, or for each claim that has no process.
_Payer = Process | str


class Requester(NamedTuple):
    """Whose own memory, and which claims, are not in the way of the new claim."""

    process: Process | None = None
    # For a reservation, all that this user runs without a claim.
    uid: int | None = None
    # The IDs of the exclusive claims that let it join them, because it is of their sweep.
    may_join: frozenset[str] = frozenset()
    # The UUIDs of the GPUs whose drains it would run into.
    drained: frozenset[str] = frozenset()
    # Whether it has all of its outer claim's budget, and so shares it with that claim's processes.
    has_outer_budget: bool = False

    def view_of(self, claim: ClaimRecord) -> ClaimRecord:
        return claim.as_share() if claim.id in self.may_join else claim


class Load(NamedTuple):
    gpu: Gpu
    # The claims that a new claim competes with on this GPU.
    rivals: tuple[ClaimRecord, ...]
    # The memory that the GPU, or the outer claim's budget on it, can give to claims in all.
    whole: int | None
    # The most that a new claim could use, once every rival has taken its whole budget.
    room: int | None
    # The memory of programs that have no claim, and whether any such program computes here.
    stranger_memory: int
    has_strangers: bool
    # Memory in use that belongs to no known process, and that the rivals' budgets cannot explain.
    unexplained: int
    # The memory set aside for the rivals: their budgets, or their use where that is more.
    committed: Mapping[_Payer, int]
    # The room that an exclusive claim needs, on a MIG slice that shares its memory with others.
    least_for_exclusive: int = 0
    # Whether a program without a claim does more here than keep an idle context.
    has_working_stranger: bool = False
    # The claims that have ended, but whose processes keep more than a context here.
    former: tuple[ClaimRecord, ...] = ()

    def without_strangers(self) -> "Load":
        return self._replace(
            stranger_memory=0, has_strangers=False, has_working_stranger=False, unexplained=0
        )

    def is_held_whole(self) -> bool:
        return any(rival.budgets is None for rival in self.rivals)

    def has_hidden_user(self) -> bool:
        """In a container the driver's process list can be empty, and only memory shows a user."""
        return self.unexplained > driver_overhead(self.gpu)

    def keeping_only(self, claim_ids: Collection[str]) -> "Load":
        """The load once all other rivals have ended and freed their memory."""
        rivals = tuple(rival for rival in self.rivals if rival.id in claim_ids)
        committed = {account: self.committed[account] for account in map(_payer, rivals)}
        taken = self.stranger_memory + sum(committed.values())
        room = None if self.whole is None else self.whole - taken
        return self._replace(rivals=rivals, room=room, committed=committed)


def measure_load(
    gpu: Gpu,
    rivals: Sequence[ClaimRecord],
    owners: Mapping[int, Owner],
    outer: ClaimRecord | None = None,
    requester: Requester = Requester(),  # noqa: B008 (it is immutable)
) -> Load:
    """The `outer` claim's other processes reduce the free memory, but do not count as strangers."""
    rivals = tuple(requester.view_of(rival) for rival in rivals if gpu.uuid in rival.gpus)
    budgets: Counter[_Payer] = Counter()
    for rival in rivals:
        budgets[_payer(rival)] += rival.budget(gpu.uuid) or 0
    used: Counter[_Payer] = Counter()
    strangers: list[GpuProcess] = []
    unknown: list[GpuProcess] = []
    former: dict[str, ClaimRecord] = {}
    outer_memory = 0
    # A pool's workers last as long as it does, so even their bare contexts take from its claim.
    counts_contexts = outer is not None and isinstance(outer.holder, Pool)
    for process in (each for each in gpu.processes or () if not each.graphics):
        owner = owners.get(process.pid)
        if owner is None:
            unknown.append(process)
        elif holder := next((rival for rival in rivals if rival.id in owner.claims), None):
            used[_payer(holder)] += process.memory or 0
        elif not _is_requesters(owner, requester):
            kept = (each for each in owner.former if is_beyond_context(process, each))
            former |= {
                each.id: each for each in kept if _is_in_the_way(each, gpu, outer, requester)
            }
            if not (outer and outer.id in owner.claims):
                strangers.append(process)
            elif (counts_contexts or is_beyond_context(process)) and not requester.has_outer_budget:
                outer_memory += process.memory or 0

    # If the requester has overspent an earlier budget, its new budget will cover that.
    committed = {
        account: budget if account == requester.process else max(budget, used[account])
        for account, budget in budgets.items()
    }
    unexplained = 0 if outer else unexplained_memory(gpu, owners)
    whole = capacity(gpu) if gpu.memory_free is not None else None
    if outer and outer.budgets is not None:
        whole, strangers = outer.budget(gpu.uuid), []
    unclaimed = outer_memory + sum(each.memory or 0 for each in strangers)
    # Unexplained memory may be a rival's. Counting it again is the safe side.
    room = None if whole is None else whole - unclaimed - unexplained - sum(committed.values())

    if any(rival.budgets is None for rival in rivals):
        unexplained = 0
    unused = sum(max(0, budget - used[account]) for account, budget in budgets.items())
    unexplained = max(0, unexplained - unused)
    # A private server outlasts its last job by an instant, and computes nothing itself.
    strangers = [p for p in strangers if not owners[p.pid].is_mps_server or takes_one_process(gpu)]
    # Other users cannot tell which programs run inside a reservation.
    reserving = {rival.uid for rival in rivals if rival.is_reservation}
    certain = [each for each in strangers if owners[each.pid].uid not in reserving]
    unknown = [] if rivals or outer else unknown
    return Load(
        gpu,
        rivals,
        whole,
        room,
        unclaimed + unexplained,
        bool(strangers or unknown),
        unexplained,
        committed,
        has_working_stranger=_is_at_work(gpu, certain, unknown, unexplained, bool(rivals)),
        former=tuple(former.values()),
    )


def is_beyond_context(process: GpuProcess, former: ClaimRecord | None = None) -> bool:
    context_size = max(BARE_CONTEXT, (former and former.context_size) or 0)
    return not process.graphics and (process.memory or 0) > context_size


def _is_in_the_way(
    former: ClaimRecord, gpu: Gpu, outer: ClaimRecord | None, requester: Requester
) -> bool:
    """Whether an ended claim's leftovers block this request. A program's own leftovers do not."""
    is_own = former.is_python and former.process == requester.process
    return gpu.uuid in former.gpus and not is_own and (outer is None or outer.id in former.outer)


def _is_at_work(
    gpu: Gpu,
    strangers: Sequence[GpuProcess],
    unknown: Sequence[GpuProcess],
    unexplained: int,
    is_claimed: bool,
) -> bool:
    """Whether any stranger does more than keep an idle context. /proc lacks the `unknown` ones."""
    unlisted = unexplained - sum(each.memory or 0 for each in unknown)
    if unlisted > max(BARE_CONTEXT, driver_overhead(gpu)):
        return True
    # The load may also be that of a claim, or of the desktop.
    has_other_load = is_claimed or any(each.graphics for each in gpu.processes or ())
    is_busy = (gpu.utilization or 0) >= _BUSY and not has_other_load
    return any(is_busy or is_beyond_context(each) for each in (*strangers, *unknown))


def unexplained_memory(gpu: Gpu, owners: Mapping[int, Owner]) -> int:
    """Memory in use that belongs to no process known to be running."""
    whole = capacity(gpu)
    if whole is None or gpu.memory_free is None:
        return 0
    computing = (each for each in gpu.processes or () if not each.graphics)
    known = sum(each.memory or 0 for each in computing if each.pid in owners)
    return max(0, whole - gpu.memory_free - gpu.memory_leftover - known)


def driver_overhead(gpu: Gpu) -> int:
    """The most memory that may go unexplained on a GPU with nobody on it."""
    unreported_reserve = (gpu.memory_total or 0) // 50 if gpu.memory_reserved is None else 0
    return 256 * MIB + unreported_reserve


def memory_used_by(claim_id: str, gpu: Gpu, owners: Mapping[int, Owner]) -> int | None:
    """What a claim's processes hold on a GPU. None where the driver's answers do not show it."""
    if gpu.processes is None:
        return None
    own = [each for each in gpu.processes if claim_id in owners.get(each.pid, Owner()).claims]
    # A job that has no context yet does not use its neighbours' server.
    if not all(owners[each.pid].is_mps_server for each in own):
        sizes = [each.memory for each in own]
        return None if None in sizes else sum(filter(None, sizes))
    unknown = any(each.pid not in owners and not each.graphics for each in gpu.processes)
    return None if unknown or unexplained_memory(gpu, owners) > driver_overhead(gpu) else 0


def with_reserved_use(claim: ClaimRecord, owners: Mapping[int, Owner]) -> dict[int, Owner]:
    """A reservation covers what its user runs without a claim, as when a GPU in use is reserved."""
    is_reservation, own = claim.is_reservation, frozenset([claim.id])
    return {
        pid: owner._replace(claims=owner.claims or own)
        if is_reservation and owner.uid == claim.uid
        else owner
        for pid, owner in owners.items()
    }


def may_hold_memory(claim: ClaimRecord, gpu: Gpu, owners: Mapping[int, Owner]) -> bool:
    """Its user's unclaimed processes may be its own, and so may root's, as in a container."""
    computing = (owners.get(each.pid) for each in gpu.processes or () if not each.graphics)
    is_doubtful = any(each and not each.claims and each.uid in (claim.uid, 0) for each in computing)
    return is_doubtful or memory_used_by(claim.id, gpu, owners) != 0


def _is_requesters(owner: Owner, requester: Requester) -> bool:
    if requester.uid is not None and owner.uid == requester.uid:
        return True
    return owner.process is not None and owner.process == requester.process


def _payer(claim: ClaimRecord) -> _Payer:
    return claim.process or claim.id


def shared_load(gpu: Gpu, sharers: Sequence[Gpu], measure: Callable[[Gpu], Load]) -> Load:
    """The load of a slice whose memory is also that of the `sharers`."""
    whole = capacity(gpu)
    if whole is None or gpu.memory_free is None:
        return measure(gpu)
    part = whole // (len(sharers) + 1)
    own_pids = {process.pid for process in gpu.processes or ()}
    used = taken = 0
    for sharer in sharers:
        processes = tuple(each for each in sharer.processes or () if each.pid not in own_pids)
        listed = sum(process.memory or 0 for process in processes if not process.graphics)
        load = measure(dataclasses.replace(sharer, processes=processes, memory_free=whole - listed))
        promised = whole - (whole if load.room is None else load.room)
        used += listed
        # An exclusive claim has no budget, so it counts as an equal part of the memory.
        taken += max(promised, part if load.is_held_whole() else 0)
    # The driver's free memory is that of the whole instance, and the sharers' use is in `taken`.
    load = measure(dataclasses.replace(gpu, memory_free=min(whole, gpu.memory_free + used)))
    if load.room is None or not taken:
        return load
    return load._replace(room=load.room - taken, least_for_exclusive=part)
