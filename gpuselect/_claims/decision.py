"""From a look to the records that would make the claim."""

import time
from typing import NamedTuple

from gpuselect._claims import gang as gangs
from gpuselect._claims.admission import budget_for
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.look import Look
from gpuselect._devices.gpu import capacity
from gpuselect._scheduling.choice import choose
from gpuselect._scheduling.policies import Candidate
from gpuselect._scheduling.rank_map import seat_ranks
from gpuselect._scheduling.request import Request
from gpuselect._store.record import Expiry, Record, new_id
from gpuselect._units import size_in_bytes


class Decision(NamedTuple):
    record: Record
    gang: Record | None = None
    gang_is_new: bool = False
    notice: str | None = None


def decide(request: Request, claimant: Claimant, look: Look, requested: float) -> Decision | None:
    """None if the claimant has to wait."""
    petition, claims = look.petition, look.situation.claims
    record = petition.record._replace(
        id=new_id(),
        kind=claimant.kind,
        process=claimant.process if claimant.duration is None else None,
        thread=claimant.thread,
        requested=requested,
        started=time.time(),
        expires=None if claimant.duration is None else Expiry.after(claimant.duration),
        launch=claimant.launch and claimant.launch.key,
        local_rank=claimant.launch and claimant.launch.local_rank,
        gang=None,
        need=None,
    )
    if petition.joins_outer and look.outer:
        return Decision(_joined(record, look, look.outer))
    crew, gang = petition.crew, gangs.gang_to_join(petition, request, claims)
    gang_is_new = gang is None
    if gang is None:
        if not look.is_enough():
            return None
        record = with_best_gpus(record, request, look, look.admission.candidates)
        if crew is None or crew.key is None:
            only_rank = crew is not None and crew.size == 1
            return Decision(record.with_gpus(record.seats[0].gpus) if only_rank else record)
        gang = record._replace(
            id=new_id(),
            kind="gang",
            gang=gangs.gang_name(petition, request, crew),
            process=crew.launcher,
            thread=None,
            launch=None,
            local_rank=None,
            expires=Expiry.after(gangs.LATEST_RANK),
        )
    if crew is None or gangs.occupant(gang, crew, claims):
        return None
    seat = gangs.seat_of(gang, crew.position)
    gpus = [gpu for uuid in seat.gpus if (gpu := look.situation.gpus.get(uuid))]
    member = record._replace(
        gpus=seat.gpus,
        budgets=gangs.seat_budgets(gang, gang.seats, seat),
        outer=(gang.id, *gang.outer),
        seats=(),
        seat=crew.position,
    )
    return Decision(member, gang, gang_is_new, gangs.check_seat(gang, crew, gpus))


def with_best_gpus(
    record: Record, request: Request, look: Look, candidates: list[Candidate]
) -> Record:
    """The record with the GPUs that the request would get of these, and its crew's seats."""
    need, crew, topology = look.petition.need, look.petition.crew, look.machine.topology
    bindings = crew.read_bindings() if crew and crew.read_bindings else []
    gpus = choose(
        candidates, need.gpu_count, request.policy, topology, list(filter(None, bindings))
    )
    by_uuid = {candidate.gpu.uuid: candidate for candidate in candidates}
    budgets = tuple(budget_for(need, by_uuid[gpu.uuid]) for gpu in gpus)
    seats = crew and seat_ranks(
        crew.layout, gpus, topology, bindings or [None] * crew.size, request.bind_cpu
    )
    return record._replace(
        gpus=tuple(gpu.uuid for gpu in gpus),
        budgets=None if need.memory is None else budgets,
        seats=seats or (),
    )


def _joined(record: Record, look: Look, outer: Record) -> Record:
    need = look.petition.need
    uuids = tuple(uuid for uuid in outer.gpus if uuid in need.gpus)
    wholes = (capacity(look.situation.gpus[uuid]) or 0 for uuid in uuids)
    budgets = tuple(size_in_bytes(need.memory or 0, whole) for whole in wholes)
    return record._replace(
        kind="member", gpus=uuids, budgets=None if need.memory is None else budgets
    )
