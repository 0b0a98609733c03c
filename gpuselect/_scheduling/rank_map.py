"""Which rank or worker gets which GPUs. Every launcher and pool goes through this one map."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpuselect._devices.gpu import Gpu, Topology, short_name
from gpuselect._errors import NoSuchGpuError, UsageError
from gpuselect._messages import plural
from gpuselect._records import Seat as Seat
from gpuselect._scheduling.choice import choose
from gpuselect._scheduling.policies import Candidate
from gpuselect._scheduling.request import Selectors, parse_count, parse_selectors, selects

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
