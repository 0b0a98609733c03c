"""How long GPUs were claimed. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuselect._store.history import PastClaim


class Total(NamedTuple):
    """Seconds are summed over GPUs. A moment on one GPU counts once, however many claims met."""

    claims: int
    exclusive_seconds: float
    # While only shares held the GPU.
    shared_seconds: float
    # The claims whose end was not observed, which the seconds leave out.
    untimed: int


def total_of(claims: Sequence[PastClaim], since: float = 0) -> Total:
    spans: dict[str, list[tuple[float, float, bool]]] = defaultdict(list)
    untimed = 0
    for claim in claims:
        if claim.started is None or claim.ended is None:
            untimed += 1
            continue
        for uuid in claim.gpus:
            spans[uuid].append((max(claim.started, since), claim.ended, claim.memory is None))
    held = sum(_covered((start, end) for start, end, _ in each) for each in spans.values())
    exclusive = sum(
        _covered((start, end) for start, end, whole in each if whole) for each in spans.values()
    )
    return Total(len(claims), exclusive, max(0.0, held - exclusive), untimed)


def totals_by_user(claims: Sequence[PastClaim], since: float) -> dict[int, Total]:
    groups: dict[int, list[PastClaim]] = defaultdict(list)
    for claim in claims:
        groups[claim.uid].append(claim)
    return {uid: total_of(group, since) for uid, group in groups.items()}


def totals_by_gpu(claims: Sequence[PastClaim], since: float) -> dict[str, Total]:
    groups: dict[str, list[PastClaim]] = defaultdict(list)
    for claim in claims:
        for uuid in claim.gpus:
            groups[uuid].append(claim._replace(gpus=(uuid,)))
    return {uuid: total_of(group, since) for uuid, group in groups.items()}


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the spans' union."""
    length = reached = 0.0
    for start, end in sorted(spans):
        length += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return length
