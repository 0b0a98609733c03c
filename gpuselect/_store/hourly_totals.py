"""What remains of one user's claims once their rows are dropped: GPU time by the hour."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuselect._store.format import DAMAGE, FORMAT, decode
from gpuselect._store.gpu_time import (
    TIME_FIELDS,
    Period,
    Total,
    by_gpu,
    count_of,
    idle_and_waiting_time,
    stretches,
)
from gpuselect._store.history import PastClaim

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
                expired += stretch.within(Period(until=kept.since)).gpu_seconds
                first, last = max(stretch.start, kept.since), min(stretch.end, kept.until)
                for hour in range(_hour_of(first), math.ceil(last), _HOUR):
                    add(hour, uuid, stretch.within(Period(hour, hour + _HOUR)))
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
