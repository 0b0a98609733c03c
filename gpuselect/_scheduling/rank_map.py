"""Which rank or worker gets which GPUs. Every launcher and pool goes through this one map."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuselect._base.errors import NoSuchGpuError, UsageError
from gpuselect._base.messages import plural
from gpuselect._base.records import ClaimRecord, Gang, Process, Seat, Waiter
from gpuselect._devices.gpu import Gpu, Topology, short_name, takes_one_process
from gpuselect._scheduling.choice import Candidate, choose
from gpuselect._scheduling.load import claims_inside, outer_claim
from gpuselect._scheduling.request import Request, Selectors, parse_count, parse_selectors, selects

MASKS = ("own", "first", "job")


class Layout(NamedTuple):
    """How the user wants ranks spread over GPUs. The fields are the flags of the same names."""

    gpus_per_rank: int = 1
    ranks_per_gpu: int | None = None
    map: tuple[str, ...] | None = None
    mask: str | None = None


class Demand(NamedTuple):
    """How many GPUs a layout needs, among which, and how many ranks then share one at most."""

    gpu_count: int
    among: list[Gpu]
    most_ranks_on_a_gpu: int


def parse_layout(
    gpus_per_rank: object = None,
    ranks_per_gpu: object = None,
    map: Selectors | None = None,
    mask: str | None = None,
) -> Layout:
    if mask is not None and (mask := str(mask).strip().lower()) not in MASKS:
        raise UsageError(f"{mask!r} is not a mask", f"use {', '.join(MASKS)}")
    return Layout(
        1 if gpus_per_rank is None else parse_count(gpus_per_rank, "GPUs per rank"),
        None if ranks_per_gpu is None else parse_count(ranks_per_gpu, "ranks per GPU"),
        None if map is None else parse_selectors(map),
        mask,
    )


def demand(layout: Layout, ranks: int, total: int | None, eligible: Sequence[Gpu]) -> Demand:
    """Work out how many GPUs the ranks need. `total` is the user's own limit, from -g."""
    if layout.map is not None:
        uses = Counter(gpu for gpus in _given_map(layout, ranks, eligible) for gpu in gpus)
        return Demand(len(uses), [gpu for gpu in eligible if gpu in uses], max(uses.values()))
    per_rank = layout.gpus_per_rank
    groups = math.ceil(ranks / (layout.ranks_per_gpu or 1))
    if total is not None and total < per_rank * (groups if layout.ranks_per_gpu else 1):
        raise UsageError(
            f"{plural(total, 'GPU')} cannot hold this layout",
            "ask for more GPUs, or give no number",
        )
    if layout.ranks_per_gpu is None:
        groups = max(1, min(groups, (total or len(eligible)) // per_rank))
    sharers = min(ranks, layout.ranks_per_gpu or math.ceil(ranks / groups))
    return Demand(groups * per_rank, list(eligible), sharers)


def seat_ranks(
    layout: Layout,
    gpus: Sequence[Gpu],
    topology: Topology,
    rank_cpus: Sequence[frozenset[int] | None],
    divide_cpus: bool = False,
) -> tuple[Seat, ...]:
    """Map ranks to the claimed GPUs. `rank_cpus` has each rank's CPUs, or None if unbound."""
    ranks = len(rank_cpus)
    if layout.map is not None:
        places = _given_map(layout, ranks, gpus)
    else:
        groups = _linked_groups(gpus, layout.gpus_per_rank, topology)
        sharers = layout.ranks_per_gpu
        blocks = [
            rank // sharers if sharers else rank * len(groups) // ranks for rank in range(ranks)
        ]
        places = [groups[block] for block in blocks]
        if len(groups) > 1 and any(rank_cpus):
            places = _beside_their_cpus(places, topology, rank_cpus)
    uuids = [tuple(gpu.uuid for gpu in place) for place in places]
    if not divide_cpus:
        return tuple(map(Seat, uuids))
    pools = [
        (cpus_of(place, topology), cpus) for place, cpus in zip(places, rank_cpus, strict=True)
    ]
    return tuple(
        Seat(uuids[rank], pools[:rank].count(pool), pools.count(pool))
        for rank, pool in enumerate(pools)
    )


def rank_mask(seats: Sequence[Seat], rank: int, mask: str) -> tuple[str, ...]:
    """The GPUs that a rank sees, in order."""
    own = () if mask == "job" else seats[rank].gpus
    others = () if mask == "own" else (uuid for seat in seats for uuid in seat.gpus)
    return tuple(dict.fromkeys((*own, *others)))


def cpus_of(gpus: Sequence[Gpu], topology: Topology) -> frozenset[int]:
    return frozenset().union(*(topology.cpus(gpu) or () for gpu in gpus))


def _given_map(layout: Layout, ranks: int, eligible: Sequence[Gpu]) -> list[list[Gpu]]:
    words, per_rank, sharers = layout.map or (), layout.gpus_per_rank, layout.ranks_per_gpu or 1
    needed = math.ceil(ranks / sharers) * per_rank
    if len(words) < needed:
        raise UsageError(
            f"the map names {plural(len(words), 'GPU')}, but {needed} are needed for "
            f"{plural(ranks, 'rank')}",
            "add entries, and repeat one to share it",
        )
    gpus = [_one_named(word, eligible) for word in words[:needed]]
    places = [gpus[rank // sharers * per_rank :][:per_rank] for rank in range(ranks)]
    if any(len(set(place)) < per_rank for place in places):
        raise UsageError("the map gives one rank the same GPU twice", "name different ones")
    return places


def _one_named(word: str, eligible: Sequence[Gpu]) -> Gpu:
    named = [gpu for gpu in eligible if selects(word, gpu)]
    if len(named) > 1:
        choices = ", ".join(map(short_name, named))
        raise UsageError(f"{word} in the map could be any of {choices}", "name one")
    if not named:
        choices = ", ".join(map(short_name, eligible)) or "none"
        raise NoSuchGpuError(f"GPU {word} of the map is not eligible here", f"these are: {choices}")
    return named[0]


def _linked_groups(gpus: Sequence[Gpu], size: int, topology: Topology) -> list[list[Gpu]]:
    if size == 1:
        return [[gpu] for gpu in gpus]
    left, groups = list(gpus), []
    while left:
        groups.append(choose([Candidate(gpu) for gpu in left], size, "memory", topology))
        left = [gpu for gpu in left if gpu not in groups[-1]]
    return sorted(groups, key=lambda group: gpus.index(group[0]))


def _beside_their_cpus(
    places: list[list[Gpu]], topology: Topology, rank_cpus: Sequence[frozenset[int] | None]
) -> list[list[Gpu]]:
    """Reorder the places so that each rank gets GPUs beside the CPUs that it is bound to.

    A place is the list of GPUs for one rank. The ranks with the fewest places beside them choose
    first, and ranks that find none get what is left, in order.
    """
    domains = [cpus_of(place, topology) for place in places]
    everywhere = range(len(places))
    near = [[at for at in everywhere if domains[at] & (cpus or set())] for cpus in rank_cpus]
    free, taken = dict.fromkeys(everywhere), {}
    for rank in sorted(everywhere, key=lambda rank: len(near[rank]) or len(places)):
        choices = near[rank] if len(near[rank]) < len(places) else []
        if (at := next((at for at in choices if at in free), None)) is not None:
            taken[rank] = at
            del free[at]
    rest = iter(free)
    return [places[taken[rank] if rank in taken else next(rest)] for rank in everywhere]


# Gangs: the first rank claims for all the ranks on its node, and each then takes its seat.

# Ranks that have not started yet keep their seats for this many seconds, even if all the ranks
# that did start have ended.
LATEST_RANK = 600.0


class LocalRanks(NamedTuple):
    """The ranks on this node that claim together, or the workers of a pool."""

    # Names their launch. None if one process claims for them all, so that no gang is needed.
    key: str | None
    size: int
    # Which of them is asking.
    position: int
    layout: Layout
    # As long as the launcher runs, seats are kept for ranks that have not started yet.
    launcher: Process | None = None
    # Gives the CPUs that each rank is bound to, or None for a rank that is not bound.
    read_bindings: Callable[[], Sequence[frozenset[int] | None]] | None = None
    # Whether the launcher may have given each rank a different mask.
    may_be_fenced_apart: bool = False
    # The local rank at each position, if some of the node's ranks take no part.
    local_ranks: tuple[int, ...] = ()

    def only(self, local_ranks: Sequence[int]) -> "LocalRanks":
        """The same launch, as if the node had only these ranks."""
        read_all = self.read_bindings
        return self._replace(
            size=len(local_ranks),
            position=local_ranks.index(self.position),
            read_bindings=read_all and (lambda: [read_all()[each] for each in local_ranks]),
            local_ranks=tuple(local_ranks),
        )

    def local_rank(self, position: int) -> int:
        return self.local_ranks[position] if self.local_ranks else position

    def demand(self, total: int | None, eligible: Sequence[Gpu]) -> Demand:
        return demand(self.layout, self.size, total, eligible)

    def gang_key(self, uid: int, fence: Sequence[Gpu], outer: ClaimRecord | None) -> str | None:
        """Only ranks that see the same GPUs can agree on a map of them."""
        uuids = sorted(gpu.uuid for gpu in fence)
        return self.key and digest((uid, self.key, outer and outer.id, uuids), 24)


class GangClaim(NamedTuple):
    """A claim whose holder is known to be a gang."""

    record: ClaimRecord
    gang: Gang

    def seat(self, position: int) -> Seat:
        return self.gang.seats[position % len(self.gang.seats)]

    def mask(self, position: int, kind: str) -> tuple[str, ...]:
        return rank_mask(self.gang.seats, position % len(self.gang.seats), kind)


def digest(parts: object, length: int) -> str:
    import hashlib

    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:length]


def gang_name(waiter: Waiter, request: Request, ranks: LocalRanks) -> str:
    """The gang key, followed by a digest of what the ranks must agree on to share one map."""
    terms = (ranks.size, ranks.layout._replace(mask=None), request.gpu_count, request.memory)
    return f"{waiter.gang}/{digest(terms, 8)}"


def gangs_of(waiter: Waiter, claims: Sequence[ClaimRecord]) -> list[GangClaim]:
    """The live gangs of the waiter's launch."""
    return [
        GangClaim(claim, claim.holder)
        for claim in claims
        if isinstance(claim.holder, Gang)
        and (claim.uid, claim.holder.name.partition("/")[0]) == (waiter.uid, waiter.gang)
        and not _was_overrun(claim, claims)
    ]


def has_seat_for(waiter: Waiter, claims: Sequence[ClaimRecord]) -> bool:
    """Whether another rank has already claimed this rank's GPUs for it."""
    return waiter.seat is not None and any(
        waiter.seat not in each.gang.seated or occupant(each, waiter.seat, claims)
        for each in gangs_of(waiter, claims)
    )


def gang_to_join(
    waiter: Waiter, request: Request, ranks: LocalRanks, claims: Sequence[ClaimRecord]
) -> GangClaim | None:
    """None if this rank has to make the claim for its gang."""
    gangs = gangs_of(waiter, claims)
    if not gangs:
        return None
    name, eligible = gang_name(waiter, request, ranks), set(waiter.requires.gpus)
    for each in gangs:
        if each.gang.name == name and eligible.issuperset(each.seat(ranks.position).gpus):
            return each
    # If this rank has been in all of them, it is simply the first to reach the job's next claim.
    if all(ranks.position in each.gang.seated for each in gangs):
        return None
    raise UsageError(
        "another rank of this launch has claimed GPUs that do not meet this rank's request",
        "give all ranks one request, or let each claim alone with claim_gpus or -g",
    )


def _was_overrun(gang: ClaimRecord, claims: Sequence[ClaimRecord]) -> bool:
    """Whether another claim has taken its GPUs, which can happen while none of its ranks runs."""
    if any(gang.id in claim.outer for claim in claims):
        return False
    return any(
        rival is not gang
        and None in (rival.budgets, gang.budgets)
        and not set(rival.gpus).isdisjoint(gang.gpus)
        for rival in claims_inside(outer_claim(gang, claims), claims)
    )


def occupant(gang: GangClaim, position: int, claims: Sequence[ClaimRecord]) -> ClaimRecord | None:
    """The claim in this seat, which another thread or a child of the same rank may have made."""
    seated = (claim for claim in claims if claim.outer[:1] == (gang.record.id,))
    return next((claim for claim in seated if claim.seat == position), None)


def seat_claim(claim: ClaimRecord, seats: Sequence[Seat], seat: Seat) -> ClaimRecord:
    """The part of a gang's or a pool's claim that belongs to one seat."""
    part = claim.with_gpus(seat.gpus)
    sharers = max(Counter(uuid for each in seats for uuid in each.gpus).values())
    budgets = part.budgets and tuple(budget // sharers for budget in part.budgets)
    return part._replace(budgets=budgets, fraction=claim.fraction / sharers)


def hidden_peers_notice(ranks: LocalRanks, fence: Sequence[Gpu]) -> str | None:
    """A mask can only hide GPUs, so it cannot show those that the scheduler has hidden."""
    mask, sees_only_its_own = ranks.layout.mask, len(fence) == ranks.layout.gpus_per_rank
    if ranks.may_be_fenced_apart and sees_only_its_own and mask in ("first", "job"):
        return (
            f"--mask {mask} cannot show this task the other tasks' GPUs, because the scheduler "
            "lets it see only its own; under Slurm, give srun --gpu-bind=none"
        )
    return None


def check_seat(claim: GangClaim, ranks: LocalRanks, gpus: Sequence[Gpu]) -> str | None:
    """Refuse a seat that cannot be shared. Returns a notice if this rank is the first to share."""
    seated = claim.gang.seated
    taken = Counter(uuid for each in seated for uuid in claim.seat(each).gpus)
    if ranks.position in seated or not any(taken[uuid] for uuid in claim.seat(ranks.position).gpus):
        return None
    shared = f"ranks share GPU {','.join(map(short_name, gpus))}"
    if any(takes_one_process(gpu) for gpu in gpus):
        raise NoSuchGpuError(f"{shared}, which exclusive-process mode forbids", "start fewer ranks")
    # The scheduler seemed to give each task its own GPU, but several tasks see this one.
    if claim.record.budgets and len(seated) >= len(claim.gang.seats):
        raise UsageError(
            f"{shared}, so their budgets must be claimed together",
            "give their number with --ranks-per-gpu N (in Python, ranks_per_gpu=N)",
        )
    if ranks.layout.ranks_per_gpu or ranks.layout.map or max(taken.values()) > 1:
        return None
    return (
        "there are more ranks than eligible GPUs, so ranks share them evenly; "
        "NCCL does not allow that (set --ranks-per-gpu to say that you mean it)"
    )
