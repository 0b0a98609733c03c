"""GPU time in total: over any period, and by the hour for claims whose rows are dropped."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import add, itemgetter
from typing import NamedTuple

from gpuselect._store.format import DAMAGE, FORMAT, decode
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
    return _time_within(stretches(claims), period)


def _time_within(held: Iterable[Stretch], period: Period) -> Total:
    exclusive = shared = charged = 0.0
    since, until = period
    for start, end, is_exclusive, fraction in held:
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


# What remains of one user's claims once their rows are dropped: GPU time by the hour.

KEPT_DAYS = 400
_HOUR = 3600
# Stands in place of a UUID in the entries that count the user's claims, whatever their GPUs.
ANY_GPU = ""


class HourlyTotals(NamedTuple):
    # By the start of the hour and the GPU's UUID. A claim is counted in the hour of its end.
    hours: dict[tuple[int, str], Total]
    # The number of the last full log that has been added.
    last_log: int = 0
    # When the latest of the added claims ended.
    rows_dropped_until: float = 0.0
    # Release 0.1 may have dropped claims that ended before this, without adding them.
    incomplete_until: float = 0.0
    # The GPU-seconds of the hours that have grown too old. A counter must never go down.
    expired_gpu_seconds: float = 0.0

    def plus(self, other: "HourlyTotals") -> "HourlyTotals":
        hours = dict(self.hours)
        for key, total in other.hours.items():
            hours[key] = hours.get(key, Total()).plus(total)
        return self._replace(
            hours=hours,
            rows_dropped_until=max(self.rows_dropped_until, other.rows_dropped_until),
            incomplete_until=max(self.incomplete_until, other.incomplete_until),
            expired_gpu_seconds=self.expired_gpu_seconds + other.expired_gpu_seconds,
        )

    def within(self, period: Period) -> Iterator[tuple[str, Total]]:
        """Each GPU's totals. An hour that is only partly in the period counts in proportion."""
        for (hour, uuid), total in self.hours.items():
            end = max(hour + 1, min(hour + _HOUR, self.rows_dropped_until))
            if part := period.overlap(hour, end) / (end - hour):
                yield uuid, total.times(part)

    def with_claims(self, claims: Sequence[PastClaim], now: float) -> "HourlyTotals":
        """These totals with the claims added, and without the hours that have grown too old."""
        kept = Period(_hour_of(now - KEPT_DAYS * 24 * _HOUR), now + 24 * _HOUR)
        hours = {key: total for key, total in self.hours.items() if key[0] >= kept.since}
        expired = sum(each.gpu_seconds for key, each in self.hours.items() if key not in hours)

        def add(hour: int, uuid: str, total: Total) -> None:
            hours[hour, uuid] = hours.get((hour, uuid), Total()).plus(total)

        for claim, total in idle_and_waiting_time(claims, Period()):
            if kept.since <= (end := claim.ended or claim.started or 0) < kept.until:
                add(_hour_of(end), ANY_GPU, total)
        latest = self.rows_dropped_until
        for claim in claims:
            if (end := claim.ended or claim.started or 0) < kept.until:
                latest = max(latest, end)
                for uuid in (ANY_GPU, *claim.gpus) if end >= kept.since else ():
                    add(_hour_of(end), uuid, count_of([claim]))

        # An inner claim whose outer claim is in another log is paid for there.
        outermost = {None, *(claim.id for claim in claims if claim.outer is None)}
        for uuid, group in by_gpu(claim for claim in claims if claim.outer in outermost).items():
            for stretch in stretches(group):
                expired += _time_within([stretch], Period(until=kept.since)).gpu_seconds
                first, last = max(stretch.start, kept.since), min(stretch.end, kept.until)
                for hour in range(_hour_of(first), math.ceil(last), _HOUR):
                    add(hour, uuid, _time_within([stretch], Period(hour, hour + _HOUR)))
        return self._replace(
            hours=hours,
            rows_dropped_until=latest,
            expired_gpu_seconds=self.expired_gpu_seconds + expired,
        )


def _hour_of(moment: float) -> int:
    return int(moment // _HOUR) * _HOUR


def encode_totals(totals: HourlyTotals) -> bytes:
    """Each row is an hour and its figures. Those that only a user has are under "waste"."""
    gpus: dict[str, list[list[float]]] = {}
    waste = []
    for (hour, uuid), total in totals.hours.items():
        figures = [round(value, 3) for value in total]
        gpus.setdefault(uuid, []).append([hour, *figures[: len(TIME_FIELDS)]])
        if uuid == ANY_GPU:
            waste.append([hour, *figures[len(TIME_FIELDS) :]])
    fields = {"format": FORMAT, **totals._asdict(), "hours": gpus, "waste": waste}
    return json.dumps(fields, separators=(",", ":")).encode()


def decode_totals(content: bytes) -> HourlyTotals | None:
    """None if the content is damaged."""
    try:
        fields = json.loads(content)
        no_time, no_waste = Total()[: len(TIME_FIELDS)], Total()[len(TIME_FIELDS) :]
        rows = [(uuid, [*row, *no_waste]) for uuid, own in fields["hours"].items() for row in own]
        rows += [(ANY_GPU, [hour, *no_time, *rest]) for hour, *rest in fields.get("waste", ())]
        hours: dict[tuple[int, str], Total] = {}
        for uuid, (hour, *figures) in rows:
            key = (decode(int, hour), uuid)
            hours[key] = hours.get(key, Total()).plus(decode(Total, figures))
        return decode(HourlyTotals, fields, hours=hours)
    except DAMAGE:
        return None
