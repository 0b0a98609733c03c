"""Past claims: one bounded log for each user, in the claims folder."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from filelock import lock_descriptor

from gpuselect._store.folder import Folder, publish
from gpuselect._store.record import FORMAT, Record, optional, tuple_of, typed

# A full log replaces the one before, so each user has at most twice this.
_LARGEST_LOG = 2**20
_LOG_NAME = re.compile(r"history-([0-9]+)(\.old)?\.jsonl")


class PastClaim(NamedTuple):
    id: str
    uid: int
    kind: str
    gpus: tuple[str, ...]
    label: str | None
    # The budget on each GPU.
    memory: int | None
    # The claim that it lay inside, unless that was only its gang.
    outer: str | None
    requested: float | None
    started: float | None
    ended: float | None
    # The most that was seen in use on any one of its GPUs.
    memory_peak: int | None

    def waited(self) -> float | None:
        return _between(self.requested, self.started)

    def ran(self) -> float | None:
        return _between(self.started, self.ended)


def _between(first: float | None, last: float | None) -> float | None:
    return None if first is None or last is None else max(0.0, last - first)


def as_past(record: Record, ended: float | None = None, peak: int | None = None) -> PastClaim:
    if ended is None and record.expires:
        ended = record.expires.wall
    outer = record.outer[1:] if record.seat is not None else record.outer
    return PastClaim(
        record.id,
        record.uid or 0,
        record.kind,
        record.gpus,
        record.label,
        record.largest_budget(),
        outer[0] if outer else None,
        record.requested,
        record.started,
        ended,
        peak,
    )


def is_worth_keeping(record: Record) -> bool:
    """A gang's ranks tell its story."""
    return record.kind not in ("gang", "unknown")


def append(folder: Folder, record: Record, ended: float | None, peak: int | None = None) -> None:
    """Several witnesses may each log the same claim. No claim ever fails for want of history."""
    if not is_worth_keeping(record):
        return
    fields = as_past(record, ended, peak)._asdict()
    del fields["uid"]
    # The line starts afresh even after one that a full disk cut short.
    line = "\n" + json.dumps({"format": FORMAT, **fields})
    with contextlib.suppress(OSError):
        _append_line(folder, line.encode())


def _append_line(folder: Folder, line: bytes) -> None:
    name, flags = f"history-{os.geteuid()}.jsonl", os.O_WRONLY | os.O_APPEND
    opened = folder.open(name, flags)
    if opened is None:
        with contextlib.suppress(FileExistsError):
            os.close(folder.create(name))
        opened = folder.open(name, flags)
    if opened is None:
        return
    descriptor, status = opened
    try:
        if status.st_uid != os.geteuid():
            return
        if not status.st_size:
            publish(descriptor)
        os.write(descriptor, line)
        here = folder.descriptor
        if (
            status.st_size > _LARGEST_LOG
            and lock_descriptor(descriptor, blocking=False)
            and os.path.samestat(status, os.stat(name, dir_fd=here))
        ):
            os.rename(name, name.replace(".", ".old."), src_dir_fd=here, dst_dir_fd=here)
    finally:
        os.close(descriptor)


def read(folder: Folder, unswept: tuple[Record, ...] = ()) -> list[PastClaim]:
    """Every past claim once, oldest first. `unswept` have ended with no witness."""
    merged: dict[tuple[int, str, float | None], PastClaim] = {}
    for past in (*_logged(folder), *map(as_past, filter(is_worth_keeping, unswept))):
        key = (past.uid, past.id, past.started)
        known = merged.get(key, past)
        ends = [each.ended for each in (known, past) if each.ended is not None]
        peaks = [each.memory_peak for each in (known, past) if each.memory_peak is not None]
        merged[key] = known._replace(
            ended=min(ends, default=None), memory_peak=max(peaks, default=None)
        )
    return sorted(merged.values(), key=lambda past: past.started or 0)


def _logged(folder: Folder) -> Iterator[PastClaim]:
    for name in filter(_LOG_NAME.fullmatch, folder.names()):
        if opened := folder.open(name):
            with open(opened[0], "rb") as log:
                lines = log.read(2 * _LARGEST_LOG).splitlines()
            for line in lines:
                with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                    yield _decode(json.loads(line), opened[1].st_uid)


def _decode(fields: dict[str, Any], uid: int) -> PastClaim:
    return PastClaim(
        typed(fields["id"], str),
        uid,
        typed(fields["kind"], str),
        tuple_of(fields["gpus"], str),
        optional(fields["label"], str),
        optional(fields["memory"], int),
        optional(fields["outer"], str),
        optional(fields["requested"], float),
        optional(fields["started"], float),
        optional(fields["ended"], float),
        optional(fields["memory_peak"], int),
    )
