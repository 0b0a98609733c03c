"""Adding up how long GPUs were claimed, held idle and waited for. It reads no file or clock."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import add, itemgetter
from typing import NamedTuple

from gpuselect._store.history import PastClaim


class Total(NamedTuple):
    """Seconds are summed over GPUs. A moment on one GPU counts once, however many claims met."""

    claims: int = 0
    # The time for which a GPU was held whole.
    exclusive_seconds: float = 0.0
    # The time for which only shares held a GPU.
    shared_seconds: float = 0.0
    # The number of claims whose end is unknown, which the seconds leave out.
    untimed: int = 0
    # What is charged: a share counts as its fraction of the GPU.
    gpu_seconds: float = 0.0
    # Only a user's total has the rest: the GPU-seconds that were idle, those of which that is
    # known, and how long how many requests have waited.
    idle_gpu_seconds: float = 0.0
    observed_gpu_seconds: float = 0.0
    waited_seconds: float = 0.0
    requests: float = 0.0

    def plus(self, other: "Total") -> "Total":
        return Total._make(map(add, self, other))

    def times(self, part: float) -> "Total":
        scaled = Total._make(value * part for value in self)
        return scaled._replace(claims=round(scaled.claims), untimed=round(scaled.untimed))

    def idle(self) -> float | None:
        return self.idle_gpu_seconds if self.observed_gpu_seconds else None

    def mean_wait(self) -> float | None:
        return self.waited_seconds / self.requests if self.requests else None


# The fields that a GPU's total has too.
TIME_FIELDS = Total._fields[:5]


class Period(NamedTuple):
    since: float = 0.0
    until: float = math.inf

    def overlap(self, start: float, end: float) -> float:
        return max(0.0, min(end, self.until) - max(start, self.since))

    def includes(self, claim: PastClaim) -> bool:
        """Whether some of the claim lies in this period."""
        start = claim.started or claim.ended or 0
        return start < self.until and (start >= self.since or (claim.ended or 0) > self.since)


class Stretch(NamedTuple):
    """A time in which the claims on one GPU did not change."""

    start: float
    end: float
    exclusive: bool
    fraction: float

    def within(self, period: Period) -> Total:
        seconds = period.overlap(self.start, self.end)
        exclusive = seconds if self.exclusive else 0.0
        return Total(0, exclusive, seconds - exclusive, 0, seconds * self.fraction)


def count_of(claims: Sequence[PastClaim]) -> Total:
    untimed = sum(claim.started is None or claim.ended is None for claim in claims)
    return Total(claims=len(claims), untimed=untimed)


def idle_and_waiting_time(
    claims: Iterable[PastClaim], period: Period
) -> Iterator[tuple[PastClaim, Total]]:
    """An inner claim is part of its outer one, and a launch waits once for all its ranks."""
    launches: set[str | None] = set()
    for claim in (each for each in claims if each.outer is None):
        total, ran, waited = Total(), claim.ran(), claim.waited()
        if claim.idle_seconds is not None and ran:
            # When it was idle is not recorded, so a period gets its part in proportion.
            held = gpu_seconds_of(claim, period)
            idle = held * min(1.0, claim.idle_seconds / ran)
            total = Total(idle_gpu_seconds=idle, observed_gpu_seconds=held)
        began_in_period = period.since <= (claim.started or 0) < period.until
        if waited is not None and began_in_period and claim.launch not in launches:
            total = total._replace(waited_seconds=waited, requests=1)
            launches |= {claim.launch} - {None}
        yield claim, total


def gpu_seconds_of(claim: PastClaim, period: Period) -> float:
    seconds = sum(period.overlap(*span) for span in claim.held_spans())
    return seconds * len(claim.gpus) * _held_fraction(claim)


def _held_fraction(claim: PastClaim) -> float:
    """A share of unknown size counts as the whole GPU."""
    return 1.0 if claim.fraction is None else min(1.0, claim.fraction)


def by_gpu(claims: Iterable[PastClaim]) -> dict[str, list[PastClaim]]:
    groups = defaultdict(list)
    for claim in claims:
        for uuid in claim.gpus:
            groups[uuid].append(claim)
    return groups


def time_on_one_gpu(claims: Iterable[PastClaim], period: Period) -> Total:
    exclusive = shared = charged = 0.0
    since, until = period
    for start, end, is_exclusive, fraction in stretches(claims):
        seconds = end - start if since <= start and end <= until else period.overlap(start, end)
        charged += seconds * fraction
        if is_exclusive:
            exclusive += seconds
        else:
            shared += seconds
    return Total(0, exclusive, shared, 0, charged)


def stretches(claims_on_one_gpu: Iterable[PastClaim]) -> Iterator[Stretch]:
    """The times in which the GPU was held, in order."""
    changes = []
    for claim in claims_on_one_gpu:
        kind = (claim.outer is not None, claim.memory is None, _held_fraction(claim))
        for start, end in claim.held_spans():
            changes += [(start, 1, kind), (end, -1, kind)]
    changes.sort(key=itemgetter(0))

    previous = outer_fraction = inner_fraction = 0.0
    outer_claims = inner_claims = exclusive_claims = 0
    for moment, step, (is_inner, is_exclusive, fraction) in changes:
        if moment > previous and (outer_claims or inner_claims):
            # An inner claim is paid for by the one around it, for as long as that one lasts.
            held = outer_fraction if outer_claims else inner_fraction
            yield Stretch(previous, moment, exclusive_claims > 0, min(1.0, held))
        previous = moment
        exclusive_claims += step * is_exclusive
        if is_inner:
            inner_claims += step
            inner_fraction += step * fraction
        else:
            outer_claims += step
            outer_fraction += step * fraction
