"""From the GPUs that the plan grants to the records that make the claim."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuselect._claims import wording
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import Match
from gpuselect._devices.gpu import capacity
from gpuselect._records import (
    ClaimRecord,
    Command,
    Gang,
    Holder,
    Member,
    Pool,
    PythonCode,
    Reservation,
    Seat,
    Shell,
    TimeLimit,
)
from gpuselect._scheduling import gang as gangs
from gpuselect._scheduling.availability import fraction_of
from gpuselect._scheduling.gang import GangClaim, LocalRanks
from gpuselect._scheduling.plan import Plan
from gpuselect._scheduling.preemption import holder_obstacle
from gpuselect._scheduling.rank_map import seat_ranks
from gpuselect._scheduling.request import Request
from gpuselect._store import clock
from gpuselect._store.names import new_id
from gpuselect._units import size_in_bytes


class Decision(NamedTuple):
    claim: ClaimRecord
    # The gang in which the claim takes a seat, and its record if that has to be written first.
    gang: GangClaim | None = None
    new_gang: ClaimRecord | None = None
    # What to tell the user once the claim is made.
    notices: Sequence[str] = ()


def decide(
    granted: ClaimRecord, plan: Plan, match: Match, request: Request, claimant: Claimant
) -> Decision:
    if claimant.resumes:
        return Decision(claimant.resumes)
    notices = wording.stranger_warnings(plan, match.waiter, granted)
    claim, ranks = _held_by(granted, match, claimant), match.ranks
    as_held = claim._replace(seat=ranks.position) if ranks and ranks.key else claim
    if claim.preemptible and (obstacle := holder_obstacle(as_held)):
        notices.append(wording.cannot_be_paused(obstacle))
    if ranks is None:
        return Decision(claim, notices=notices)
    seats = map_ranks(granted.gpus, match, ranks, request)
    if isinstance(claim.holder, Pool):
        return Decision(claim._replace(holder=Pool(claimant.process, seats)), notices=notices)
    if ranks.key is None:
        return Decision(claim.with_gpus(seats[0].gpus), notices=notices)
    name = gangs.gang_name(match.waiter, request, ranks)
    holder = Gang(name, ranks.launcher, seats, clock.now().plus(gangs.LATEST_RANK))
    gang = claim._replace(id=new_id(), holder=holder, rank=None)
    seated = _take_seat(GangClaim(gang, holder), match, ranks, claimant)
    return seated._replace(new_gang=gang, notices=[*notices, *seated.notices])


def join(
    match: Match, request: Request, claimant: Claimant, claims: Sequence[ClaimRecord]
) -> Decision | None:
    """The claim of a worker or rank whose GPUs were already claimed for it, if it is one."""
    if match.joins_outer and match.outer:
        return Decision(_as_member(match, match.outer, claimant))
    ranks = match.ranks
    if ranks is None or ranks.key is None:
        return None
    gang = gangs.gang_to_join(match.waiter, request, ranks, claims)
    if gang is None or gangs.occupant(gang, ranks.position, claims):
        return None
    return _take_seat(gang, match, ranks, claimant)


def map_ranks(
    uuids: Sequence[str], match: Match, ranks: LocalRanks, request: Request
) -> tuple[Seat, ...]:
    gpus = {gpu.uuid: gpu for gpu in match.machine.gpus}
    bindings = ranks.read_bindings() if ranks.read_bindings else [None] * ranks.size
    claimed = [gpus[uuid] for uuid in uuids]
    return seat_ranks(ranks.layout, claimed, match.machine.topology, bindings, request.bind_cpu)


def _held_by(claim: ClaimRecord, match: Match, claimant: Claimant) -> ClaimRecord:
    """The claim as this claimant's own, beginning now."""
    now, waiter, process = clock.now(), match.waiter, claimant.process
    if claimant.starts_process:
        # Until then only the lock keeps the claim alive. If it named the claimant, that process's
        # other requests would take it for their outer claim.
        process = process._replace(pid=0, start=0)
    holders: dict[type, Holder] = {
        PythonCode: PythonCode(process, claimant.thread, claimant.in_task),
        Command: Command(process),
        Shell: Shell(process),
        Pool: Pool(process),
        Reservation: Reservation(now.plus(claimant.duration or 0)),
    }
    limit = None
    if match.time_limit is not None:
        limit = TimeLimit(now.plus(match.time_limit), waiter.terms.enforced_time is not None)
    return claim._replace(
        id=waiter.id,
        uid=waiter.uid,
        holder=holders[claimant.holder_type],
        outer=waiter.outer,
        label=waiter.label,
        requested=waiter.requested,
        started=now.wall,
        began=now,
        time_limit=limit,
        preemptible=waiter.terms.preemptible,
        pause=None,
        rank=claimant.rank,
        sweep=waiter.sweep,
        priority=waiter.terms.priority,
    )


def _take_seat(gang: GangClaim, match: Match, ranks: LocalRanks, claimant: Claimant) -> Decision:
    seat = gang.seat(ranks.position)
    claim = _held_by(gangs.seat_claim(gang.record, gang.gang.seats, seat), match, claimant)
    claim = claim._replace(outer=(gang.record.id, *gang.record.outer), seat=ranks.position)
    if claim.time_limit and gang.record.time_limit:
        # Others count on the whole gang ending on time, however late a rank has started.
        claim = claim._replace(time_limit=min(claim.time_limit, gang.record.time_limit))
    notice = gangs.check_seat(gang, ranks, [g for g in match.machine.gpus if g.uuid in seat.gpus])
    notices = (notice, gangs.hidden_peers_notice(ranks, match.fence))
    return Decision(claim, gang, notices=[each for each in notices if each])


def _as_member(match: Match, outer: ClaimRecord, claimant: Claimant) -> ClaimRecord:
    requires, by_uuid = match.waiter.requires, {gpu.uuid: gpu for gpu in match.machine.gpus}
    gpus = [by_uuid[uuid] for uuid in outer.gpus if uuid in requires.gpus]
    holder = Member(claimant.process, claimant.thread)
    claim = ClaimRecord("", None, holder, tuple(gpu.uuid for gpu in gpus))
    if (memory := requires.memory) is not None:
        budgets = tuple(size_in_bytes(memory, capacity(gpu) or 0) for gpu in gpus)
        claim = claim._replace(budgets=budgets, fraction=fraction_of(gpus[0], memory))
    return _held_by(claim, match, claimant)._replace(holder=holder)
