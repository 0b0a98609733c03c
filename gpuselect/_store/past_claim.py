"""What history keeps about one claim, and its line in a log."""

import json
import sys
from collections.abc import Iterable
from typing import NamedTuple

from gpuselect._store.format import FORMAT, optional, tuple_of, typed


class PastClaim(NamedTuple):
    id: str
    uid: int
    kind: str
    gpus: tuple[str, ...]
    label: str | None
    # The budget on each GPU; None for an exclusive claim.
    memory: int | None
    # The ID of the claim that it was made inside. A rank's own launch does not count as one.
    outer: str | None
    requested: float | None
    started: float | None
    # None if nobody saw it end.
    ended: float | None
    # The most that was seen in use on any one of its GPUs.
    memory_peak: int | None
    # How much of each GPU it held, from 0 to 1. Release 0.1 did not record this.
    fraction: float | None = None
    # The start and end of each time that it was paused, and so held nothing.
    pauses: tuple[tuple[float, float], ...] = ()

    def key(self) -> tuple[int, str, float | None]:
        """Tells claims apart. The ID alone does not, since a job keeps it when it is retried."""
        return self.uid, self.id, self.started

    def waited(self) -> float | None:
        if self.requested is None or self.started is None:
            return None
        return max(0.0, self.started - self.requested)

    def ran(self) -> float | None:
        if self.started is None or self.ended is None:
            return None
        return sum((end - start for start, end in self.held_spans()), 0.0)

    def held_spans(self) -> list[tuple[float, float]]:
        """From when to when it held its GPUs. Empty if its end is unknown."""
        if self.started is None or self.ended is None:
            return []
        if not self.pauses:
            return [(self.started, self.ended)] if self.ended > self.started else []
        spans, start = [], self.started
        for paused, resumed in sorted(self.pauses):
            spans.append((start, min(paused, self.ended)))
            start = max(start, resumed)
        spans.append((start, self.ended))
        return [(start, end) for start, end in spans if end > start]


def encode_line(claim: PastClaim) -> bytes:
    fields = {"format": FORMAT, **claim._asdict()}
    # The owner is whoever owns the log, so that nobody can charge time to another user.
    del fields["uid"]
    for key, default in PastClaim._field_defaults.items():
        if fields[key] == default:
            del fields[key]
    # The newline comes first, so that a line cut short by a full disk does not spoil the next.
    return b"\n" + json.dumps(fields).encode()


def decode_line(line: bytes, uid: int) -> PastClaim | None:
    """None if the line is damaged."""
    try:
        fields = json.loads(line.decode())
        return PastClaim(
            typed(fields["id"], str),
            uid,
            # Many thousands of claims repeat these few strings, so each is kept in memory once.
            sys.intern(fields["kind"]),
            tuple(map(sys.intern, tuple_of(fields["gpus"], str))),
            optional(fields["label"], str),
            optional(fields["memory"], int),
            optional(fields["outer"], str),
            optional(fields["requested"], float),
            optional(fields["started"], float),
            optional(fields["ended"], float),
            optional(fields["memory_peak"], int),
            optional(fields.get("fraction"), float),
            tuple((typed(a, float), typed(b, float)) for a, b in fields.get("pauses", ())),
        )
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def merged(claims: Iterable[PastClaim]) -> list[PastClaim]:
    """Each claim once. Several processes may each have logged it, knowing more or less about it."""
    unique: dict[object, PastClaim] = {}
    for claim in claims:
        known = unique.setdefault(claim.key(), claim)
        if known is not claim:
            ends = [each.ended for each in (known, claim) if each.ended is not None]
            peaks = [each.memory_peak for each in (known, claim) if each.memory_peak is not None]
            unique[claim.key()] = known._replace(
                ended=min(ends, default=None),
                memory_peak=max(peaks, default=None),
                fraction=known.fraction or claim.fraction,
                pauses=max(known.pauses, claim.pauses, key=len),
            )
    return list(unique.values())
