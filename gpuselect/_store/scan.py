"""Reading the folder: which claims are alive, and who waits. It takes no lock."""

import fcntl
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._store import marks
from gpuselect._store.folder import Folder
from gpuselect._store.record import Record, decode

_LARGEST_RECORD = 2**20
_WAITER_NAME = re.compile(r"([1-9][0-9]{0,17})-([0-9a-f]{8})\.wait")
_OTHER_NAME = re.compile(r"([0-9a-f]{8})\.(claim|ended|bell)")
# A waiter that is this late for its next look is frozen, in a way that /proc may not show.
_LATENESS = 10.0
LONGEST_NAP = 10.0


class Entry(NamedTuple):
    record: Record | None
    locked: bool
    modified: float


class Scan(NamedTuple):
    claims: tuple[Record, ...] = ()
    # Claims that have ended, whose files are still there.
    ended: tuple[Record, ...] = ()
    # The tickets and IDs of waiters' files, first come first.
    queue: tuple[tuple[int, str], ...] = ()
    # Files that belong to no claim.
    litter: tuple[str, ...] = ()
    marked: frozenset[str] = frozenset()


def scan(folder: Folder, uuids: Sequence[str]) -> Scan:
    marked = marks.read(folder.marked, uuids)
    live, ended, gangs, queue = [], [], [], []
    others: dict[str, str] = {}
    explained = set()
    for name in folder.names():
        if match := _WAITER_NAME.fullmatch(name):
            queue.append((int(match[1]), match[2]))
        elif match := _OTHER_NAME.fullmatch(name):
            claim_id = match[1]
            entry = read_entry(folder, name, claim_id) if match[2] == "claim" else None
            if entry is None or entry.record is None:
                others[name] = claim_id
                if match[2] == "ended":
                    explained.add(claim_id)
            elif entry.record.kind == "gang":
                gangs.append(entry.record)
            elif is_alive(entry.record, entry.locked, claim_id in marked):
                live.append(entry.record)
            else:
                ended.append(entry.record)
    for gang in gangs:
        (live if _gang_is_alive(gang, live) else ended).append(gang)
    recorded = {record.id for record in (*live, *ended)}
    if any(gpus and each not in recorded | explained for each, gpus in marked.items()):
        live += _unrecorded(folder, uuids, marked.keys() - recorded - explained)
    in_use = recorded | marked.keys() | {claim_id for _, claim_id in queue}
    return Scan(
        tuple(sorted(live, key=lambda record: (record.started or 0, record.id))),
        tuple(ended),
        tuple(sorted(queue)),
        tuple(name for name, claim_id in others.items() if claim_id not in in_use),
        frozenset(marked),
    )


def read_entry(folder: Folder, name: str, claim_id: str) -> Entry | None:
    opened = folder.open(name)
    if opened is None:
        return None
    descriptor, status = opened
    try:
        content = os.read(descriptor, min(status.st_size, _LARGEST_RECORD))
        record = decode(content, claim_id, status.st_uid)
        return Entry(record, record is not None and _is_locked(descriptor), status.st_mtime)
    finally:
        os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    # A shared lock, which filelock lacks, so that two readers never take each other for a holder.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def is_alive(record: Record, locked: bool, marked: bool) -> bool:
    if locked or (record.expires and record.expires.remaining() > 0):
        return True
    if record.kind == "unknown" and marked:
        return True
    if record.process is None:
        return False
    running = _processes.is_running(record.process)
    return marked if running is None else running


def _gang_is_alive(gang: Record, live: Sequence[Record]) -> bool:
    if any(gang.id in record.outer for record in live):
        return True
    # Its ranks so far have ended, but a late one must still find the same map.
    return (
        len(gang.seated) < len(gang.seats)
        and gang.expires is not None
        and gang.expires.remaining() > 0
        and gang.process is not None
        and _processes.is_running(gang.process) is not False
    )


def _unrecorded(folder: Folder, uuids: Sequence[str], suspects: set[str]) -> list[Record]:
    """Holders whose records were deleted or damaged. A second look clears those who just left."""
    marked = marks.read(folder.marked, uuids)
    return [
        Record(claim_id, None, "unknown", tuple(sorted(marked[claim_id])))
        for claim_id in suspects
        if marked.get(claim_id)
    ]


class Waiter(NamedTuple):
    record: Record
    # Stopped or frozen: it keeps its place, but holds nobody back.
    asleep: bool


def read_waiters(
    folder: Folder, queue: Sequence[tuple[int, str]], dead: list[tuple[int, str]] | None = None
) -> Iterator[Waiter]:
    """The live ones among these waiters, each read only when asked for. The rest go to `dead`."""
    for ticket, claim_id in queue:
        name = f"{ticket}-{claim_id}.wait"
        entry = read_entry(folder, name, claim_id)
        process = entry.record.process if entry and entry.record else None
        killed = process is not None and _processes.is_running(process) is False
        if entry is None or entry.record is None or not entry.locked or killed:
            if dead is not None:
                dead.append((ticket, claim_id))
            continue
        punctual = -_LATENESS < entry.modified - time.time() < LONGEST_NAP + _LATENESS
        stopped = process is not None and _processes.is_stopped(process)
        yield Waiter(entry.record._replace(ticket=ticket), stopped or not punctual)
