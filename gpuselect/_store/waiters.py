"""The files of waiters: writing one's own, and reading everyone's."""

import contextlib
import os
import time
from collections.abc import Iterable, Sequence

from gpuselect import _processes
from gpuselect._records import Waiter
from gpuselect._store import names
from gpuselect._store.folder import Folder, unlock
from gpuselect._store.format import decode_waiter, encode_waiter
from gpuselect._store.scan import Contents
from gpuselect._store.wakeup import Doorbell, ring_doorbell

# A waiter sets its file's modification time to the time of its next look, at most this far ahead.
LONGEST_NAP = 10.0
# One that is this late for its next look is frozen, in a way that /proc may not show.
_LATENESS = 10.0
# One that only waits for a processor gets longer. If a crowd of waiters on a busy machine took each
# other for frozen, all would act as the front of the queue, and keep the machine busy for good.
_LATENESS_IF_RUNNABLE = 120.0
_ROUTINE_CHECKS = 32

_Key = tuple[int, str]


class WaiterFiles:
    """A waiter's locked record and its doorbell. Make it with the folder's lock."""

    def __init__(self, folder: Folder, waiter: Waiter) -> None:
        self.waiter = waiter
        self.folder = Folder(folder.path)
        self.doorbell: Doorbell | None = None
        self._lock: int | None = None
        try:
            name = names.waiter_name(waiter.ticket, waiter.id)
            self._lock = folder.create_locked(name, encode_waiter(waiter))
            self.doorbell = Doorbell(self.folder, waiter.id + names.DOORBELL)
        except BaseException:
            self.remove()
            raise

    def is_in_place(self) -> bool:
        return self._lock is not None and os.fstat(self._lock).st_nlink > 0

    def promise_next_look(self, seconds: float) -> None:
        """Show that the waiter is awake. Unlike its PID, this shows in other containers too."""
        if self._lock is not None:
            os.utime(self._lock, (time.time() + seconds,) * 2)

    def note_idle_gpus(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.touch(self.waiter.id + names.TURN)

    def is_withdrawn(self) -> bool:
        with contextlib.suppress(OSError):
            status = self.folder.status(self.waiter.id + names.WITHDRAWN)
            return status is not None and status.st_uid in (0, self.waiter.uid)
        return False

    def remove(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            remove_waiter_files(self.folder, self.waiter.ticket, self.waiter.id)
            unlock(lock)
            os.close(lock)
        if self.doorbell:
            self.doorbell.close()
        self.folder.close()


def remove_waiter_files(folder: Folder, ticket: int, waiter_id: str) -> None:
    folder.remove(names.waiter_name(ticket, waiter_id))
    for suffix in (names.DOORBELL, names.TURN, names.WITHDRAWN):
        folder.remove(waiter_id + suffix)


def withdraw(folder: Folder, waiter: Waiter) -> None:
    """Ask a waiter to leave the queue."""
    folder.touch(waiter.id + names.WITHDRAWN, waiter.uid)
    ring_doorbell(folder, waiter.id + names.DOORBELL)


class QueueReader:
    """Reads the waiters. It remembers them, so that a look at a long queue opens few files."""

    def __init__(self) -> None:
        # None stands for a waiter that is dead. Those that were read longest ago come first.
        self._known: dict[_Key, Waiter | None] = {}
        self._fresh: set[_Key] = set()

    def read(self, folder: Folder, contents: Contents) -> None:
        """Begin a new look. Waiters that were alive at an earlier look are taken to be so still."""
        listed = set(contents.queue)
        for key in self._known.keys() - listed:
            del self._known[key]
        self._fresh = set()
        inactive = (key for key, each in self._known.items() if each is None or each.is_stopped)
        self._check(folder, [*(listed - self._known.keys()), *list(inactive)[:_ROUTINE_CHECKS]])

    def check(self, folder: Folder, waiters: Iterable[Waiter]) -> bool:
        """Read these waiters again, unless this look has. Returns whether any has changed."""
        keys = ((waiter.ticket, waiter.id) for waiter in waiters)
        return self._check(folder, [key for key in keys if key in self._known])

    def check_oldest(self, folder: Folder) -> bool:
        """Read a few more again, so that every dead waiter is noticed sooner or later."""
        return self._check(folder, list(self._known)[:_ROUTINE_CHECKS])

    def waiters(self, contents: Contents) -> list[Waiter]:
        """The live ones, in the order of arrival."""
        live = [waiter for key in contents.queue if (waiter := self._known.get(key))]
        if since := contents.held_back_since:
            return [w._replace(held_back_since=since[w.id]) if w.id in since else w for w in live]
        return live

    def remove_dead(self, folder: Folder) -> bool:
        """Returns whether any waiter that seemed dead is alive.

        Call it with the folder's lock. Without that, a file being written also seems dead.
        """
        suspects = [key for key, waiter in self._known.items() if waiter is None]
        for key in suspects:
            self._known[key] = _read_waiter(folder, *key)
            if self._known[key] is None:
                remove_waiter_files(folder, *key)
        return any(self._known[key] for key in suspects)

    def _check(self, folder: Folder, keys: Sequence[_Key]) -> bool:
        has_changed = False
        for key in keys:
            if key not in self._fresh:
                self._fresh.add(key)
                before = self._known.pop(key, None)
                self._known[key] = _read_waiter(folder, *key)
                has_changed = has_changed or self._known[key] != before
        return has_changed


def is_awake(folder: Folder, waiter: Waiter) -> bool:
    found = _read_waiter(folder, waiter.ticket, waiter.id)
    return found is not None and not found.is_stopped


def _read_waiter(folder: Folder, ticket: int, waiter_id: str) -> Waiter | None:
    file = folder.read(names.waiter_name(ticket, waiter_id))
    if file is None or not file.is_locked:
        return None
    waiter = decode_waiter(file.content, waiter_id, file.uid, ticket)
    if waiter is None or (waiter.process and _processes.is_running(waiter.process) is False):
        return None
    state = _processes.state(waiter.process) if waiter.process else None
    lateness = _LATENESS_IF_RUNNABLE if state == "R" else _LATENESS
    next_look_in = file.modified - time.time()
    is_punctual = -lateness < next_look_in < LONGEST_NAP + _LATENESS
    return waiter._replace(is_stopped=True) if state == "T" or not is_punctual else waiter
