"""Which preemptible claims are paused to make room for an ordinary request."""

import itertools
from collections.abc import Callable, Collection, Sequence

from gpuselect._base.records import ClaimRecord, Waiter
from gpuselect._scheduling.availability import Availability
from gpuselect._scheduling.load import memory_used_by

# Past this many combinations, a good one will do instead of the best.
_MOST_TRIED = 300


def claims_to_pause(
    waiter: Waiter, uuids: Sequence[str], availability: Availability
) -> list[ClaimRecord]:
    """The fewest claims, and of those the cheapest, that make room on enough of these GPUs."""
    if waiter.terms.preemptible:
        return []
    pausable = {each.id: each for each in availability.rivals if _may_pause(each, waiter)}
    if not pausable:
        return []
    everyone = {rival.id for rival in availability.rivals}
    costs = {claim.id: _cost(claim, availability) for claim in pausable.values()}

    def cost_of(claim_ids: Collection[str]) -> tuple[int, int, int]:
        """The number of new pauses comes first, then their memory. A pause under way is free."""
        paused_anew = [costs[each] for each in claim_ids if costs[each] is not None]
        return len(paused_anew), sum(filter(None, paused_anew)), len(claim_ids)

    def best_on(uuid: str) -> frozenset[str] | None:
        def has_room(paused: Collection[str]) -> bool:
            return availability.fits_beside(waiter, uuid, everyone.difference(paused))

        here = [claim for claim in pausable.values() if uuid in claim.gpus]
        here.sort(key=lambda claim: claim.budget(uuid) or 0, reverse=True)
        return _cheapest_subset([claim.id for claim in here], has_room, cost_of)

    # First find the best pauses for each GPU alone. Then compare sets of GPUs by the union of their
    # pauses, because one claim may hold several of them.
    needs = sorted((each for each in map(best_on, uuids) if each is not None), key=cost_of)
    choices = itertools.combinations(needs, waiter.requires.gpu_count)
    joined = (frozenset().union(*each) for each in itertools.islice(choices, _MOST_TRIED))
    best = min(joined, key=cost_of, default=frozenset())
    return [claim for claim in pausable.values() if claim.id in best]


def _may_pause(claim: ClaimRecord, waiter: Waiter) -> bool:
    # A request from inside the job would be stopped together with it.
    is_waiters_own = claim.process == waiter.process or claim.id in waiter.ancestor_claims
    return claim.pause is not None and claim.pause.preemptible and not is_waiters_own


def _cheapest_subset(
    largest_first: Sequence[str],
    is_enough: Callable[[Collection[str]], bool],
    cost_of: Callable[[Collection[str]], tuple[int, int, int]],
) -> frozenset[str] | None:
    """None if all of them together are not enough."""
    if not is_enough(largest_first):
        return None
    # The largest budgets show how many claims it takes, and only sets of that size are tried.
    size = next(n for n in itertools.count() if is_enough(largest_first[:n]))
    subsets = itertools.islice(itertools.combinations(largest_first, size), _MOST_TRIED)
    under_way = [each for each in largest_first if cost_of([each])[0] == 0]
    cheapest_first = sorted(map(frozenset, [*subsets, under_way]), key=cost_of)
    return next(each for each in cheapest_first if is_enough(each))


def _cost(claim: ClaimRecord, availability: Availability) -> int | None:
    """The memory to move, which decides how long a pause takes. None if it has begun already."""
    if claim.pause and claim.pause.step:
        return None
    gpus = (availability.gpus[uuid] for uuid in claim.gpus if uuid in availability.gpus)
    return sum(memory_used_by(claim.id, gpu, availability.snapshot.owners) or 0 for gpu in gpus)
