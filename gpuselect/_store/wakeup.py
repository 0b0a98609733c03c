"""Sleeping until a claim or a waiter ends."""

import contextlib
import os
import select
import stat
import time
from collections.abc import Callable, Iterable

from gpuselect import _processes
from gpuselect._processes import Process
from gpuselect._store.folder import Folder
from gpuselect._store.lease import bell_name
from gpuselect._store.record import Record

_MOST_WATCHED = 100
_SLOW_POLL = 0.25


class Wakeup:
    """Listens to bells and processes. It remembers which have gone quiet for good."""

    def __init__(self) -> None:
        self._quiet: set[str | Process] = set()
        self._last_event = -float("inf")

    def sleep(
        self,
        folder: Folder,
        records: Iterable[Record],
        seconds: float,
        strangers: Iterable[Process] = (),
        has_changed: Callable[[], bool] | None = None,
    ) -> None:
        """Return when something may have changed. `has_changed` polls what has no event."""
        records = list(records)[:_MOST_WATCHED]
        processes = {record.process for record in records if record.process}
        sources: dict[int, str | Process] = {}
        news_before = len(self._quiet)
        try:
            for process in processes.union(list(strangers)[:_MOST_WATCHED]):
                self._watch_process(process, sources)
            running = set(sources.values())
            for record in records:
                self._watch_bell(folder, record, sources)
                if record.expires:
                    seconds = min(seconds, max(0.001, record.expires.remaining()))
                elif record.id in self._quiet and record.process not in running:
                    # Its files close one by one, so it may be gone in an instant.
                    seconds = min(seconds, self._backoff())
            if len(self._quiet) > news_before:
                self._last_event = time.monotonic()
                return
            outlived = {record.id for record in records if record.process in running}
            self._wait(sources, outlived, seconds, has_changed)
        finally:
            for descriptor in sources:
                os.close(descriptor)
            self._quiet &= processes | {record.id for record in records}

    def _backoff(self) -> float:
        return max(0.002, (time.monotonic() - self._last_event) / 4)

    def _watch_process(self, process: Process, sources: dict[int, str | Process]) -> None:
        if process in self._quiet or process.space != _processes.own_space():
            return
        # Old kernels and some builds of Python have no pidfd; the bell then has to do.
        with contextlib.suppress(OSError, AttributeError, OverflowError):
            sources[os.pidfd_open(process.pid)] = process
        if _processes.is_running(process) is False:
            self._quiet.add(process)

    def _watch_bell(
        self, folder: Folder, record: Record, sources: dict[int, str | Process]
    ) -> None:
        opened = folder.open(bell_name(record.id), kind=stat.S_IFIFO)
        if opened is None:
            self._quiet.add(record.id)
            return
        try:
            rung = os.read(opened[0], 1)
            self._quiet.add(record.id)
        except BlockingIOError:
            rung = b""
        # A bell that nobody holds can still be rung, by `gpuselect release`.
        if rung:
            os.close(opened[0])
        else:
            sources[opened[0]] = record.id

    def _wait(
        self,
        sources: dict[int, str | Process],
        outlived: set[str],
        seconds: float,
        has_changed: Callable[[], bool] | None,
    ) -> None:
        poller = select.poll()
        for descriptor in sources:
            poller.register(descriptor, select.POLLIN)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            pause = min(left, self._backoff(), _SLOW_POLL) if has_changed else left
            for descriptor, events in poller.poll(1000 * pause):
                source = sources[descriptor]
                self._quiet.add(source)
                if events == select.POLLHUP and source in outlived:
                    # The job has closed its files; its claim ends only with its process.
                    poller.unregister(descriptor)
                else:
                    self._last_event = time.monotonic()
                    return
            if has_changed and has_changed():
                return
