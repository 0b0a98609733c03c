"""Small files beside a claim's record, for what changes while the claim lasts."""

import contextlib
import functools
import json
import os
import re
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from gpuselect._base import clock, proc
from gpuselect._base.records import (
    Activity,
    ClaimRecord,
    Ending,
    PauseNote,
    Process,
    RecentUse,
    Waiter,
)
from gpuselect._store import names
from gpuselect._store.folder import Folder, try_flock, wait_for_lock, write_all
from gpuselect._store.format import DAMAGE, decode


def write_activity(folder: Folder, claim: ClaimRecord, activity: Activity) -> None:
    # No claim fails for want of this note.
    with contextlib.suppress(OSError):
        _write(folder, claim, names.ACTIVITY, activity._asdict())


def read_activity(folder: Folder, claim: ClaimRecord) -> Activity:
    with contextlib.suppress(*DAMAGE):
        return decode(Activity, _read(folder, claim, names.ACTIVITY))
    return Activity()


def write_ending(folder: Folder, request: ClaimRecord | Waiter, ending: Ending) -> None:
    with contextlib.suppress(OSError):
        _write(folder, request, names.ENDING, {**ending._asdict(), "requested": request.requested})


def mark_ending(
    folder: Folder, jobs: Sequence[ClaimRecord], claims: Iterable[ClaimRecord], ending: Ending
) -> None:
    """Mark these jobs, and those among `claims` that lose processes with them.

    Those are their inner claims, and the submitted jobs that they are parts of.
    """
    ids, by_id = {job.id for job in jobs}, {claim.id: claim for claim in claims}
    for claim in by_id.values() if ending.cause else ():
        around = next((each for each in claim.outer if each in ids), None)
        if around and not claim.is_reservation:
            write_ending(folder, claim, ending._replace(untold=None, through=around))
    for job in jobs:
        write_ending(folder, job, ending)
        outer = (by_id[each] for each in job.outer if each in by_id)
        whole = next((each for each in (job, *outer) if each.is_submitted), job)
        if ending.cause and whole.id not in ids and not is_being_ended(folder, whole):
            write_ending(folder, whole, ending._replace(untold=None, through=job.id))


def is_being_ended(folder: Folder, claim: ClaimRecord) -> bool:
    return bool((ending := read_ending(folder, claim)) and ending.cause)


def read_ending(folder: Folder, request: ClaimRecord | Waiter) -> Ending | None:
    with contextlib.suppress(OSError, *DAMAGE):
        fields = _read(folder, request, names.ENDING)
        # All attempts of a submitted job have one ID.
        if fields["requested"] == request.requested:
            return decode(Ending, fields)
    return None


def write_need(folder: Folder, claim: ClaimRecord, size: int) -> None:
    with contextlib.suppress(OSError):
        _write(folder, claim, names.NEED, {"memory": size})


def read_need(folder: Folder, claim: ClaimRecord) -> int:
    """The most memory on one GPU that a request inside this claim has asked for, or 0."""
    with contextlib.suppress(*DAMAGE):
        return decode(int, _read(folder, claim, names.NEED)["memory"])
    return 0


def write_pause_note(folder: Folder, claim: ClaimRecord, note: PauseNote) -> None:
    fields = note._asdict()
    del fields["preemptible"]
    _write(folder, claim, names.PAUSE_NOTE, fields)


def read_pause_note(folder: Folder, claim: ClaimRecord) -> PauseNote | None:
    try:
        note = decode(PauseNote, _read(folder, claim, names.PAUSE_NOTE))
    except DAMAGE:
        return None
    has_keeper = note.keeper is not None and _is_at_work(note.keeper)
    is_stuck = note.step == "failed" or (note.worker and proc.is_stopped(note.worker))
    is_ready = has_keeper and not (is_stuck or note.is_in_use or note.refusal)
    return note._replace(preemptible=is_ready)


def _is_at_work(process: Process) -> bool:
    return proc.is_running(process) is not False and not proc.is_stopped(process)


def _write(
    folder: Folder, claim: ClaimRecord | Waiter, suffix: str, fields: dict[str, Any]
) -> None:
    with folder.replacing(claim.id + suffix, claim.uid) as descriptor:
        write_all(descriptor, json.dumps(fields).encode())


def _read(folder: Folder, claim: ClaimRecord | Waiter, suffix: str) -> Any:
    """Anyone can make a file of this name, so only the claim's owner is believed."""
    file = folder.read(claim.id + suffix)
    return json.loads(file.content) if file and file.uid == claim.uid else None


# The note is rewritten after a tenth of the claim's age, but within these bounds. A killed claim
# is undercharged by at most that pause.
SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class ActivityWriter:
    def __init__(self, folder: Folder, record: ClaimRecord) -> None:
        self._folder = folder
        self._record = record
        self._began = self._written_at = time.monotonic()
        self._written = Activity()
        self._idle_since: float | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def update(self, is_idle: bool, peak: int | None, idle_seconds: float | None = None) -> None:
        """Call it after every sample. It seldom writes."""
        self._idle_since = (self._idle_since or time.time()) if is_idle else None
        now, written = time.monotonic(), self._written
        has_news = (self._idle_since, peak) != (written.idle_since, written.memory_peak)
        pause = 0 if has_news else min((now - self._began) / 10, _LONGEST_PAUSE)
        if now - self._written_at < max(pause, SHORTEST_PAUSE):
            return
        self._written, self._written_at = (
            Activity(clock.time_of(self._record), self._idle_since, peak, idle_seconds),
            now,
        )
        with self._lock:
            if not self._is_closed:
                write_activity(self._folder, self._record, self._written)

    def close(self) -> None:
        """Once this returns nothing more is written, so the claim's files can be removed."""
        with self._lock:
            self._is_closed = True


# One small file for each user with their recent use, so that no waiter has to read history.

RECENT_USE_NAME = re.compile(r"recent-[0-9]+\.json")
# The file is overwritten in place and never shrinks, so a reader never finds it empty.
_RECENT_USE_SIZE = 2048
_LOCK_PATIENCE = 0.5


def add_recent_use(folder: Folder, claim: ClaimRecord, ended: float) -> None:
    """Count a claim of this user that has ended. No claim fails for want of this."""
    if claim.uid != os.geteuid() or RecentUse().with_claim(claim, ended) == RecentUse():
        return
    name = f"recent-{claim.uid}.json"
    with contextlib.suppress(OSError):
        if name not in folder:
            folder.touch(name)
        if opened := folder.open(name, os.O_RDWR):
            with open(opened[0], "r+b", buffering=0) as file:
                # Losing one update is better than waiting for a process that was stopped here.
                if not wait_for_lock(try_flock, opened[0], _LOCK_PATIENCE):
                    return
                use = _decode_recent_use(file.read(_RECENT_USE_SIZE)).with_claim(claim, ended)
                os.pwrite(opened[0], json.dumps(use._asdict()).ljust(_RECENT_USE_SIZE).encode(), 0)


def read_recent_use(folder: Folder, file_names: Iterable[str]) -> dict[int, RecentUse]:
    """By user ID."""
    files = ((name, folder.read(name, _RECENT_USE_SIZE)) for name in file_names)
    return {
        file.uid: _decode_recent_use(file.content)
        for name, file in files
        if file and name == f"recent-{file.uid}.json"
    }


@functools.lru_cache(maxsize=64)
def _decode_recent_use(content: bytes) -> RecentUse:
    try:
        return decode(RecentUse, json.loads(content))
    except DAMAGE:
        return RecentUse()
