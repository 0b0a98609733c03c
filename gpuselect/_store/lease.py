"""Putting a record into the folder, and taking it out again."""

import contextlib
import errno
import os
import stat
import time

from filelock import lock_descriptor, unlock_descriptor

from gpuselect._store import marks
from gpuselect._store.folder import Folder, publish
from gpuselect._store.record import Record, encode


def file_name(record: Record) -> str:
    return f"{record.id}.claim" if record.ticket is None else f"{record.ticket}-{record.id}.wait"


def bell_name(claim_id: str) -> str:
    return f"{claim_id}.bell"


def tombstone_name(claim_id: str) -> str:
    return f"{claim_id}.ended"


class Lease:
    """A record together with the open files that keep it alive. Make it under the folder's lock.

    Those are the locked record, the marks, and the bell: a FIFO that hangs up when its holders
    are gone, which waiters can wait for with no limit on their number and no polling.
    """

    def __init__(self, folder: Folder, record: Record) -> None:
        self.record = record
        self._lock: int | None = None
        self._bell: int | None = None
        # Marks belong to an open directory, so each lease opens its own.
        self.folder = Folder(folder.path)
        try:
            self._lock = folder.create(file_name(record))
            if not lock_descriptor(self._lock, blocking=False):
                raise OSError(errno.EAGAIN, "a new record was locked by another process")
            publish(self._lock)
            _write_all(self._lock, encode(record))
            if record.expires:
                # Cleaners go by age, and no process keeps a reservation's file in use.
                os.utime(self._lock, (record.expires.wall, record.expires.wall))
            elif record.ticket is None:
                marks.place(self.folder.marked, record.id, record.gpus)
            self._make_bell()
            if not folder.is_in_place():
                raise FileNotFoundError(errno.ENOENT, "it was replaced")
        except BaseException:
            self.release()
            raise

    def _make_bell(self) -> None:
        name = bell_name(self.record.id)
        # Without a bell, waiters notice the end a moment later.
        with contextlib.suppress(OSError):
            os.mkfifo(name, 0o600, dir_fd=self.folder.descriptor)
            if opened := self.folder.open(name, os.O_RDWR, stat.S_IFIFO):
                self._bell = opened[0]
                publish(self._bell)

    def descriptors(self) -> list[int]:
        """What a job inherits to keep the claim."""
        return [each for each in (self._lock, self._bell) if each is not None] + self.marked()

    def marked(self) -> list[int]:
        return [directory.descriptor for directory in self.folder.marked]

    def bell(self) -> int | None:
        return self._bell

    def promise_next_look(self, seconds: float) -> bool:
        """Show a waiter to be awake, also across PID namespaces. False if its file was deleted."""
        if self._lock is None:
            return False
        os.utime(self._lock, (time.time() + seconds,) * 2)
        return os.fstat(self._lock).st_nlink > 0

    def release(self) -> None:
        """End it for everyone, forked children included."""
        for descriptor in self.marked():
            marks.clear(descriptor)
        if self._lock is not None:
            remove_files(self.folder, self.record)
            with contextlib.suppress(OSError):
                # Should the record be undeletable, it must not pass for a running job's.
                if os.fstat(self._lock).st_nlink:
                    os.ftruncate(self._lock, 0)
                unlock_descriptor(self._lock)
        if self._bell is not None:
            _ring(self._bell)
        self.close()

    def close(self) -> None:
        """Let go of the files. The claim lives on if its process or its time does."""
        for descriptor in (self._lock, self._bell):
            if descriptor is not None:
                os.close(descriptor)
        self._lock = self._bell = None
        self.folder.close()


def remove_files(folder: Folder, record: Record) -> None:
    for name in (bell_name(record.id), file_name(record), tombstone_name(record.id)):
        folder.remove(name)


def end_claim(folder: Folder, record: Record) -> None:
    """End a claim whose files another process holds. The tombstone explains its marks."""
    here = folder.descriptor
    try:
        os.rename(file_name(record), tombstone_name(record.id), src_dir_fd=here, dst_dir_fd=here)
    except FileNotFoundError:
        with contextlib.suppress(FileExistsError):
            os.close(folder.create(tombstone_name(record.id)))
    ring_bell(folder, record.id)


def ring_bell(folder: Folder, claim_id: str) -> None:
    if opened := folder.open(bell_name(claim_id), os.O_RDWR, stat.S_IFIFO):
        _ring(opened[0])
        os.close(opened[0])


def note_seat_taken(folder: Folder, gang: Record, seat: int) -> None:
    if opened := folder.open(file_name(gang), os.O_WRONLY | os.O_APPEND):
        try:
            _write_all(opened[0], b"%d\n" % seat)
        finally:
            os.close(opened[0])


def _write_all(descriptor: int, content: bytes) -> None:
    if os.write(descriptor, content) < len(content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _ring(bell: int) -> None:
    # Each listener that arrives late takes one byte.
    with contextlib.suppress(OSError):
        os.write(bell, bytes(4096))
