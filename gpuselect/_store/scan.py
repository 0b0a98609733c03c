"""Reading the folder: which claims are alive, which have ended, and what else is there.

It takes no lock.
"""

import functools
import os
import re
import stat
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuselect._base import clock, proc
from gpuselect._base.records import ClaimRecord, Drain, Gang, Moment, Reservation, Unknown
from gpuselect._store import marks, names
from gpuselect._store.claim_files import read_lost
from gpuselect._store.folder import Folder
from gpuselect._store.format import decode_claim
from gpuselect._store.notes import RECENT_USE_NAME, read_pause_note

_WAITER_NAME = re.compile(r"([1-9][0-9]{0,17})-([0-9a-f]{8})\.wait")
_OTHER_NAME = re.compile(
    r"([0-9a-f]{8})(?:\..*)?"
    r"(\.(?:claim|paused|bell|ended|ending|activity|pause|need|control|watch|reserved"
    r"|wake|turn|withdrawn|draft|former))"
)


class Contents(NamedTuple):
    # The claims that hold GPUs, oldest first.
    claims: tuple[ClaimRecord, ...] = ()
    paused: tuple[ClaimRecord, ...] = ()
    # Claims that have ended, whose files are still there.
    ended: tuple[ClaimRecord, ...] = ()
    # The tickets and IDs in the names of waiters' files, in the order of arrival.
    queue: tuple[tuple[int, str], ...] = ()
    # By ID, since when GPUs have been left idle for a waiter.
    held_back_since: Mapping[str, float] = {}
    # The IDs of the claims that have marks, and those of them that have no record or tombstone.
    marked: frozenset[str] = frozenset()
    unrecorded: frozenset[str] = frozenset()
    # Files that belong to no claim or waiter.
    litter: tuple[str, ...] = ()
    recent_use_files: tuple[str, ...] = ()
    # These are no claims: they overlap with the jobs that still run, and count as nobody's use.
    drains: tuple[ClaimRecord, ...] = ()
    # Claims that have ended, but whose processes may still keep memory on their GPUs.
    former: tuple[ClaimRecord, ...] = ()

    def next_ticket(self) -> int:
        """Anyone can make a file with the highest ticket, so absurd ones are passed over."""
        return max((ticket for ticket, _ in self.queue if ticket < 10**17), default=0) + 1


def scan(folder: Folder, uuids: Sequence[str] = ()) -> Contents:
    """A claim whose record is missing is found only if it is on one of these GPUs."""
    marked = marks.read(folder.marked, uuids)
    queue, files, use_files = _sort_names(folder.names())

    live: list[ClaimRecord] = []
    paused, ended, gangs, drains = [], [], [], []
    for claim_id, own in files.items():
        is_paused = names.CLAIM not in own
        if is_paused and names.PAUSED not in own:
            continue
        claim, is_locked = read_claim(folder, claim_id, names.PAUSED if is_paused else names.CLAIM)
        claim = claim or _damaged_reservation(folder, claim_id, own.get(names.RESERVED, ()))
        if claim is None:
            continue
        if any(names.PAUSE_NOTE in files.get(each, ()) for each in (claim_id, *claim.outer)):
            claim = with_pauses(folder, claim)
        if isinstance(claim.holder, Gang):
            gangs.append((claim, claim.holder))
        elif not is_alive(claim, is_locked, claim_id in marked):
            ended.append(claim)
        elif isinstance(claim.holder, Drain):
            drains.append(claim)
        elif is_paused and (names.TOMBSTONE in own or claim_id not in marked):
            paused.append(claim)
        else:
            live.append(claim)
    if path := folder.saved_path():
        here = {claim.id for claim in (*live, *ended, *drains)}
        for claim in (each for each in read_lost(folder, path) if each.id not in here):
            in_force = drains if isinstance(claim.holder, Drain) else live
            (in_force if is_alive(claim, False, False) else ended).append(claim)
    for claim, gang in gangs:
        (live if _gang_is_alive(claim.id, gang, live) else ended).append(claim)

    recorded = {claim.id for claim in (*live, *paused, *ended, *drains)}
    unrecorded = {
        each for each in marked.keys() - recorded if names.TOMBSTONE not in files.get(each, ())
    }
    if any(marked[each] for each in unrecorded):
        live += _unrecorded(folder, uuids, unrecorded)
    noted = (read_claim(folder, id, names.FORMER)[0] for id in files if names.FORMER in files[id])
    former = tuple(filter(None, noted))
    in_use = recorded | marked.keys() | {waiter_id for _, waiter_id in queue}
    in_use.update(claim.id for claim in former)
    turns = (
        (each, folder.status(each + names.TURN)) for each in files if names.TURN in files[each]
    )
    litter = (own.values() for each, own in files.items() if each not in in_use)
    return Contents(
        tuple(sorted(live, key=lambda claim: (claim.started or 0, claim.id))),
        tuple(paused),
        tuple(ended),
        tuple(sorted(queue)),
        {each: status.st_mtime for each, status in turns if status},
        frozenset(marked),
        frozenset(unrecorded),
        tuple(name for groups in litter for group in groups for name in group),
        tuple(use_files),
        tuple(sorted(drains, key=lambda drain: (drain.started or 0, drain.id))),
        former,
    )


def _sort_names(
    all_names: Sequence[str],
) -> tuple[list[tuple[int, str]], dict[str, dict[str, list[str]]], list[str]]:
    """The waiters, the names of each ID's other files by suffix, and the files of recent use."""
    waiters = list(filter(None, map(_read_waiter_name, all_names)))
    # A long queue's records and doorbells are most of the folder, and need no further look.
    others = set(all_names).difference(name for _, own in waiters for name in own)
    files: dict[str, dict[str, list[str]]] = {}
    for match in filter(None, map(_OTHER_NAME.fullmatch, others)):
        files.setdefault(match[1], {}).setdefault(match[2], []).append(match[0])
    return [key for key, _ in waiters], files, list(filter(RECENT_USE_NAME.fullmatch, others))


@functools.lru_cache(maxsize=8192)
def _read_waiter_name(name: str) -> tuple[tuple[int, str], tuple[str, str]] | None:
    """The ticket and the ID, and the names of the waiter's record and doorbell."""
    match = _WAITER_NAME.fullmatch(name)
    return ((int(match[1]), match[2]), (name, match[2] + names.DOORBELL)) if match else None


def read_claim(folder: Folder, claim_id: str, suffix: str) -> tuple[ClaimRecord | None, bool]:
    """The record, unless it is missing or damaged, and whether a process holds its lock."""
    file = folder.read(claim_id + suffix)
    if file is None:
        return None, False
    return decode_claim(file.content, claim_id, file.uid), file.is_locked


def read_record(folder: Folder, claim_id: str) -> tuple[ClaimRecord | None, bool]:
    """Like `read_claim`, whether or not the claim is paused."""
    # A record that is being renamed may be missed under both names once.
    found = (read_claim(folder, claim_id, each) for each in (names.CLAIM, names.PAUSED) * 2)
    return next((each for each in found if each[0]), (None, False))


def with_pauses(folder: Folder, claim: ClaimRecord) -> ClaimRecord:
    """The claim with its pause note, and with its pauses. It is paused with its outer claims."""
    now, note = clock.now(), read_pause_note(folder, claim) or claim.pause
    # An outer claim's note ends with that claim, so what was read of it before is kept.
    spans = [
        *(claim.pauses if claim.outer else ()),
        *(note.spans(claim.clock(now)) if note else ()),
    ]
    for outer_id in (each for each in claim.outer if f"{each}{names.PAUSE_NOTE}" in folder):
        if (outer := read_record(folder, outer_id)[0]) and (its := read_pause_note(folder, outer)):
            shift = claim.clock(now) - outer.clock(now)
            spans += [(start + shift, end + shift) for start, end in its.spans(outer.clock(now))]
    pauses: list[tuple[float, float]] = []
    for start, end in sorted((max(start, claim.started or 0), end) for start, end in spans):
        if pauses and start <= pauses[-1][1]:
            pauses[-1] = (pauses[-1][0], max(end, pauses[-1][1]))
        elif end > start:
            pauses.append((start, end))
    return claim._replace(pause=note, pauses=tuple(pauses))


def is_alive(claim: ClaimRecord, is_locked: bool, is_marked: bool) -> bool:
    if is_locked or (claim.expires and clock.seconds_until(claim.expires) > 0):
        return True
    if isinstance(claim.holder, Unknown) and is_marked:
        return True
    if claim.process is None:
        return False
    running = proc.is_running(claim.process)
    return is_marked if running is None else running


def _gang_is_alive(claim_id: str, gang: Gang, live: Sequence[ClaimRecord]) -> bool:
    if any(claim_id in claim.outer for claim in live):
        return True
    # The ranks that came so far have ended, but a late one must still find its seat.
    return (
        len(gang.seated) < len(gang.seats)
        and clock.seconds_until(gang.expires) > 0
        and gang.launcher is not None
        and proc.is_running(gang.launcher) is not False
    )


def _damaged_reservation(
    folder: Folder, claim_id: str, reserved_names: Sequence[str]
) -> ClaimRecord | None:
    """Rebuild a reservation from the names of its other files. It counts as exclusive."""
    status = folder.status(claim_id + names.CLAIM) if reserved_names else None
    found = [each for each in map(names.read_reserved_name, reserved_names) if each]
    if status is None or not found:
        return None
    holder = Reservation(Moment("", 0.0, max(until for until, _ in found)))
    gpus = tuple(sorted({uuid for _, uuid in found}))
    return ClaimRecord(claim_id, status.st_uid, holder, gpus, label="its record is damaged")


def lost_records(folder: Folder, contents: Contents) -> list[str]:
    """The paths of records that were once whole, and from which nothing can be rebuilt.

    Such a file may have been a reservation of release 0.1, which stored its GPUs nowhere else.
    """
    paths = []
    for name in contents.litter:
        status = folder.status(name) if name.endswith(names.CLAIM) else None
        if status and stat.S_ISREG(status.st_mode):
            was_whole = status.st_mode & stat.S_ISVTX or status.st_mtime > time.time() + 1
            if (
                was_whole
                and read_claim(folder, name.removesuffix(names.CLAIM), names.CLAIM)[0] is None
            ):
                paths.append(os.path.join(folder.path, name))
    return paths


def _unrecorded(folder: Folder, uuids: Sequence[str], suspects: set[str]) -> list[ClaimRecord]:
    """Holders whose records were deleted or damaged.

    The marks are read again, because a claim may have simply ended since the first reading.
    """
    marked = marks.read(folder.marked, uuids)
    return [
        ClaimRecord(claim_id, None, Unknown(), tuple(sorted(marked[claim_id])))
        for claim_id in suspects
        if marked.get(claim_id)
    ]
