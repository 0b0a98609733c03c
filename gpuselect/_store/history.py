"""Logging a claim that has ended. `_history` reads the logs, and keeps them small."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuselect._base import clock, features
from gpuselect._base.records import ClaimRecord, Drain, Gang, Unknown
from gpuselect._store.folder import Folder, publish, try_flock, wait_for_lock, write_all
from gpuselect._store.format import FORMAT, kind_name
from gpuselect._store.notes import add_recent_use, read_activity, read_ending
from gpuselect._store.scan import with_pauses

FULL_LOG_SIZE = 768 * 1024
# The reason of a claim that ended with its job, or with its block of code.
FINISHED = "finished"
FILE_NAME = re.compile(r"history-([0-9]+)(?:(?:\.([0-9]+))?(\.old)?\.jsonl|\.totals\.json)")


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
    program: str | None = None
    # The same for all the ranks of one launch.
    launch: str | None = None
    # How it ended, if anyone saw that.
    end_reason: str | None = None
    # For how much of its time it held no GPU memory, or its GPUs ran nothing.
    idle_seconds: float | None = None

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


def as_past(
    record: ClaimRecord,
    ended: float | None = None,
    peak: int | None = None,
    idle_seconds: float | None = None,
    end_reason: str | None = None,
) -> PastClaim:
    if record.expires and (ended is None or ended >= record.expires.wall):
        ended, end_reason = record.expires.wall, "expired"
    gang, outer = (
        (None, record.outer) if record.seat is None else (record.outer[0], record.outer[1:])
    )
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
        record.program,
        record.rank.launch if record.rank else gang,
        end_reason,
        # A paused job looks idle, but holds no GPU.
        idle_seconds and round(max(0.0, idle_seconds - record.paused_seconds), 3),
    )


def as_last_seen(folder: Folder, record: ClaimRecord) -> PastClaim:
    """A claim whose end nobody saw is charged up to the last time that it was seen alive."""
    activity, ending = read_activity(folder, record), read_ending(folder, record)
    ended = None if record.expires else activity.seen_alive
    reason = ending.reason if ending else None
    return as_past(record, ended, activity.memory_peak, activity.idle_seconds, reason)


def is_worth_keeping(record: ClaimRecord) -> bool:
    """A launch's own claim is left out, since each of its ranks is logged."""
    return bool(record.gpus) and not isinstance(record.holder, Gang | Drain | Unknown)


def note_end(
    folder: Folder,
    record: ClaimRecord,
    peak: int | None = None,
    idle_seconds: float | None = None,
    reason: str = FINISHED,
) -> None:
    """Log a claim that is ending now. Whoever is ending it from outside has the better reason."""
    ending = read_ending(folder, record)
    reason = ending.reason if ending else reason
    append(folder, record, clock.time_of(record), peak, idle_seconds, reason)


def append(
    folder: Folder,
    record: ClaimRecord,
    ended: float | None,
    peak: int | None = None,
    idle_seconds: float | None = None,
    reason: str | None = None,
) -> None:
    """Log a claim. It does no harm to log one twice, and a failure to log is ignored."""
    if is_worth_keeping(record):
        # Root can end anyone's claim, and its time is still charged to its owner.
        uid = os.geteuid() or record.uid or 0
        # The caller may have read the record before the claim was ever paused.
        with contextlib.suppress(OSError):
            record = with_pauses(folder, record)
        with contextlib.suppress(OSError, ImportError):
            if ended is None:
                past = as_last_seen(folder, record)
            else:
                past = as_past(record, ended, peak, idle_seconds, reason)
            if past.ended is not None:
                add_recent_use(folder, record, past.ended)
            append_line(folder, uid, encode_line(past))
            if (path := folder.saved_path()) and uid == os.geteuid():
                save_history(folder, path, uid)


def names_of(folder: Folder, uid: int) -> list[str]:
    """The names of this user's logs and totals."""
    matches = map(FILE_NAME.fullmatch, folder.names())
    return sorted(match[0] for match in matches if match and match[1] == str(uid))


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
        # Whoever holds the lock of the current log may rearrange this user's files.
        if (
            status.st_size > FULL_LOG_SIZE
            and uid == os.geteuid()
            and try_flock(descriptor)
            and os.path.samestat(status, os.stat(name, dir_fd=folder.descriptor))
        ):
            features.history_logs.rearrange(folder, uid)
    finally:
        os.close(descriptor)


# Copies of history, for when a reboot empties the default claims folder.
#
# Each user's files are copied into a subfolder that is named after an empty file beside them. Once
# that file is gone, so are the originals, and the copy is read in their place. So no claim is in
# two places that are both read.

_COPY_NAME = re.compile(r"history-([0-9]+)-[0-9]+")
# A log that begins with the same bytes is the same log.
_BEGINNING = 256
_LOCK_PATIENCE = 0.5


def save_history(folder: Folder, path: str, uid: int) -> None:
    """Bring the copy of this user's files up to date."""
    if _copy_name(folder, uid) is None:
        folder.touch(_stamp_name(uid))
    if (name := _copy_name(folder, uid)) is None:
        return
    with Folder(path, create=True) as saved:
        if name not in saved:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=saved.descriptor)
                os.chmod(name, 0o755, dir_fd=saved.descriptor)
                _shrink_earlier(folder, path, uid)
    with Folder(os.path.join(path, name)) as copy:
        is_own = os.fstat(copy.descriptor).st_uid == uid
        # If another process is stopped in here, the next claim's end makes up for this one.
        if is_own and wait_for_lock(try_flock, copy.descriptor, _LOCK_PATIENCE):
            originals = names_of(folder, uid)
            for each in originals:
                _update(folder, copy, each, uid)
            for each in set(names_of(copy, uid)).difference(originals):
                copy.remove(each)


def earlier_copies(
    folder: Folder, path: str, uid: int | None = None
) -> Iterator[tuple[int, Folder]]:
    """Each copy whose originals are gone, with its user. The latest comes first."""
    for name in sorted(_list(path), reverse=True):
        match = _COPY_NAME.fullmatch(name)
        owner = int(match[1]) if match else None
        if owner is not None and uid in (None, owner):
            with contextlib.suppress(OSError), Folder(os.path.join(path, name)) as copy:
                if os.fstat(copy.descriptor).st_uid == owner and name != _copy_name(folder, owner):
                    yield owner, copy


def _list(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(path)
    return []


def _stamp_name(uid: int) -> str:
    return f"history-{uid}.stamp"


def _copy_name(folder: Folder, uid: int) -> str | None:
    stamp = folder.status(_stamp_name(uid))
    return f"history-{uid}-{stamp.st_mtime_ns}" if stamp and stamp.st_uid == uid else None


def _update(folder: Folder, copy: Folder, name: str, uid: int) -> None:
    """Add to the copy what a log has gained. Any other change has the file copied whole."""
    original, earlier = folder.status(name), copy.status(name)
    if original is None or original.st_uid != uid:
        return
    is_as_large = earlier and earlier.st_size == original.st_size
    is_current = is_as_large and earlier and earlier.st_mtime_ns == original.st_mtime_ns
    if is_current or (opened := folder.open(name)) is None:
        return
    with open(opened[0], "rb") as source, contextlib.ExitStack() as stack:
        start = copy.read(name, _BEGINNING) if name.endswith(".jsonl") else None
        is_same_log = start is not None and source.read(len(start.content)) == start.content
        if is_same_log and earlier and earlier.st_size <= original.st_size:
            source.seek(earlier.st_size)
            target = os.open(name, os.O_WRONLY | os.O_APPEND, dir_fd=copy.descriptor)
            stack.callback(os.close, target)
        else:
            source.seek(0)
            target = stack.enter_context(copy.replacing(name, uid))
        write_all(target, source.read())
        os.utime(target, ns=(original.st_atime_ns, original.st_mtime_ns))


def _shrink_earlier(folder: Folder, path: str, uid: int) -> None:
    """All earlier copies together keep as many rows as a claims folder does."""
    size = 0
    for _, copy in earlier_copies(folder, path, uid):
        if size > features.history_logs.KEPT_SIZE:
            features.history_logs.keep_only_totals(copy, uid)
        files = filter(None, map(copy.status, names_of(copy, uid)))
        size += sum(each.st_size for each in files)
