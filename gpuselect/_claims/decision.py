"""From the GPUs that the plan grants to the records that make the claim."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import Match
from gpuselect._devices.gpu import capacity, short_name
from gpuselect._records import (
    ClaimRecord,
    Command,
    Holder,
    Member,
    Pool,
    PythonCode,
    Reservation,
    Shell,
    TimeLimit,
    Waiter,
    holder_obstacle,
)
from gpuselect._scheduling.availability import Availability, fraction_of
from gpuselect._scheduling.plan import Plan
from gpuselect._scheduling.request import Request
from gpuselect._store import clock
from gpuselect._units import format_size, size_in_bytes

if TYPE_CHECKING:
    from gpuselect._scheduling.gang import GangClaim


class Decision(NamedTuple):
    claim: ClaimRecord
    # The gang in which the claim takes a seat, and its record if that has to be written first.
    gang: "GangClaim | None" = None
    new_gang: ClaimRecord | None = None
    # What to tell the user once the claim is made.
    notices: Sequence[str] = ()


def decide(
    granted: ClaimRecord, plan: Plan, match: Match, request: Request, claimant: Claimant
) -> Decision:
    if claimant.resumes:
        return Decision(claimant.resumes)
    notices = _stranger_warnings(plan, match.waiter, granted)
    notices += _drain_notices(plan, match.waiter, granted) if plan.snapshot.drains else []
    claim, ranks = held_by(granted, match, claimant), match.ranks
    as_held = claim._replace(seat=ranks.position) if ranks and ranks.key else claim
    if claim.preemptible and (obstacle := holder_obstacle(as_held)):
        from gpuselect._claims.wording import cannot_be_paused

        notices.append(cannot_be_paused(obstacle))
    if ranks is None:
        return Decision(claim, notices=notices)
    from gpuselect._claims.seats import seat_ranks_of

    return seat_ranks_of(claim, match, ranks, request, claimant, notices)


def join(
    match: Match, request: Request, claimant: Claimant, claims: Sequence[ClaimRecord]
) -> Decision | None:
    """The claim of a worker or rank whose GPUs were already claimed for it, if it is one."""
    if match.joins_outer and match.outer:
        return Decision(_as_member(match, match.outer, claimant))
    ranks = match.ranks
    if ranks is None or ranks.key is None:
        return None
    from gpuselect._claims.seats import join_gang

    return join_gang(match, ranks, request, claimant, claims)


def held_by(claim: ClaimRecord, match: Match, claimant: Claimant) -> ClaimRecord:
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
        program=waiter.program,
        requested=waiter.requested,
        started=now.wall,
        began=now,
        time_limit=limit,
        preemptible=waiter.terms.preemptible,
        pause=None,
        rank=claimant.rank,
        team=claimant.team,
        sweep=waiter.sweep,
        is_submitted=claimant.is_submitted,
        priority=waiter.terms.priority,
        # What runs inside a job under MPS is a client of that job's server.
        mps_group=match.machine.backend.mps.group_in(match.environment),
    )


def _as_member(match: Match, outer: ClaimRecord, claimant: Claimant) -> ClaimRecord:
    requires, by_uuid = match.waiter.requires, {gpu.uuid: gpu for gpu in match.machine.gpus}
    gpus = [by_uuid[uuid] for uuid in outer.gpus if uuid in requires.gpus]
    holder = Member(claimant.process, claimant.thread)
    claim = ClaimRecord("", None, holder, tuple(gpu.uuid for gpu in gpus))
    if (memory := requires.memory) is not None:
        budgets = tuple(size_in_bytes(memory, capacity(gpu) or 0) for gpu in gpus)
        claim = claim._replace(budgets=budgets, fraction=fraction_of(gpus[0], memory))
    return held_by(claim, match, claimant)._replace(holder=holder)


def _drain_notices(plan: Plan, waiter: Waiter, granted: ClaimRecord) -> list[str]:
    from gpuselect._claims.wording import coming_drain

    if waiter.terms.time or waiter.terms.reserves:
        return []
    coming, gpus = plan.queue_of(waiter)[0].drains(waiter, math.inf), plan.snapshot.gpus()
    met = {uuid: coming[uuid] for uuid in granted.gpus if uuid in coming}
    return [
        coming_drain(drain, (gpus[uuid] for uuid in met if met[uuid] == drain))
        for drain in dict.fromkeys(met.values())
    ]


def _stranger_warnings(plan: Plan, waiter: Waiter, granted: ClaimRecord) -> list[str]:
    """An exclusive claim keeps other claims off its GPU, but not programs that never ask."""
    if granted.budgets or granted.outer:
        return []
    warnings, before = [], Availability(plan.snapshot, None)
    for load in (before.load(waiter, uuid) for uuid in granted.gpus):
        gpu = load.gpu
        if load.has_working_stranger and (load.has_strangers or gpu.utilization):
            use = format_size(load.stranger_memory or None)
            busy = f", utilization: {gpu.utilization}%" if gpu.utilization else ""
            warnings.append(
                f"GPU {short_name(gpu)} is already in use by a program without a claim (memory: "
                f"{use}{busy}); to wait for a GPU that nobody uses, add --idle "
                "(in Python, idle=True)"
            )
    return warnings
