"""The process that runs a user's submitted jobs. It is started on demand, and ends with them.

It only queues and starts. Each submission whose next job wants GPUs has a `QueueEntry` thread,
which forks a supervisor for each job that is granted them. The dispatcher keeps nothing that is not
in the journals, so a new one can take over at any point.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time

from gpuselect._base import features
from gpuselect._base.features import preload
from gpuselect._base.helpers import take_name
from gpuselect._claims.job_processes import DISPATCHER_NAME
from gpuselect._sweeps.context import lift_soft_limits, obstacle_to_starting
from gpuselect._sweeps.failures import report_if_bug, route_messages
from gpuselect._sweeps.folder import JobsFolder, hold_host_lock, remove_host_lock
from gpuselect._sweeps.journal import Submission, record_deferred_cancellation
from gpuselect._sweeps.launching import Supervisors
from gpuselect._sweeps.queueing import Backlog, Processors, QueueEntry, choose_entries, next_job
from gpuselect._sweeps.steps import Steps
from gpuselect._sweeps.wake import ALL_JOURNALS, LISTENER, remove_socket

# Commands report their changes. This is for one that was killed before it could.
_SECONDS_BETWEEN_READINGS = 5.0
# With thousands of submissions, those readings are so much rarer for each one.
_SECONDS_FOR_EACH_JOURNAL = 0.02
# A caller of release 0.3 sends nothing, and means all journals.
_SECONDS_FOR_A_CALLER = 0.05
# The supervisors that another dispatcher forked have no pipe to this one.
_SECONDS_BETWEEN_LOOKS = 0.2


class Dispatcher:
    def __init__(self, folder: JobsFolder, context: str) -> None:
        self._folder = folder
        self._context = context
        self._listener = socket.socket(fileno=LISTENER)
        self._listener.setblocking(False)
        # Threads write to this pipe to get the main thread's attention.
        self._nudges, self._nudge_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._supervisors = Supervisors(self.nudge)
        # One for each unfinished submission, by its name.
        self._entries: dict[str, QueueEntry] = {}
        # The only ones that each round looks at. The others are far back, held, or waiting steps.
        self._active: dict[str, QueueEntry] = {}
        self._backlog = Backlog()
        self._processors = Processors(self.submissions)
        self._steps = Steps(folder, self.submission_named)

    def run(self) -> None:
        next_reading = 0.0
        while True:
            callers, must_poll = self._accept_callers(), False
            try:
                news = set(map(_news_from, callers)) - {""}
                if ALL_JOURNALS in news or time.monotonic() >= next_reading:
                    pause = _SECONDS_FOR_EACH_JOURNAL * len(self._entries)
                    next_reading = time.monotonic() + max(_SECONDS_BETWEEN_READINGS, pause)
                    self._steps.forget()
                    news = {*self._folder.unfinished_in(self._context), *self._entries}
                for name in news:
                    self._read_journal(name)
                must_poll = self.look_after_running_jobs()
                for step in self._steps.advance(self.submissions()):
                    self._activate(step.name)
                if self.must_give_way():
                    return
                self.start_jobs()
                if self._retire_finished():
                    return
                must_poll |= bool(self._steps.polled)
            except Exception as error:
                # A file server can be away for a while.
                report_if_bug(error)
                if not os.path.isdir(self._folder.path):
                    return
                next_reading = min(next_reading, time.monotonic() + _SECONDS_BETWEEN_READINGS)
            finally:
                for caller in callers:
                    caller.close()
            self._sleep(_SECONDS_BETWEEN_LOOKS if must_poll else next_reading - time.monotonic())

    def submissions(self) -> list[Submission]:
        """The active ones, among which are all that have running jobs. Any thread may call this."""
        return [entry.submission for entry in list(self._active.values())]

    def submission_named(self, name: str) -> Submission | None:
        entry = self._entries.get(name)
        return entry.submission if entry else None

    def _activate(self, name: str) -> None:
        self._backlog.remove(name)
        self._active[name] = self._entries[name]

    def _drop(self, name: str) -> None:
        self._activate(name)
        del self._entries[name], self._active[name]
        self._steps.note_retired(name)

    def _sleep(self, seconds: float) -> None:
        poller = select.poll()
        for descriptor in (LISTENER, self._nudges, *self._supervisors.pipes()):
            poller.register(descriptor, select.POLLIN)
        ready = dict(poller.poll(1000 * max(0.0, seconds)))
        if self._nudges in ready:
            os.read(self._nudges, 65536)
        self._supervisors.listen(ready)

    def nudge(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._nudge_end, b"\0")

    def _accept_callers(self) -> list[socket.socket]:
        callers = []
        with contextlib.suppress(OSError):
            while True:
                callers.append(self._listener.accept()[0])
        return callers

    def _read_journal(self, name: str) -> None:
        if name not in self._entries:
            self._open(name)
        if entry := self._entries.get(name):
            self._activate(name)
            try:
                entry.submission.refresh()
            except FileNotFoundError:
                # The user has deleted it.
                self._drop(name)
                entry.stop()
            with contextlib.suppress(OSError):
                record_deferred_cancellation(entry.submission)

    def _open(self, name: str) -> None:
        # Under the lock, a submission that cannot be opened is not still being written.
        with self._folder.lock():
            if not self._folder.is_unfinished(self._context, name):
                return
            if submission := self._folder.open(name):
                entry = QueueEntry(submission, self._supervisors, self._processors, self.nudge)
                self._entries[name] = entry
            else:
                self._folder.mark_finished(self._context, name)

    def look_after_running_jobs(self) -> bool:
        """Returns whether any of them can end without this process being woken."""
        running = (each for each in self.submissions() if each.running)
        return sum(map(self._supervisors.look_after, running)) > 0

    def start_jobs(self) -> None:
        for name in self._backlog.first():
            self._activate(name)
        entries = list(self._active.values())
        chosen = choose_entries(entries)
        for entry in chosen:
            entry.go()
            if entry.submission.trouble:
                self._supervisors.show_queued(entry.submission)
        for entry in set(entries).difference(chosen):
            entry.stop()
            self._supervisors.show_queued(entry.submission)
            if entry.is_at_rest() and (job := next_job(entry.submission)):
                self._backlog.add(entry, job)
                del self._active[entry.submission.name]

    def must_give_way(self) -> bool:
        """True if this process can start none of the jobs. A better one can then take over."""
        queued = (each.submission for each in self._entries.values() if each.submission.queued)
        obstacles = map(obstacle_to_starting, queued)
        if not (next(obstacles, None) and all(obstacles)):
            return False
        for entry in self._entries.values():
            entry.stop()
        with self._folder.lock():
            remove_socket(self._folder, self._context)
        return True

    def _retire_finished(self) -> bool:
        """Let go of finished submissions. True if none is left, and this process must end."""
        finished = [each for each in self._active.values() if _is_finished(each.submission)]
        for name, entry in list(self._active.items()):
            if entry.is_at_rest() and entry.submission.queued and not entry.submission.ready:
                del self._active[name]
        if self._entries and not finished:
            return False
        with self._folder.lock():
            for entry in finished:
                entry.submission.refresh()
                if _is_finished(entry.submission):
                    self._folder.mark_finished(self._context, entry.submission.name)
                    self._drop(entry.submission.name)
            if self._entries or self._folder.unfinished_in(self._context):
                return False
            remove_socket(self._folder, self._context)
            remove_host_lock(self._folder, self._context)
            return True


def _news_from(caller: socket.socket) -> str:
    """Empty if the caller only wanted to know that this process is alive."""
    caller.settimeout(_SECONDS_FOR_A_CALLER)
    try:
        return caller.recv(64).decode(errors="replace")
    except OSError:
        return ALL_JOURNALS


def _is_finished(submission: Submission) -> bool:
    with submission.lock:
        return submission.is_finished()


def serve(folder: JobsFolder, context: str, kind: type[Dispatcher] = Dispatcher) -> None:
    take_name(DISPATCHER_NAME)
    prepare_to_start_jobs()
    hold_host_lock(folder, context)
    kind(folder, context).run()
    # The process ends now, and need not search its objects for garbage first.
    gc.freeze()


def prepare_to_start_jobs() -> None:
    # Jobs inherit the signals that are ignored here, except the two that `subprocess` resets.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        is_ignored = number in (signal.SIGPIPE, signal.SIGXFSZ)
        signal.signal(number, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
    signal.signal(signal.SIGHUP, lambda *_: None)
    lift_soft_limits()
    # Its supervisors are forks, and must find all their code loaded, whatever is installed by then.
    preload()
    _ = features.keeper
    route_messages()


def main(arguments: list[str]) -> None:
    serve(JobsFolder(arguments[0]), arguments[1])


if __name__ == "__main__":
    main(sys.argv[1:])
