"""Choosing among the GPUs that a request could take."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from gpuselect._base.errors import UsageError
from gpuselect._base.records import Policy, Preferences, Waiter
from gpuselect._base.units import MIB
from gpuselect._devices.gpu import Gpu, Topology

# Amounts of free memory that differ by no more than this count as equal.
_MEMORY_TIE = 512 * MIB
# The score of a value that the driver does not give. It sorts last.
_UNKNOWN = 10**6


class Candidate(NamedTuple):
    """A GPU that could be claimed now."""

    gpu: Gpu
    # The memory that the request could use: what is free or already its own, less others' budgets.
    room: int | None = None
    others_compute: bool = False


class Merit(NamedTuple):
    # What the policy cares about most. A GPU of a worse tier loses, however well it is linked.
    tier: tuple[int, ...]
    # Breaks ties within a tier. For a set of GPUs, their links count for more than this.
    detail: tuple[int, ...]


def merits(candidates: Sequence[Candidate], policy: Policy) -> list[Merit]:
    memory_classes = _memory_classes(candidates, tightest_first=policy == "pack")
    key_places = _key_places(candidates, policy)
    result = []
    for (gpu, room, others_compute), key_place in zip(candidates, key_places, strict=True):
        memory = memory_classes.get(room, _UNKNOWN)
        capability = gpu.compute_capability
        newest = _UNKNOWN if capability is None else -(10 * capability.major + capability.minor)
        load = _UNKNOWN if gpu.utilization is None else gpu.utilization
        if policy == "capability":
            merit = Merit((newest, others_compute), (memory, load))
        elif policy == "pack":
            merit = Merit((memory,), (not others_compute, abs(newest), load))
        else:
            merit = Merit((key_place, others_compute), (memory, newest, load))
        result.append(merit._replace(tier=(gpu._has_had_errors, *merit.tier)))
    return result


def _memory_classes(candidates: Sequence[Candidate], tightest_first: bool) -> dict[int | None, int]:
    """Group the amounts of room into classes, best first. Nearly equal amounts share a class."""
    rooms = {candidate.room for candidate in candidates if candidate.room is not None}
    classes: dict[int | None, int] = {}
    leaders: list[int] = []
    for room in sorted(rooms, reverse=not tightest_first):
        if not leaders or abs(room - leaders[-1]) > _MEMORY_TIE:
            leaders.append(room)
        classes[room] = len(leaders)
    return classes


def _key_places(candidates: Sequence[Candidate], policy: Policy) -> list[int]:
    if isinstance(policy, str):
        return [0] * len(candidates)
    keys = [policy(candidate.gpu) for candidate in candidates]
    try:
        order = sorted(key for key in keys if key is not None)
    except TypeError as error:
        raise UsageError(
            f"the policy's keys cannot be sorted ({error})", "return numbers"
        ) from None
    return [_UNKNOWN if key is None else order.index(key) for key in keys]


# The best GPU or set of GPUs among the candidates.
#
# All possible sets pass through a list of criteria, and each criterion keeps only the sets that it
# scores highest. Once one set is left, the remaining criteria are skipped. So the topology, which
# is slow to read, is read only when it decides something.

# A set of GPUs, as ascending positions in the list of candidates.
_Set = tuple[int, ...]
_PairWeights = dict[tuple[int, int], int]
# A criterion returns how it scores a set, or None if it would score them all alike.
_Score = Callable[[_Set], Any] | None

# Up to this many candidates, every possible set is tried.
_EXACT_UP_TO = 16
_MOST_SETS = math.comb(_EXACT_UP_TO, _EXACT_UP_TO // 2)


def choose(
    candidates: Sequence[Candidate],
    count: int,
    policy: Policy,
    topology: Topology,
    rank_cpus: Sequence[frozenset[int]] = (),
) -> list[Gpu]:
    """The best `count` candidates, in their given order.

    `rank_cpus` has the CPUs to which each rank of a launch is bound.
    """
    if count == len(candidates):
        return [candidate.gpu for candidate in candidates]
    search = _Search(candidates, merits(candidates, policy), count, topology, rank_cpus)
    return [candidates[place].gpu for place in search.best()]


def choose_for(
    waiter: Waiter, candidates: Sequence[Candidate], topology: Topology
) -> list[Candidate]:
    """The candidates that a waiter takes: those that it prefers, and then the best of the rest."""
    count, (policy, _, rank_cpus) = waiter.requires.gpu_count, waiter.prefers
    chosen, others = _split_preferred(candidates, waiter.prefers)
    if len(chosen) < count:
        best = choose(others, count - len(chosen), policy, topology, rank_cpus)
        chosen += [candidate for candidate in others if candidate.gpu in best]
    return chosen[:count]


def best_first(
    candidates: Sequence[Candidate], preferences: Preferences, topology: Topology
) -> list[Gpu]:
    """The candidates in the order in which single claims would take them."""
    preferred, left = _split_preferred(candidates, preferences)
    ranked = [candidate.gpu for candidate in preferred]
    while left:
        ranked += choose(left, 1, preferences.policy, topology)
        left = [candidate for candidate in left if candidate.gpu is not ranked[-1]]
    return ranked


def _split_preferred(
    candidates: Sequence[Candidate], preferences: Preferences
) -> tuple[list[Candidate], list[Candidate]]:
    others = {candidate.gpu.uuid: candidate for candidate in candidates}
    preferred = [others.pop(uuid) for uuid in preferences.prefer if uuid in others]
    return preferred, list(others.values())


class _Search:
    def __init__(
        self,
        candidates: Sequence[Candidate],
        merits: Sequence[Merit],
        count: int,
        topology: Topology,
        rank_cpus: Sequence[frozenset[int]],
    ) -> None:
        self._candidates = candidates
        self._gpus = [candidate.gpu for candidate in candidates]
        self._merits = merits
        self._count = count
        self._topology = topology
        self._rank_cpus = rank_cpus

    def best(self) -> _Set:
        criteria = [self._by_detail, self._by_cpus, self._by_what_is_left]
        if self._count > 1:
            criteria = [
                self._by_nvlinks,
                self._by_one_model,
                self._by_room,
                self._by_cpus,
                self._by_pcie,
                self._by_detail,
                self._by_what_is_left,
            ]
        sets = self._sets_of_the_best_tiers()
        for criterion in criteria:
            if len(sets) > 1 and (score := criterion()):
                scores = list(map(score, sets))
                top = max(scores)
                sets = [each for each, value in zip(sets, scores, strict=True) if value == top]
        return min(sets)

    def _sets_of_the_best_tiers(self) -> list[_Set]:
        """Every set that takes no GPU of a worse tier while one of a better tier is left out."""
        tiers = [merit.tier for merit in self._merits]
        last = sorted(tiers)[self._count - 1]
        certain = tuple(place for place, tier in enumerate(tiers) if tier < last)
        tied = [place for place, tier in enumerate(tiers) if tier == last]
        missing = self._count - len(certain)
        exact = math.comb(len(tied), missing) <= _MOST_SETS
        rests = combinations(tied, missing) if exact else self._neighbourhoods(tied, missing)
        return [tuple(sorted(certain + rest)) for rest in rests] if certain else list(rests)

    def _neighbourhoods(self, places: list[int], size: int) -> set[_Set]:
        """Where there are too many sets to try, try only each GPU with its nearest neighbours."""

        def nearest(centre: int) -> _Set:
            def remoteness(place: int) -> tuple[Any, ...]:
                if place == centre:
                    return (-math.inf,)
                pair = (min(centre, place), max(centre, place))
                other_model = self._gpus[place].name != self._gpus[centre].name
                detail = self._merits[place].detail
                return (-self._nvlinks[pair], other_model, -self._closeness[pair], detail)

            return tuple(sorted(sorted(places, key=remoteness)[:size]))

        return set(map(nearest, places[:: math.ceil(len(places) / 32)]))

    def _pair_weights(self, weigh: Callable[[Gpu, Gpu], int]) -> _PairWeights:
        pairs = combinations(enumerate(self._gpus), 2)
        return {(i, j): weigh(a, b) for (i, a), (j, b) in pairs}

    @functools.cached_property
    def _nvlinks(self) -> _PairWeights:
        return self._pair_weights(self._topology.nvlinks)

    @functools.cached_property
    def _closeness(self) -> _PairWeights:
        return self._pair_weights(lambda a, b: -self._topology.pcie_distance(a, b))

    def _by_nvlinks(self) -> _Score:
        return _sum_over_pairs(self._nvlinks)

    def _by_pcie(self) -> _Score:
        return _sum_over_pairs(self._closeness)

    def _by_one_model(self) -> _Score:
        names = [gpu.name for gpu in self._gpus]
        if len(set(names)) == 1:
            return None
        return lambda places: -len({names[place] for place in places})

    def _by_room(self) -> _Score:
        """Avoid a GPU that has less than half the free memory of the others that could be had.

        This ranks above PCIe distance, since a shorter path is not worth that much memory.
        """
        rooms = [candidate.room or 0 for candidate in self._candidates]
        attainable = sorted(rooms, reverse=True)[self._count - 1]
        return _sum_over_gpus([2 * room >= attainable for room in rooms])

    def _by_detail(self) -> _Score:
        order = sorted({merit.detail for merit in self._merits})
        return _sum_over_gpus([-order.index(merit.detail) for merit in self._merits])

    def _by_cpus(self) -> _Score:
        """How many of the set's GPUs have a rank bound beside them."""
        if not self._rank_cpus:
            return None
        domains = [self._topology.cpus(gpu) or frozenset() for gpu in self._gpus]
        demand: Counter[frozenset[int]] = Counter()
        for cpus in self._rank_cpus:
            beside = {domain for domain in domains if domain & cpus}
            if len(beside) == 1:
                demand[beside.pop()] += 1
        if not demand or len(set(domains)) == 1:
            return None
        ranks = len(self._rank_cpus)
        wanted = [
            ({place for place, each in enumerate(domains) if each == domain}, n * self._count)
            for domain, n in demand.items()
        ]
        return lambda places: sum(
            min(len(near.intersection(places)) * ranks, n) for near, n in wanted
        )

    def _by_what_is_left(self) -> _Score:
        """Prefer the set that leaves the best-linked pairs of GPUs free for later requests."""
        size = len(self._gpus)
        if size - self._count < 2 or len(set(self._nvlinks.values())) == 1:
            return None
        if size > _EXACT_UP_TO:
            # Finding the best pairs would take too long, so take the GPUs with the fewest links.
            links = Counter[int]()
            for (i, j), count in self._nvlinks.items():
                links.update({i: count, j: count})
            return _sum_over_gpus([-links[place] for place in range(size)])
        best_pairing = _pairing_solver(size, tuple(self._nvlinks.items()))
        return lambda places: best_pairing(2**size - 1 - sum(1 << place for place in places))


def _sum_over_gpus(weights: Sequence[int]) -> _Score:
    if len(set(weights)) == 1:
        return None
    return lambda places: sum(map(weights.__getitem__, places))


def _sum_over_pairs(weights: _PairWeights) -> _Score:
    if len(set(weights.values())) == 1:
        return None
    return lambda places: sum(map(weights.__getitem__, combinations(places, 2)))


@functools.lru_cache(maxsize=8)
def _pairing_solver(
    size: int, links: tuple[tuple[tuple[int, int], int], ...]
) -> Callable[[int], int]:
    """A function that splits GPUs into pairs as well as it can, and counts the pairs' NVLinks.

    It takes the GPUs as an integer with one bit for each.
    """
    partners: list[list[tuple[int, int]]] = [[] for _ in range(size)]
    for (low, high), count in links:
        if count:
            partners[low].append((1 << high, count))

    @functools.cache
    def best(free: int) -> int:
        if not free:
            return 0
        lowest = (free & -free).bit_length() - 1
        rest = free ^ (1 << lowest)
        paired = [count + best(rest ^ bit) for bit, count in partners[lowest] if rest & bit]
        return max([best(rest), *paired])

    return best
