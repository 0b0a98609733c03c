"""Sleeping until a claim ends, a waiter leaves, or someone rings."""

import contextlib
import os
import select
import stat
import time
from collections.abc import Callable, Iterable

from gpuselect import _processes
from gpuselect._interrupts import interruptible
from gpuselect._records import ClaimRecord, Gang, Process, Waiter
from gpuselect._store import clock, names
from gpuselect._store.folder import Folder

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
        if process in self._ended or process.space != _processes.own_space():
            return True
        watched = len(sources)
        with contextlib.suppress(OSError):
            sources[_processes.open_pidfd(process.pid)] = process
        if _processes.is_running(process) is False:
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
