"""One user's history files in the claims folder, and how they are kept small.

Claims are appended to history-UID.jsonl. When that is full it is renamed to history-UID.N.jsonl.
Only the latest full logs are kept: an older one is added to history-UID.totals.json, then deleted.

Release 0.1 renamed a full log to history-UID.old.jsonl, over the one before. That file is read too,
and becomes history-UID.N.old.jsonl when the current log is next full.
"""

import contextlib
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from gpuselect._base import clock
from gpuselect._base.proc import user_name
from gpuselect._base.records import ClaimRecord
from gpuselect._devices.gpu import Gpu, capacity
from gpuselect._history.totals import (
    ANY_GPU,
    KEPT_DAYS,
    HourlyTotals,
    Period,
    Total,
    by_gpu,
    count_of,
    decode_totals,
    encode_totals,
    idle_and_waiting_time,
    time_on_one_gpu,
)
from gpuselect._store.folder import Folder, explain_failures, write_all
from gpuselect._store.format import DAMAGE, decode
from gpuselect._store.history import (
    FILE_NAME,
    FINISHED,
    FULL_LOG_SIZE,
    PastClaim,
    as_last_seen,
    as_past,
    earlier_copies,
    is_worth_keeping,
    names_of,
)
from gpuselect._store.notes import read_activity
from gpuselect._store.scan import scan

_FULL_LOGS_KEPT = 10
KEPT_SIZE = _FULL_LOGS_KEPT * FULL_LOG_SIZE
_LONGEST_LINE = 2**20
_LARGEST_TOTALS = 64 * 2**20


class History(NamedTuple):
    # Each claim once, in the order in which they started.
    claims: list[PastClaim]
    # By user ID, what remains of the claims that are too old to be listed.
    older: dict[int, HourlyTotals]


def read_history(folder: Folder, unlogged: Sequence[ClaimRecord] = ()) -> History:
    """`unlogged` are claims that have ended, but whose records are still in the folder."""
    # The notes are read first, because a supervisor removes them once it has logged the claim.
    last_seen = [as_last_seen(folder, each) for each in unlogged if is_worth_keeping(each)]
    claims, older = [], {}
    for uid in users_with_history(folder):
        logged, older[uid] = read_user(folder, uid)
        claims += logged
    if path := folder.saved_path():
        for uid, copy in earlier_copies(folder, path):
            logged, totals = read_user(copy, uid)
            claims += logged
            older[uid] = totals.plus(older.get(uid, HourlyTotals({})))
    # An end that was logged is more exact than the time at which the claim was last seen.
    logged_ends = {claim.key() for claim in claims if claim.ended} if unlogged else set()
    claims += (claim for claim in last_seen if claim.key() not in logged_ends)
    return History(sorted(merged(claims), key=lambda claim: claim.started or 0), older)


def rearrange(folder: Folder, uid: int) -> None:
    """Set the full log aside, and add the oldest logs to the totals.

    Each step is one rename or one deletion, so a kill loses no claim and counts none twice.
    """
    logs = _full_logs(folder, uid)
    with contextlib.suppress(OSError):
        while len(logs) >= _FULL_LOGS_KEPT:
            _add_to_totals(folder, uid, logs[0], logs[1])
            folder.remove(logs.pop(0))
    number = _number_of(logs[-1]) if logs else _read_totals(folder, uid).last_log
    with contextlib.suppress(OSError):
        number += folder.rename(f"history-{uid}.old.jsonl", f"history-{uid}.{number + 1}.old.jsonl")
    # This comes last, since the next log has a lock of its own.
    folder.rename(f"history-{uid}.jsonl", f"history-{uid}.{number + 1}.jsonl")


def keep_only_totals(folder: Folder, uid: int) -> None:
    """For a folder in which nothing is logged any more."""
    rearrange(folder, uid)
    logs = _full_logs(folder, uid)
    for log, next_log in itertools.zip_longest(logs, logs[1:], fillvalue=""):
        _add_to_totals(folder, uid, log, next_log)
        folder.remove(log)


def _add_to_totals(folder: Folder, uid: int, log: str, next_log: str) -> None:
    totals = _read_totals(folder, uid)
    if _number_of(log) <= totals.last_log:
        return
    claims = merged(_read_log(folder, log))
    totals = _noting_gap(totals, log, claims)
    # A claim that two processes logged may be in both logs.
    counted_later = {each.key() for each in _read_log(folder, next_log) if each.ended is not None}
    claims = [each for each in claims if each.uid == uid and each.key() not in counted_later]
    totals = totals.with_claims(claims, time.time())._replace(last_log=_number_of(log))

    with folder.replacing(f"history-{uid}.totals.json", uid) as descriptor:
        write_all(descriptor, encode_totals(totals))
        os.fsync(descriptor)


def users_with_history(folder: Folder) -> set[int]:
    return {int(match[1]) for match in map(FILE_NAME.fullmatch, folder.names()) if match}


def read_user(folder: Folder, uid: int) -> tuple[list[PastClaim], HourlyTotals]:
    """The lines of the user's logs, and the totals of the logs that have been deleted."""
    # A job that ends meanwhile may rename a log, and then the reading starts again.
    for _ in range(3):
        names = names_of(folder, uid)
        older = _read_totals(folder, uid)
        claims: list[PastClaim] = []
        for name in names:
            if name.endswith(".jsonl") and not 0 < _number_of(name) <= older.last_log:
                logged = list(_read_log(folder, name))
                older = _noting_gap(older, name, logged)
                claims += logged
        if names == names_of(folder, uid):
            break
    return claims, older


def _noting_gap(totals: HourlyTotals, log: str, claims: list[PastClaim]) -> HourlyTotals:
    """A log that release 0.1 renamed may have replaced an earlier one."""
    if not log.endswith(".old.jsonl"):
        return totals
    first_end = next((claim.ended for claim in claims if claim.ended), 0.0)
    return totals._replace(incomplete_until=max(totals.incomplete_until, first_end))


def _full_logs(folder: Folder, uid: int) -> list[str]:
    return sorted(filter(_number_of, names_of(folder, uid)), key=_number_of)


def _number_of(name: str) -> int:
    """The N in the name of a full log, and 0 for any other file."""
    match = FILE_NAME.fullmatch(name)
    return int(match[2]) if match and match[2] else 0


def _read_log(folder: Folder, name: str) -> Iterator[PastClaim]:
    if opened := folder.open(name):
        with open(opened[0], "rb") as log:
            # A line of that length shows that the file is no log, and it may be huge.
            while 0 < len(line := log.readline(_LONGEST_LINE)) < _LONGEST_LINE:
                if claim := decode_line(line, opened[1].st_uid):
                    yield claim


def _read_totals(folder: Folder, uid: int) -> HourlyTotals:
    name = f"history-{uid}.totals.json"
    opened = folder.open(name)
    if opened is None:
        return HourlyTotals({})
    with open(opened[0], "rb") as file:
        totals = decode_totals(file.read(_LARGEST_TOTALS)) if opened[1].st_uid == uid else None
    # What a damaged file held is lost, and the reader is told that totals are incomplete.
    return totals or HourlyTotals({}, incomplete_until=opened[1].st_mtime)


def decode_line(line: bytes, uid: int) -> PastClaim | None:
    """None if the line is damaged."""
    try:
        return decode(PastClaim, json.loads(line.decode()), uid=uid)
    except DAMAGE:
        return None


def merged(claims: Iterable[PastClaim]) -> list[PastClaim]:
    """Each claim once. Several processes may each have logged it, knowing more or less about it."""
    unique: dict[object, PastClaim] = {}
    for claim in claims:
        known = unique.setdefault(claim.key(), claim)
        if known is not claim:
            ends = [each.ended for each in (known, claim) if each.ended is not None]
            peaks = [each.memory_peak for each in (known, claim) if each.memory_peak is not None]
            idle = [each.idle_seconds for each in (known, claim) if each.idle_seconds is not None]
            reasons = (known.end_reason, claim.end_reason)
            unique[claim.key()] = known._replace(
                launch=known.launch or claim.launch,
                end_reason=min(reasons, key=lambda each: (each is None, each == FINISHED)),
                idle_seconds=max(idle, default=None),
                ended=min(ends, default=None),
                memory_peak=max(peaks, default=None),
                fraction=known.fraction or claim.fraction,
                pauses=max(known.pauses, claim.pauses, key=len),
            )
    return list(unique.values())


# What `history` shows for one period: its rows and its totals.

_Row = TypeVar("_Row")


class Report(NamedTuple):
    period: Period
    # The one user who was asked for.
    uid: int | None
    gpus: Mapping[str, Gpu]
    ended: Sequence[PastClaim]
    # Claims that still run, each as if it ended now.
    live: Sequence[PastClaim]
    by_user: Mapping[int, Total]
    by_gpu: Mapping[str, Total]
    older: Mapping[int, HourlyTotals]

    def rows_missing_before(self) -> float | None:
        """Some of the period's claims that ended before this may not be listed."""
        moments = (
            max(each.rows_dropped_until, each.incomplete_until) for each in self.older.values()
        )
        return max((moment for moment in moments if self._reaches_back_to(moment)), default=None)

    def notes_on_missing_rows(self) -> Iterator[str]:
        for uid, older in sorted(self.older.items()):
            if self._reaches_back_to(older.rows_dropped_until):
                yield (
                    f"Rows of {user_name(uid)} up to {_date(older.rows_dropped_until)} are "
                    f"missing: only their totals are kept, by the hour, for {KEPT_DAYS} days."
                )
            if self._reaches_back_to(older.incomplete_until):
                yield (
                    f"Claims of {user_name(uid)} before {_date(older.incomplete_until)} may be "
                    "missing, from the totals too: gpuselect 0.1 dropped old claims uncounted, "
                    "or a file was damaged."
                )

    def _reaches_back_to(self, moment: float) -> bool:
        return moment > max(0, self.period.since)


def latest(rows: Sequence[_Row], count: int | None) -> Sequence[_Row]:
    return rows if count is None else rows[max(0, len(rows) - count) :]


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(min(moment, time.time())))


def read_claims(path: str, only_as_seen: bool = False) -> tuple[History, list[PastClaim]]:
    """The claims that have ended, and the live ones as if they ended now.

    With `only_as_seen`, a live job counts as it would if it were killed now.
    """
    with explain_failures(path), contextlib.suppress(FileNotFoundError), Folder(path) as folder:
        contents, live = scan(folder), []
        for claim in filter(is_worth_keeping, (*contents.claims, *contents.paused)):
            activity, now = read_activity(folder, claim), clock.time_of(claim)
            until = (
                (activity.seen_alive or claim.started) if only_as_seen and claim.process else now
            )
            live.append(as_past(claim, until, idle_seconds=activity.idle_seconds))
        return read_history(folder, contents.ended), live
    return History([], {}), []


def build_report(
    past: History,
    live: Sequence[PastClaim],
    gpus: Sequence[Gpu],
    period: Period,
    uid: int | None,
) -> Report:
    known = {gpu.uuid: gpu for gpu in gpus}

    def chosen(claims: Sequence[PastClaim]) -> list[PastClaim]:
        wanted = (each for each in claims if uid in (None, each.uid) and period.includes(each))
        return [_with_fraction(claim, known) for claim in wanted]

    # A claim that ended while the folder was being read would otherwise count twice.
    live_keys = {claim.key() for claim in live}
    ended = [claim for claim in chosen(past.claims) if claim.key() not in live_keys]
    live = chosen(live)
    older = {owner: totals for owner, totals in past.older.items() if uid in (None, owner)}
    by_user, gpu_totals = _add_up([*ended, *live], older, period)
    return Report(period, uid, known, ended, live, by_user, gpu_totals, older)


def _with_fraction(claim: PastClaim, gpus: Mapping[str, Gpu]) -> PastClaim:
    """Release 0.1 recorded a share's budget, but not how much of the GPU that was."""
    if claim.fraction is None and claim.memory is not None:
        size = max((capacity(gpus[uuid]) or 0 for uuid in claim.gpus if uuid in gpus), default=0)
        if size:
            return claim._replace(fraction=min(1.0, claim.memory / size))
    return claim


def _add_up(
    claims: Sequence[PastClaim], older: Mapping[int, HourlyTotals], period: Period
) -> tuple[dict[int, Total], dict[str, Total]]:
    """The totals of each user, and of each GPU."""
    claims_of = defaultdict(list)
    for claim in claims:
        claims_of[claim.uid].append(claim)
    users: dict[int, Total] = defaultdict(Total)
    for uid, own in claims_of.items():
        users[uid] = count_of(own)
        for _, total in idle_and_waiting_time(own, period):
            users[uid] = users[uid].plus(total)
        for on_gpu in by_gpu(own).values():
            users[uid] = users[uid].plus(time_on_one_gpu(on_gpu, period))
    gpus: dict[str, Total] = defaultdict(Total)
    for uuid, on_gpu in by_gpu(claims).items():
        gpus[uuid] = count_of(on_gpu).plus(time_on_one_gpu(on_gpu, period))

    for uid, totals in older.items():
        for uuid, total in totals.within(period):
            if uuid == ANY_GPU:
                users[uid] = users[uid].plus(total)
            else:
                # A claim of several GPUs is still one of the user's claims.
                users[uid] = users[uid].plus(total._replace(claims=0, untimed=0))
                gpus[uuid] = gpus[uuid].plus(total)
    return dict(users), dict(gpus)
