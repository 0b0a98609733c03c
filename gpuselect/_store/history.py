"""The history of claims: logging one that has ended, and reading them all."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from gpuselect._records import ClaimRecord, Gang, Unknown
from gpuselect._store import clock, history_files, recent_use
from gpuselect._store.folder import Folder
from gpuselect._store.format import kind_name
from gpuselect._store.hourly_totals import HourlyTotals
from gpuselect._store.notes import read_activity
from gpuselect._store.past_claim import PastClaim, encode_line, merged
from gpuselect._store.scan import with_pauses


class History(NamedTuple):
    # Each claim once, in the order in which they started.
    claims: list[PastClaim]
    # By user ID, what remains of the claims that are too old to be listed.
    older: dict[int, HourlyTotals]


def as_past(record: ClaimRecord, ended: float | None = None, peak: int | None = None) -> PastClaim:
    if ended is None and record.expires:
        ended = record.expires.wall
    outer = record.outer[1:] if record.seat is not None else record.outer
    return PastClaim(
        record.id,
        record.uid or 0,
        kind_name(record),
        record.gpus,
        record.label,
        record.largest_budget(),
        outer[0] if outer else None,
        record.requested,
        record.started,
        ended,
        peak,
        record.fraction if record.fraction < 1 else None,
        record.pauses,
    )


def _as_last_seen(folder: Folder, record: ClaimRecord) -> PastClaim:
    """A claim whose end nobody saw is charged up to the last time that it was seen alive."""
    activity = read_activity(folder, record)
    return as_past(record, None if record.expires else activity.seen_alive, activity.memory_peak)


def is_worth_keeping(record: ClaimRecord) -> bool:
    """A launch's own claim is left out, since each of its ranks is logged."""
    return not isinstance(record.holder, Gang | Unknown)


def note_end(folder: Folder, record: ClaimRecord, peak: int | None = None) -> None:
    """Log a claim that is ending now."""
    append(folder, record, clock.time_of(record), peak)


def append(
    folder: Folder, record: ClaimRecord, ended: float | None, peak: int | None = None
) -> None:
    """Log a claim. It does no harm to log one twice, and a failure to log is ignored."""
    if is_worth_keeping(record):
        # Root can end anyone's claim, and its time is still charged to its owner.
        uid = os.geteuid() or record.uid or 0
        # The caller may have read the record before the claim was ever paused.
        with contextlib.suppress(OSError):
            record = with_pauses(folder, record)
        with contextlib.suppress(OSError):
            past = _as_last_seen(folder, record) if ended is None else as_past(record, ended, peak)
            if past.ended is not None:
                recent_use.add(folder, record, past.ended)
            history_files.append_line(folder, uid, encode_line(past))


def read(folder: Folder, unlogged: Sequence[ClaimRecord] = ()) -> History:
    """`unlogged` are claims that have ended, but whose records are still in the folder."""
    claims, older = [], {}
    for uid in history_files.users_with_history(folder):
        logged, older[uid] = history_files.read_user(folder, uid)
        claims += logged
    # An end that was logged is more exact than the time at which the claim was last seen.
    logged_ends = {claim.key() for claim in claims if claim.ended} if unlogged else set()
    last_seen = (_as_last_seen(folder, each) for each in unlogged if is_worth_keeping(each))
    claims += (claim for claim in last_seen if claim.key() not in logged_ends)
    return History(sorted(merged(claims), key=lambda claim: claim.started or 0), older)
