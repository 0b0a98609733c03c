"""One user's history files in the claims folder, and how they are kept small.

Claims are appended to history-UID.jsonl. When that is full it is renamed to history-UID.N.jsonl.
Only the latest full logs are kept: an older one is added to history-UID.totals.json, then deleted.

Release 0.1 appends to the same log. It renames a full one to history-UID.old.jsonl, over the one
before. We move that file to safety as history-UID.N.old.jsonl as soon as we see it.
"""

import contextlib
import os
import re
import time
from collections.abc import Iterator

from gpuselect._store.folder import Folder, publish, try_lock
from gpuselect._store.hourly_totals import HourlyTotals, decode_totals, encode_totals
from gpuselect._store.past_claim import PastClaim, decode_line, merged

# Less than release 0.1's limit of 1 MiB, so that where both write, we rename the log first.
_FULL_LOG_SIZE = 768 * 1024
_FULL_LOGS_KEPT = 10
_LONGEST_LINE = 2**20
_LARGEST_TOTALS = 64 * 2**20
_FILE_NAME = re.compile(r"history-([0-9]+)(?:(?:\.([0-9]+))?(\.old)?\.jsonl|\.totals\.json)")


def append_line(folder: Folder, uid: int, line: bytes) -> None:
    name, flags = f"history-{uid}.jsonl", os.O_WRONLY | os.O_APPEND
    opened = folder.open(name, flags)
    if opened is None:
        with contextlib.suppress(FileExistsError), open(folder.create(name), "wb") as log:
            if uid != os.geteuid():
                # Root is logging a claim of this user that it has ended.
                os.fchown(log.fileno(), uid, -1)
        opened = folder.open(name, flags)
    if opened is None:
        return
    descriptor, status = opened
    try:
        if status.st_uid != uid:
            return
        if not status.st_size:
            publish(descriptor)
        os.write(descriptor, line)
        is_full = status.st_size > _FULL_LOG_SIZE
        # Whoever holds the lock of the current log may rearrange this user's files.
        if (
            (is_full or f"history-{uid}.old.jsonl" in folder)
            and uid == os.geteuid()
            and try_lock(descriptor)
            and os.path.samestat(status, os.stat(name, dir_fd=folder.descriptor))
        ):
            _rearrange(folder, uid, is_full)
    finally:
        os.close(descriptor)


def _rearrange(folder: Folder, uid: int, is_full: bool) -> None:
    """Each step is one rename or one deletion, so a kill loses no claim and counts none twice."""
    logs = _full_logs(folder, uid)
    with contextlib.suppress(OSError):
        while len(logs) >= _FULL_LOGS_KEPT:
            _add_to_totals(folder, uid, logs[0], logs[1])
            folder.remove(logs.pop(0))
    number = _number_of(logs[-1]) if logs else _read_totals(folder, uid).last_log
    with contextlib.suppress(OSError):
        _rename(folder, f"history-{uid}.old.jsonl", f"history-{uid}.{number + 1}.old.jsonl")
        number += 1
    if is_full:
        # This comes last, since the next log has a lock of its own.
        _rename(folder, f"history-{uid}.jsonl", f"history-{uid}.{number + 1}.jsonl")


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

    draft = f"history-{uid}.totals.draft"
    folder.remove(draft)
    with open(folder.create(draft), "wb") as file:
        publish(file.fileno())
        file.write(encode_totals(totals))
        file.flush()
        os.fsync(file.fileno())
    _rename(folder, draft, f"history-{uid}.totals.json")


def users_with_history(folder: Folder) -> set[int]:
    return {int(match[1]) for match in map(_FILE_NAME.fullmatch, folder.names()) if match}


def read_user(folder: Folder, uid: int) -> tuple[list[PastClaim], HourlyTotals]:
    """The lines of the user's logs, and the totals of the logs that have been deleted."""
    # A job that ends meanwhile may rename a log, and then the reading starts again.
    for _ in range(3):
        names = _names(folder, uid)
        older = _read_totals(folder, uid)
        claims: list[PastClaim] = []
        for name in names:
            if name.endswith(".jsonl") and not 0 < _number_of(name) <= older.last_log:
                logged = list(_read_log(folder, name))
                older = _noting_gap(older, name, logged)
                claims += logged
        if names == _names(folder, uid):
            break
    return claims, older


def _noting_gap(totals: HourlyTotals, log: str, claims: list[PastClaim]) -> HourlyTotals:
    """A log that release 0.1 renamed may have replaced an earlier one."""
    if not log.endswith(".old.jsonl"):
        return totals
    first_end = next((claim.ended for claim in claims if claim.ended), 0.0)
    return totals._replace(incomplete_until=max(totals.incomplete_until, first_end))


def _names(folder: Folder, uid: int) -> list[str]:
    matches = map(_FILE_NAME.fullmatch, folder.names())
    return sorted(match[0] for match in matches if match and match[1] == str(uid))


def _full_logs(folder: Folder, uid: int) -> list[str]:
    return sorted(filter(_number_of, _names(folder, uid)), key=_number_of)


def _number_of(name: str) -> int:
    """The N in the name of a full log, and 0 for any other file."""
    match = _FILE_NAME.fullmatch(name)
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


def _rename(folder: Folder, name: str, new_name: str) -> None:
    os.rename(name, new_name, src_dir_fd=folder.descriptor, dst_dir_fd=folder.descriptor)
