"""Dividing a claim among the ranks of a launch, or the workers of a pool."""

from collections.abc import Sequence

from gpuselect._base import clock
from gpuselect._base.records import ClaimRecord, Gang, Pool, Seat
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.granting import Decision, held_by
from gpuselect._claims.matching import Match
from gpuselect._scheduling.rank_map import (
    LATEST_RANK,
    GangClaim,
    LocalRanks,
    check_seat,
    gang_name,
    gang_to_join,
    hidden_peers_notice,
    occupant,
    seat_claim,
    seat_ranks,
)
from gpuselect._scheduling.request import Request
from gpuselect._store.names import new_id


def seat_ranks_of(
    claim: ClaimRecord,
    match: Match,
    ranks: LocalRanks,
    request: Request,
    claimant: Claimant,
    notices: list[str],
) -> Decision:
    seats = map_ranks(claim.gpus, match, ranks, request)
    if isinstance(claim.holder, Pool):
        return Decision(claim._replace(holder=Pool(claimant.process, seats)), notices=notices)
    if ranks.key is None:
        return Decision(claim.with_gpus(seats[0].gpus), notices=notices)
    name = gang_name(match.waiter, request, ranks)
    holder = Gang(name, ranks.launcher, seats, clock.now().plus(LATEST_RANK))
    gang = claim._replace(id=new_id(), holder=holder, rank=None)
    seated = _take_seat(GangClaim(gang, holder), match, ranks, claimant)
    return seated._replace(new_gang=gang, notices=[*notices, *seated.notices])


def join_gang(
    match: Match,
    ranks: LocalRanks,
    request: Request,
    claimant: Claimant,
    claims: Sequence[ClaimRecord],
) -> Decision | None:
    """Take the seat that another rank has claimed for this one, if there is one."""
    gang = gang_to_join(match.waiter, request, ranks, claims)
    if gang is None or occupant(gang, ranks.position, claims):
        return None
    return _take_seat(gang, match, ranks, claimant)


def map_ranks(
    uuids: Sequence[str], match: Match, ranks: LocalRanks, request: Request
) -> tuple[Seat, ...]:
    gpus = {gpu.uuid: gpu for gpu in match.machine.gpus}
    bindings = ranks.read_bindings() if ranks.read_bindings else [None] * ranks.size
    claimed = [gpus[uuid] for uuid in uuids]
    return seat_ranks(ranks.layout, claimed, match.machine.topology, bindings, request.bind_cpu)


def _take_seat(gang: GangClaim, match: Match, ranks: LocalRanks, claimant: Claimant) -> Decision:
    seat = gang.seat(ranks.position)
    claim = held_by(seat_claim(gang.record, gang.gang.seats, seat), match, claimant)
    claim = claim._replace(outer=(gang.record.id, *gang.record.outer), seat=ranks.position)
    if claim.time_limit and gang.record.time_limit:
        # Others count on the whole gang ending on time, however late a rank has started.
        claim = claim._replace(time_limit=min(claim.time_limit, gang.record.time_limit))
    notice = check_seat(gang, ranks, [g for g in match.machine.gpus if g.uuid in seat.gpus])
    notices = (notice, hidden_peers_notice(ranks, match.fence))
    return Decision(claim, gang, notices=[each for each in notices if each])
