"""Adding up the time that GPUs were held idle, and that users waited. It reads no file."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuselect._store.gpu_time import Period, fraction_of
from gpuselect._store.history import PastClaim


class Waste(NamedTuple):
    # A share counts as its fraction of the GPU.
    idle_gpu_seconds: float = 0.0
    # The GPU-seconds of which it is known whether they were idle.
    observed_gpu_seconds: float = 0.0
    waited_seconds: float = 0.0
    requests: float = 0.0

    def plus(self, other: "Waste", part: float = 1.0) -> "Waste":
        return Waste._make(own + added * part for own, added in zip(self, other, strict=True))

    def idle(self) -> float | None:
        return self.idle_gpu_seconds if self.observed_gpu_seconds else None

    def mean_wait(self) -> float | None:
        return self.waited_seconds / self.requests if self.requests else None


def waste_of(claims: Iterable[PastClaim], period: Period) -> Waste:
    total = Waste()
    for _, waste in waste_of_each(claims, period):
        total = total.plus(waste)
    return total


def waste_of_each(claims: Iterable[PastClaim], period: Period) -> Iterator[tuple[PastClaim, Waste]]:
    """An inner claim is part of its outer one, and a launch waits once for all its ranks."""
    launches: set[str | None] = set()
    for claim in (each for each in claims if each.outer is None):
        waste, ran, waited = Waste(), claim.ran(), claim.waited()
        if claim.idle_seconds is not None and ran:
            # When it was idle is not recorded, so a period gets its part in proportion.
            seconds = sum(period.overlap(*span) for span in claim.held_spans())
            held = seconds * len(claim.gpus) * fraction_of(claim)
            waste = Waste(held * min(1.0, claim.idle_seconds / ran), held)
        began_in_period = period.since <= (claim.started or 0) < period.until
        if waited is not None and began_in_period and claim.launch not in launches:
            waste = waste._replace(waited_seconds=waited, requests=1)
            launches |= {claim.launch} - {None}
        yield claim, waste
