"""Waiters in the folder: their files, and how they sleep and are woken."""

import contextlib
import os
import select
import stat
import time
from collections.abc import Callable, Iterable, Sequence

from gpuselect._base import clock, proc
from gpuselect._base.interrupts import interruptible
from gpuselect._base.records import ClaimRecord, Gang, Process, Waiter
from gpuselect._store import names
from gpuselect._store.folder import Folder, unlock
from gpuselect._store.format import decode_waiter, encode_waiter
from gpuselect._store.scan import Contents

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
    if waiter is None or (waiter.process and proc.is_running(waiter.process) is False):
        return None
    state = proc.state(waiter.process) if waiter.process else None
    lateness = _LATENESS_IF_RUNNABLE if state == "R" else _LATENESS
    next_look_in = file.modified - time.time()
    is_punctual = -lateness < next_look_in < LONGEST_NAP + _LATENESS
    return waiter._replace(is_stopped=True) if state == "T" or not is_punctual else waiter


# Sleeping until a claim ends, a waiter leaves, or someone rings.

_MOST_WATCHED = 100
_SLOW_POLL = 0.25
# Polling the driver may take up at most this part of the time.
_POLLING_SHARE = 0.05

# The name of a FIFO, or a process.
_Source = str | Process


class Doorbell:
    """A FIFO through which anyone can wake the process that made it."""

    def __init__(self, folder: Folder, name: str) -> None:
        # Without one, the process still looks by itself every few seconds.
        self._name = name
        self.descriptor = folder.make_fifo(self._name, 0o666)

    def answer(self) -> bool:
        """Whether it has rung since the last call."""
        with contextlib.suppress(OSError):
            return self.descriptor is not None and bool(os.read(self.descriptor, 65536))
        return False

    def remove(self, folder: Folder) -> None:
        """Delete it, unless another process has since put its own in its place."""
        if self.descriptor is not None and os.fstat(self.descriptor).st_nlink:
            folder.remove(self._name)
        self.close()

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def ring_doorbell(folder: Folder, name: str) -> bool:
    """False if no process listens there."""
    with contextlib.suppress(OSError):
        # Opening it for reading too means that writing can never raise SIGPIPE.
        if listened := folder.open(name, os.O_WRONLY, stat.S_IFIFO):
            os.close(listened[0])
            if opened := folder.open(name, os.O_RDWR, stat.S_IFIFO):
                with open(opened[0], "wb", buffering=0) as doorbell:
                    doorbell.write(b"\n")
                return True
    return False


def is_abandoned(folder: Folder, name: str) -> bool:
    """Whether this doorbell is there, but the process that made it has been killed."""
    if listened := folder.open(name, os.O_WRONLY, stat.S_IFIFO):
        os.close(listened[0])
    return not listened and name in folder


class Wakeup:
    """Listens to bells and processes. It remembers which have already signalled their end."""

    def __init__(self) -> None:
        self._ended: set[_Source] = set()
        self._last_event = -float("inf")

    def sleep(
        self,
        folder: Folder,
        claims: Iterable[ClaimRecord],
        seconds: float,
        *,
        waiters: Iterable[Waiter] = (),
        processes: Iterable[Process] = (),
        doorbells: Iterable[Doorbell] = (),
        has_changed: Callable[[], bool] | None = None,
    ) -> bool:
        """Sleep until any of these may have ended. Returns False if only the time ran out.

        `has_changed` is polled, for what has no event.
        """
        claims, waiters = list(claims)[:_MOST_WATCHED], list(waiters)[:_MOST_WATCHED]
        watched = {*map(_process_of, claims), *(waiter.process for waiter in waiters)}
        processes = list(processes)[:_MOST_WATCHED]
        watched.update(processes)
        bells = {claim.id + names.BELL: claim for claim in claims}
        hangups = [each.id + names.DOORBELL for each in waiters]
        sources: dict[int, _Source] = {}
        ended_before = len(self._ended)
        try:
            for process in filter(None, watched):
                # Without a pidfd, the end of a claim's process still shows on its bell.
                if not self._watch_process(process, sources) and process in processes:
                    seconds = min(seconds, _SLOW_POLL)
            running = set(sources.values())
            for name, claim in bells.items():
                self._watch_bell(folder, name, sources)
                if claim.expires:
                    seconds = min(seconds, max(0.001, clock.seconds_until(claim.expires)))
                elif name in self._ended and claim.process not in running:
                    # A dying job's files close one by one, so its claim may end in an instant.
                    seconds = min(seconds, self._backoff())
            for name in hangups:
                if opened := folder.open(name, kind=stat.S_IFIFO):
                    sources[opened[0]] = name
                else:
                    self._ended.add(name)
            if len(self._ended) > ended_before:
                self._last_event = time.monotonic()
                return True
            poller = select.poll()
            for descriptor, source in sources.items():
                # What is written to another waiter's doorbell is not meant for this process.
                poller.register(descriptor, 0 if source in hangups else select.POLLIN)
            for doorbell in doorbells:
                if doorbell.descriptor is not None:
                    poller.register(doorbell.descriptor, select.POLLIN)
            outlived = {name for name, claim in bells.items() if _process_of(claim) in running}
            return self._wait(poller, sources, outlived, seconds, has_changed)
        finally:
            for descriptor in sources:
                os.close(descriptor)
            self._ended &= {*watched, *bells, *hangups}

    def _backoff(self) -> float:
        return max(0.002, (time.monotonic() - self._last_event) / 4)

    def _watch_process(self, process: Process, sources: dict[int, _Source]) -> bool:
        """False if it runs and cannot be watched, because the kernel has no pidfd."""
        if process in self._ended or process.space != proc.own_space():
            return True
        watched = len(sources)
        with contextlib.suppress(OSError):
            sources[proc.open_pidfd(process.pid)] = process
        if proc.is_running(process) is False:
            self._ended.add(process)
        return len(sources) > watched or process in self._ended

    def _watch_bell(self, folder: Folder, name: str, sources: dict[int, _Source]) -> None:
        opened = folder.open(name, kind=stat.S_IFIFO)
        if opened is None:
            self._ended.add(name)
            return
        try:
            has_rung = bool(os.read(opened[0], 1))
            self._ended.add(name)
        except BlockingIOError:
            has_rung = False
        # A bell that no process holds is still watched, because `gpuselect release` can ring it.
        if has_rung:
            os.close(opened[0])
        else:
            sources[opened[0]] = name

    def _wait(
        self,
        poller: select.poll,
        sources: dict[int, _Source],
        outlived: set[str],
        seconds: float,
        has_changed: Callable[[], bool] | None,
    ) -> bool:
        deadline, poll_took = time.monotonic() + seconds, 0.0
        while (left := deadline - time.monotonic()) > 0:
            if has_changed:
                left = min(left, max(min(self._backoff(), _SLOW_POLL), poll_took / _POLLING_SHARE))
            with interruptible():
                events = poller.poll(1000 * left)
            for descriptor, event in events:
                source = sources.get(descriptor)
                if source is not None:
                    self._ended.add(source)
                if event == select.POLLHUP and source in outlived:
                    # The job has only closed its files. Its claim ends with its process.
                    poller.unregister(descriptor)
                else:
                    self._last_event = time.monotonic()
                    return True
            began = time.monotonic()
            if has_changed and has_changed():
                return True
            poll_took = time.monotonic() - began
        return False


def _process_of(claim: ClaimRecord) -> Process | None:
    return claim.holder.launcher if isinstance(claim.holder, Gang) else claim.process
