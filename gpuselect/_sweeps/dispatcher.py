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
from gpuselect._sweeps.queueing import Processors, QueueEntry, choose_entries
from gpuselect._sweeps.steps import Steps
from gpuselect._sweeps.wake import LISTENER, remove_socket

# Commands report their changes. This is for one that was killed before it could.
_SECONDS_BETWEEN_READINGS = 5.0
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
        self._processors = Processors(self.submissions)
        self._steps = Steps(folder)

    def run(self) -> None:
        next_reading = 0.0
        while True:
            callers, has_others = self._accept_callers(), False
            try:
                if callers or time.monotonic() >= next_reading:
                    next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
                    self._read_journals()
                has_others |= self.look_after_running_jobs()
                has_others |= self._steps.advance(self.submissions())
                if self.must_give_way():
                    return
                self.start_jobs()
                if self._retire_finished():
                    return
            except Exception as error:
                # A file server can be away for a while.
                report_if_bug(error)
                if not os.path.isdir(self._folder.path):
                    return
            finally:
                for caller in callers:
                    caller.close()
            self._sleep(_SECONDS_BETWEEN_LOOKS if has_others else next_reading - time.monotonic())

    def submissions(self) -> list[Submission]:
        """Any thread may call this."""
        return [entry.submission for entry in list(self._entries.values())]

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

    def _own_unfinished(self) -> set[str]:
        return {each for each, its in self._folder.unfinished().items() if its == self._context}

    def _read_journals(self) -> None:
        for each, entry in list(self._entries.items()):
            try:
                entry.submission.refresh()
            except FileNotFoundError:
                # The user has deleted it.
                self._entries.pop(each).stop()
            with contextlib.suppress(OSError):
                record_deferred_cancellation(entry.submission)
        for each in self._own_unfinished() - self._entries.keys():
            # Under the lock, a submission that cannot be opened is not still being written.
            with self._folder.lock():
                if submission := self._folder.open(each):
                    self._entries[each] = QueueEntry(
                        submission, self._supervisors, self._processors, self.nudge
                    )
                else:
                    self._folder.mark_finished(self._context, each)

    def look_after_running_jobs(self) -> bool:
        """Returns whether any of them can end without this process being woken."""
        running = (each for each in self.submissions() if each.running)
        return sum(map(self._supervisors.look_after, running)) > 0

    def start_jobs(self) -> None:
        entries = list(self._entries.values())
        chosen = choose_entries(entries)
        for entry in chosen:
            entry.go()
        for entry in set(entries).difference(chosen):
            entry.stop()
            self._supervisors.show_queued(entry.submission)

    def must_give_way(self) -> bool:
        """True if this process can start none of the jobs. A better one can then take over."""
        queued = [each.submission for each in self._entries.values() if each.submission.queued]
        if not queued or not all(map(obstacle_to_starting, queued)):
            return False
        for entry in self._entries.values():
            entry.stop()
        with self._folder.lock():
            remove_socket(self._folder, self._context)
        return True

    def _retire_finished(self) -> bool:
        """Let go of finished submissions. True if none is left, and this process must end."""
        finished = [each for each in self._entries.values() if _is_finished(each.submission)]
        if self._entries and not finished:
            return False
        with self._folder.lock():
            for entry in finished:
                entry.submission.refresh()
                if _is_finished(entry.submission):
                    self._folder.mark_finished(self._context, entry.submission.name)
                    del self._entries[entry.submission.name]
            if self._entries or self._own_unfinished():
                return False
            remove_socket(self._folder, self._context)
            remove_host_lock(self._folder, self._context)
            return True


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
