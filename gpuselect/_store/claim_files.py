"""Putting a claim's record into the folder, changing it, and taking it out again."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Iterable, Iterator

from gpuselect._base import clock
from gpuselect._base.interrupts import uninterrupted
from gpuselect._base.messages import say_once
from gpuselect._base.records import ClaimRecord, Drain, Moment, Reservation
from gpuselect._store import marks, names
from gpuselect._store.folder import Folder, unlock, write_all
from gpuselect._store.format import decode_claim, encode_claim


class ClaimFiles:
    """The open files that keep a claim alive: its locked record, its marks and its bell.

    The bell is a FIFO that hangs up when its holders are gone. Any number of waiters can wait for
    that without polling.
    """

    def __init__(self, path: str, record: ClaimRecord) -> None:
        self.record = record
        self._lock: int | None = None
        self._bell: int | None = None
        # Marks belong to an open directory, so each claim opens its own.
        self.folder = Folder(path)

    def publish(self, folder: Folder) -> None:
        """Write the claim's files. Call it with the lock on `folder`."""
        record = self.record
        try:
            self._lock = folder.create_locked(record.id + names.CLAIM, encode_claim(record))
            if record.expires:
                _keep_until(folder, self._lock, record, record.expires)
                _save(folder, record)
            else:
                marks.place(self.folder.marked, record.id, record.gpus)
            # Without a bell, waiters notice the end a moment later.
            self._bell = self.folder.make_fifo(record.id + names.BELL, 0o644)
            if not folder.is_in_place():
                raise FileNotFoundError(errno.ENOENT, "it was replaced")
        except BaseException:
            self.release()
            raise

    def descriptors(self) -> list[int]:
        """What a job inherits to keep the claim."""
        return [each for each in (self._lock, self._bell) if each is not None] + self.marked()

    def marked(self) -> list[int]:
        return [directory.descriptor for directory in self.folder.marked]

    def bell(self) -> int | None:
        return self._bell

    def take_bell(self) -> int | None:
        """The caller closes the bell from now on."""
        bell, self._bell = self._bell, None
        return bell

    def close_lock(self) -> None:
        """Leave the record's lock to the processes that have inherited it."""
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def release(self) -> None:
        """End the claim for everyone, forked children included."""
        with uninterrupted():
            for descriptor in self.marked():
                marks.clear(descriptor)
            if self._lock is not None:
                remove_files(self.folder, self.record)
                with contextlib.suppress(OSError):
                    # A record that could not be deleted is emptied, or it would still count.
                    if os.fstat(self._lock).st_nlink:
                        os.ftruncate(self._lock, 0)
                unlock(self._lock)
            if self._bell is not None:
                _ring(self._bell)
            self.close()

    def close(self) -> None:
        """Close the files. The claim lives on for as long as its process runs or its time lasts."""
        descriptors = [each for each in (self._lock, self._bell) if each is not None]
        self._lock = self._bell = None
        for descriptor in descriptors:
            os.close(descriptor)
        self.folder.close()


def _keep_until(folder: Folder, descriptor: int, claim: ClaimRecord, expires: Moment) -> None:
    """Protect a record that no process keeps open."""
    # Temporary-file cleaners go by a file's age.
    times = (expires.wall, expires.wall)
    os.utime(descriptor, times)
    # A file's name survives damage to the record, so the GPUs stay reserved.
    for name in names.reserved_names(claim):
        folder.touch(name, claim.uid)
        os.utime(name, times, dir_fd=folder.descriptor, follow_symlinks=False)


def _save(folder: Folder, claim: ClaimRecord) -> None:
    if claim.outlasts_reboots and (path := folder.saved_path()):
        try:
            save_copy(folder, path, claim)
        except OSError as error:
            say_once(
                f"{claim.id} will not outlast a reboot that empties /tmp, because {path} cannot be "
                f"written ({error.strerror}); make it a directory with mode 1777"
            )


def keep_saved(folder: Folder, claims: Iterable[ClaimRecord]) -> None:
    """Save this user's reservations and drains, and put back those that a reboot has taken.

    Earlier releases see only the claims folder, and save nothing. Call it with the folder's lock.
    """
    if (path := folder.saved_path()) is None:
        return

    remove_ended_copies(folder, path)
    # A release takes no lock, so a record that is missing now may have just been released.
    lost = {claim.id for claim in read_lost(folder, path)}
    for claim in claims:
        if isinstance(claim.holder, Reservation | Drain) and os.geteuid() in (0, claim.uid):
            with contextlib.suppress(OSError):
                if claim.id in lost and claim.id + names.CLAIM not in folder:
                    _write_anew(folder, claim, claim.holder.expires)
                if claim.id + names.CLAIM in folder:
                    save_copy(folder, path, claim)


def _write_anew(folder: Folder, claim: ClaimRecord, expires: Moment) -> None:
    with folder.replacing(claim.id + names.CLAIM, claim.uid) as descriptor:
        write_all(descriptor, encode_claim(claim))
        _keep_until(folder, descriptor, claim, expires)


def rewrite_record(folder: Folder, claim: ClaimRecord, suffix: str = names.CLAIM) -> bool:
    """Call it with the folder's lock. False if the record is not there.

    The file stays the same one, because the job has inherited the lock on it.
    """
    opened = folder.open(claim.id + suffix, os.O_WRONLY)
    if opened is None:
        return False
    descriptor, status = opened
    try:
        write_all(descriptor, encode_claim(claim).rstrip().ljust(status.st_size - 1) + b"\n")
    finally:
        os.close(descriptor)
    return True


def remove_files(folder: Folder, claim: ClaimRecord) -> None:
    if claim.outlasts_reboots and (path := folder.saved_path()):
        remove_copy(path, claim)
    own = (names.BELL, names.CLAIM, names.PAUSED, names.TOMBSTONE)
    notes = (names.ACTIVITY, names.PAUSE_NOTE, names.NEED, names.ENDING)
    for suffix in (*own, *notes, names.CONTROL, names.WATCH):
        folder.remove(claim.id + suffix)
    for name in names.reserved_names(claim):
        folder.remove(name)


def end_claim(folder: Folder, claim: ClaimRecord) -> None:
    """End a claim whose files another process holds open.

    The record becomes a tombstone, which tells everyone to ignore the marks that remain.
    """
    tombstone = claim.id + names.TOMBSTONE
    if not any(folder.rename(claim.id + each, tombstone) for each in (names.CLAIM, names.PAUSED)):
        folder.touch(tombstone, claim.uid)
    ring_bell(folder, claim.id)


def keep_as_former(folder: Folder, claim: ClaimRecord) -> None:
    """Note whose the processes are that stay on the GPUs of a claim that is ending."""
    if isinstance(claim.holder, Reservation) and clock.seconds_until(claim.holder.expires) > 0:
        claim = claim._replace(holder=Reservation(clock.now()))
    # Without the note they are strangers, whom requests avoid too.
    with contextlib.suppress(OSError), folder.replacing(claim.id + names.FORMER, claim.uid) as file:
        write_all(file, encode_claim(claim))


def was_released(folder: Folder, claim_id: str) -> bool:
    # A paused claim has a tombstone too, and resuming removes that first. Hence the second look.
    tombstone = claim_id + names.TOMBSTONE
    return tombstone in folder and claim_id + names.PAUSED not in folder and tombstone in folder


def change_expiry(folder: Folder, reservation: ClaimRecord, expires: Moment) -> ClaimRecord:
    """Make a reservation end at another time. Call it with the folder's lock."""
    changed = reservation._replace(holder=Reservation(expires))
    _write_anew(folder, changed, expires)
    _save(folder, changed)
    for name in set(names.reserved_names(reservation)) - set(names.reserved_names(changed)):
        folder.remove(name)
    ring_bell(folder, changed.id)
    return changed


def ring_bell(folder: Folder, claim_id: str) -> None:
    if opened := folder.open(claim_id + names.BELL, os.O_RDWR, stat.S_IFIFO):
        _ring(opened[0])
        os.close(opened[0])


def is_bell_held(folder: Folder, claim_id: str) -> bool:
    """Whether a process still has the claim's files open, and the claim has not been released."""
    if opened := folder.open(claim_id + names.BELL, kind=stat.S_IFIFO):
        with open(opened[0], "rb", buffering=0) as bell:
            return bell.read(1) is None
    return False


def note_seat_taken(folder: Folder, gang: ClaimRecord, seat: int) -> None:
    if opened := folder.open(gang.id + names.CLAIM, os.O_WRONLY | os.O_APPEND):
        try:
            write_all(opened[0], b"%d\n" % seat)
        finally:
            os.close(opened[0])


def _ring(bell: int) -> None:
    # Many bytes, because each listener that comes late reads one to learn that it has rung.
    with contextlib.suppress(OSError):
        os.write(bell, bytes(4096))


# Copies of reservations and drains, for when a reboot empties the default claims folder.
#
# A copy counts only in a claims folder that has never had its record. `ID.saved` there says that it
# has, so a reservation that an earlier release or a container has ended does not come back.


def read_lost(folder: Folder, path: str) -> list[ClaimRecord]:
    """The saved records that this folder has never had."""
    with contextlib.suppress(OSError), Folder(path) as saved:
        return [claim for claim in _copies(saved) if not _is_known(folder, claim)]
    return []


def save_copy(folder: Folder, path: str, claim: ClaimRecord) -> None:
    assert claim.expires
    name, content, ends = claim.id + names.CLAIM, encode_claim(claim), claim.expires.wall
    with Folder(path, create=True) as saved:
        if _is_known(folder, claim) and (copy := saved.read(name)) and copy.content == content:
            return
        folder.touch(claim.id + names.SAVED, claim.uid)
        os.utime(
            claim.id + names.SAVED, (ends, ends), dir_fd=folder.descriptor, follow_symlinks=False
        )
        with saved.replacing(name, claim.uid) as descriptor:
            write_all(descriptor, content)
            # Temporary-file cleaners go by a file's age.
            os.utime(descriptor, (ends, ends))
            os.fsync(descriptor)


def remove_copy(path: str, claim: ClaimRecord) -> None:
    with contextlib.suppress(OSError), Folder(path) as saved:
        saved.remove(claim.id + names.CLAIM)


def remove_ended_copies(folder: Folder, path: str) -> None:
    """Remove this user's copies of what others have ended, and the notes that are out of date."""
    with contextlib.suppress(OSError), Folder(path) as saved:
        for claim in _copies(saved):
            if _is_known(folder, claim) and claim.id + names.CLAIM not in folder:
                saved.remove(claim.id + names.CLAIM)
        for name in (each for each in folder.names() if each.endswith(names.SAVED)):
            if (status := folder.status(name)) and status.st_mtime < time.time():
                folder.remove(name)


def _copies(saved: Folder) -> Iterator[ClaimRecord]:
    for name in saved.names():
        file = saved.read(name) if names.is_record(name) else None
        claim = file and decode_claim(file.content, name.removesuffix(names.CLAIM), file.uid)
        if claim and claim.outlasts_reboots:
            yield claim


def _is_known(folder: Folder, claim: ClaimRecord) -> bool:
    note = folder.status(claim.id + names.SAVED)
    return note is not None and note.st_uid == claim.uid
