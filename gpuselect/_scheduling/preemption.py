"""Which preemptible claims are paused to make room for an ordinary request."""

import itertools
from collections.abc import Iterable, Sequence

from gpuselect._records import ClaimRecord, Command, Gang, Member, PythonCode, Waiter
from gpuselect._scheduling.availability import Availability
from gpuselect._scheduling.load import memory_used_by

# Past this many combinations, a good one will do instead of the best.
_MOST_TRIED = 300


def holder_obstacle(claim: ClaimRecord) -> str | None:
    """Why a claim of this kind is never paused, if it is not."""
    if claim.seat is not None or isinstance(claim.holder, Gang):
        return "the ranks of a launch depend on each other"
    if isinstance(claim.holder, Member):
        return f"its GPUs belong to claim {claim.outer[0]}"
    if not isinstance(claim.holder, Command | PythonCode):
        return "only a command or a Python claim can be, and not a shell, pool or reservation"
    return None


def claims_to_pause(
    waiter: Waiter, uuids: Sequence[str], availability: Availability
) -> list[ClaimRecord]:
    """The fewest claims, and of those the cheapest, that make room on enough of these GPUs."""
    pausable = [
        claim
        for claim in availability.rivals
        if claim.pause and claim.pause.preemptible and not set(claim.gpus).isdisjoint(uuids)
    ]
    if waiter.terms.preemptible or not pausable:
        return []

    def makes_room(paused: Iterable[ClaimRecord]) -> bool:
        staying = {each.id for each in availability.rivals} - {each.id for each in paused}
        fitting = sum(availability.fits_beside(waiter, uuid, staying) for uuid in uuids)
        return fitting >= waiter.requires.gpu_count

    # The waiter may only need to wait for memory that is being freed.
    if makes_room([]) or not makes_room(pausable):
        return []
    costs = {claim.id: _cost(claim, availability) for claim in pausable}
    pausable.sort(key=lambda claim: costs[claim.id])
    tried = 0
    for size in range(1, len(pausable)):
        combinations = list(itertools.islice(itertools.combinations(pausable, size), _MOST_TRIED))
        tried += len(combinations)
        if tried >= _MOST_TRIED:
            break
        combinations.sort(key=lambda claims: sum(costs[claim.id] for claim in claims))
        if best := next(filter(makes_room, combinations), None):
            return list(best)
    for claim in pausable[::-1]:
        if makes_room(others := [each for each in pausable if each is not claim]):
            pausable = others
    return pausable


def _cost(claim: ClaimRecord, availability: Availability) -> int:
    """Pausing takes time in proportion to the memory moved. One that has begun costs no more."""
    if claim.pause and claim.pause.step:
        return -1
    gpus = (availability.gpus[uuid] for uuid in claim.gpus if uuid in availability.gpus)
    return sum(memory_used_by(claim.id, gpu, availability.snapshot.owners) or 0 for gpu in gpus)
