"""Gangs: the first rank claims for all the ranks on its node, and each then takes its seat."""

import hashlib
from collections import Counter
from collections.abc import Sequence

from gpuselect._claims.admission import rivals_in, scope_of
from gpuselect._claims.claimant import Crew
from gpuselect._claims.petition import Petition
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._errors import NoSuchGpuError, UsageError
from gpuselect._scheduling.rank_map import Seat
from gpuselect._scheduling.request import Request
from gpuselect._store.record import Record

# For how long a gang whose ranks have all ended still expects the ones that never came.
LATEST_RANK = 600.0


def gang_name(petition: Petition, request: Request, crew: Crew) -> str:
    """The launch, and then what its ranks must agree on to share one map."""
    terms = (crew.size, crew.layout._replace(mask=None), request.gpu_count, request.memory)
    return f"{petition.record.gang}/{hashlib.sha256(ascii(terms).encode()).hexdigest()[:8]}"


def find_gang(petition: Petition, claims: Sequence[Record]) -> Record | None:
    return next(iter(_gangs_of_launch(petition, claims)), None)


def gang_to_join(petition: Petition, request: Request, claims: Sequence[Record]) -> Record | None:
    """None if the rank has to found one."""
    crew, gangs = petition.crew, _gangs_of_launch(petition, claims)
    if crew is None or not gangs:
        return None
    name, eligible = gang_name(petition, request, crew), set(petition.need.gpus)
    for gang in gangs:
        if gang.gang == name and eligible.issuperset(seat_of(gang, crew.position).gpus):
            return gang
    # A rank that has sat in them all is only the first to reach the job's next claim.
    if all(crew.position in gang.seated for gang in gangs):
        return None
    raise UsageError(
        "another rank of this launch has claimed GPUs that do not meet this rank's request; "
        "give all ranks one request, or let each claim alone with claim_gpus or -g"
    )


def _gangs_of_launch(petition: Petition, claims: Sequence[Record]) -> list[Record]:
    return [
        claim
        for claim in claims
        if (claim.kind, claim.uid) == ("gang", petition.record.uid)
        and (claim.gang or "").partition("/")[0] == petition.record.gang
        and not _was_overrun(claim, claims)
    ]


def _was_overrun(gang: Record, claims: Sequence[Record]) -> bool:
    """Whether another claim has its GPUs, as can happen to a gang with no running rank."""
    if any(gang.id in claim.outer for claim in claims):
        return False
    return any(
        rival is not gang
        and None in (rival.budgets, gang.budgets)
        and not set(rival.gpus).isdisjoint(gang.gpus)
        for rival in rivals_in(scope_of(gang, claims), claims)
    )


def occupant(gang: Record, crew: Crew, claims: Sequence[Record]) -> Record | None:
    """Another thread or child of this rank may sit in its seat."""
    seated = (claim for claim in claims if claim.outer[:1] == (gang.id,))
    return next((claim for claim in seated if claim.seat == crew.position), None)


def seat_of(gang: Record, position: int) -> Seat:
    return gang.seats[position % len(gang.seats)]


def seat_budgets(holder: Record, seats: Sequence[Seat], seat: Seat) -> tuple[int, ...] | None:
    """A seat's part of what its gang or pool holds."""
    if holder.budgets is None:
        return None
    crowd = max(Counter(uuid for each in seats for uuid in each.gpus).values())
    return tuple((holder.budget(uuid) or 0) // crowd for uuid in seat.gpus)


def check_seat(gang: Record, crew: Crew, gpus: Sequence[Gpu]) -> str | None:
    """Refuse a seat that cannot be shared. Returns a notice if this rank is the first to share."""
    seat = seat_of(gang, crew.position)
    taken = Counter(uuid for each in gang.seated for uuid in seat_of(gang, each).gpus)
    if crew.position in gang.seated or not any(taken[uuid] for uuid in seat.gpus):
        return None
    shared = f"ranks share GPU {','.join(map(short_name, gpus))}"
    if any(gpu.compute_mode == "exclusive-process" for gpu in gpus):
        raise NoSuchGpuError(f"{shared}, which exclusive-process mode forbids; start fewer ranks")
    # Tasks that were taken to have a GPU each can turn out to be more than the seats.
    if gang.budgets and len(gang.seated) >= len(gang.seats):
        raise UsageError(
            f"{shared}, so their budgets must be claimed together; "
            "give their number with --ranks-per-gpu N (in Python, ranks_per_gpu=N)"
        )
    if crew.layout.ranks_per_gpu or crew.layout.map or max(taken.values()) > 1:
        return None
    return (
        "there are more ranks than eligible GPUs, so ranks share them evenly; "
        "NCCL does not allow that (set --ranks-per-gpu to say that you mean it)"
    )
