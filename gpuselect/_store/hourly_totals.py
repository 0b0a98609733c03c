"""What remains of one user's claims once their rows are dropped: GPU time by the hour."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuselect._store.format import FORMAT, typed
from gpuselect._store.gpu_time import Period, Total, by_gpu, count_of, stretches
from gpuselect._store.history import PastClaim
from gpuselect._store.waste import Waste, waste_of_each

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
    # By the start of the hour in which the claims ended.
    waste: Mapping[int, Waste] = {}
    # The GPU-seconds of the hours that have grown too old. A counter must never go down.
    expired_gpu_seconds: float = 0.0

    def plus(self, other: "HourlyTotals") -> "HourlyTotals":
        hours, waste = dict(self.hours), dict(self.waste)
        for key, total in other.hours.items():
            hours[key] = hours.get(key, Total()).plus(total)
        for hour, each in other.waste.items():
            waste[hour] = waste.get(hour, Waste()).plus(each)
        return self._replace(
            hours=hours,
            rows_dropped_until=max(self.rows_dropped_until, other.rows_dropped_until),
            incomplete_until=max(self.incomplete_until, other.incomplete_until),
            waste=waste,
            expired_gpu_seconds=self.expired_gpu_seconds + other.expired_gpu_seconds,
        )

    def waste_within(self, period: Period) -> Waste:
        total = Waste()
        for hour, waste in self.waste.items():
            total = total.plus(waste, self._part_of(hour, period))
        return total

    def _part_of(self, hour: int, period: Period) -> float:
        end = max(hour + 1, min(hour + _HOUR, self.rows_dropped_until))
        return period.overlap(hour, end) / (end - hour)

    def within(self, period: Period) -> Iterator[tuple[str, Total]]:
        """Each GPU's totals. An hour that is only partly in the period counts in proportion."""
        for (hour, uuid), total in self.hours.items():
            if part := self._part_of(hour, period):
                yield (
                    uuid,
                    Total(
                        round(total.claims * part),
                        total.exclusive_seconds * part,
                        total.shared_seconds * part,
                        round(total.untimed * part),
                        total.gpu_seconds * part,
                    ),
                )

    def with_claims(self, claims: Sequence[PastClaim], now: float) -> "HourlyTotals":
        """These totals with the claims added, and without the hours that have grown too old."""
        kept = Period(_hour_of(now - KEPT_DAYS * 24 * _HOUR), now + 24 * _HOUR)
        hours = {key: total for key, total in self.hours.items() if key[0] >= kept.since}
        expired = sum(each.gpu_seconds for key, each in self.hours.items() if key not in hours)
        waste = {hour: each for hour, each in self.waste.items() if hour >= kept.since}
        for claim, own in waste_of_each(claims, Period()):
            if kept.since <= (hour := _hour_of(claim.ended or claim.started or 0)) < kept.until:
                waste[hour] = waste.get(hour, Waste()).plus(own)

        def add(hour: int, uuid: str, total: Total) -> None:
            hours[hour, uuid] = hours.get((hour, uuid), Total()).plus(total)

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
                expired += stretch.within(Period(until=kept.since)).gpu_seconds
                first, last = max(stretch.start, kept.since), min(stretch.end, kept.until)
                for hour in range(_hour_of(first), math.ceil(last), _HOUR):
                    add(hour, uuid, stretch.within(Period(hour, hour + _HOUR)))
        return self._replace(
            hours=hours,
            rows_dropped_until=latest,
            waste=waste,
            expired_gpu_seconds=self.expired_gpu_seconds + expired,
        )


def _hour_of(moment: float) -> int:
    return int(moment // _HOUR) * _HOUR


def encode_totals(totals: HourlyTotals) -> bytes:
    gpus: dict[str, list[list[float]]] = {}
    for (hour, uuid), total in totals.hours.items():
        gpus.setdefault(uuid, []).append([hour, *(round(value, 3) for value in total)])
    # Release 0.2 would take longer entries in "hours" for damage.
    waste = [[hour, *(round(value, 3) for value in each)] for hour, each in totals.waste.items()]
    fields = {"format": FORMAT, **totals._asdict(), "hours": gpus, "waste": waste}
    return json.dumps(fields, separators=(",", ":")).encode()


def decode_totals(content: bytes) -> HourlyTotals | None:
    """None if the content is damaged."""
    try:
        fields = json.loads(content)
        hours = {
            (typed(hour, int), uuid): Total._make(typed(value, float) for value in values)
            for uuid, entries in fields["hours"].items()
            for hour, *values in entries
        }
        return HourlyTotals(
            hours,
            typed(fields["last_log"], int),
            typed(fields["rows_dropped_until"], float),
            typed(fields["incomplete_until"], float),
            {
                typed(hour, int): Waste._make(typed(value, float) for value in values)
                for hour, *values in fields.get("waste", ())
            },
            typed(fields.get("expired_gpu_seconds", 0.0), float),
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
