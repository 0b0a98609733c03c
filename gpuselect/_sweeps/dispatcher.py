"""The process that runs a user's submitted jobs. It is started on demand, and ends with them.

Its main thread compares the journals with what is going on, and starts threads to match: a
`Starter` for each submission whose next job wants GPUs, and a `Supervisor` for each running job.
It keeps nothing that is not in the journals, so a new dispatcher can take over at any point.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import time

from gpuselect import _processes
from gpuselect._claims.job_processes import DISPATCHER_NAME
from gpuselect._preloading import preload
from gpuselect._sweeps import host_lock
from gpuselect._sweeps.context import lift_soft_limits
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.file_size import file_size_obstacle
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.messages import report_if_bug, route_messages
from gpuselect._sweeps.starter import Starter, choose_starters
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisor import Supervisors
from gpuselect._sweeps.wake import LISTENER, remove_socket

# Commands report their changes. This is for one that was killed before it could.
_SECONDS_BETWEEN_READINGS = 5.0
_PR_SET_CHILD_SUBREAPER = 36


class _Dispatcher:
    def __init__(self, folder: JobsFolder, context: str) -> None:
        self._folder = folder
        self._context = context
        self._listener = socket.socket(fileno=LISTENER)
        self._listener.setblocking(False)
        # Threads write to this pipe to get the main thread's attention.
        self._nudges, self._nudge_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._supervisors = Supervisors(self._nudge)
        # One for each unfinished submission, by its ID.
        self._starters: dict[str, Starter] = {}

    def run(self) -> None:
        next_reading = 0.0
        while True:
            callers = self._accept_callers()
            try:
                if callers or time.monotonic() >= next_reading:
                    next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
                    self._read_journals()
                if self._give_way():
                    return
                self._start_threads()
                self._reap_orphans()
                if self._retire_finished():
                    return
            except Exception as error:
                # A file server can be away for a while. The running jobs are still watched.
                report_if_bug(error)
                if not os.path.isdir(self._folder.path) and not self._supervisors:
                    return
            finally:
                for caller in callers:
                    caller.close()
            seconds = max(0.0, next_reading - time.monotonic())
            if self._nudges in select.select([LISTENER, self._nudges], [], [], seconds)[0]:
                os.read(self._nudges, 65536)

    def _nudge(self) -> None:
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
        for each, starter in list(self._starters.items()):
            try:
                starter.submission.refresh()
            except FileNotFoundError:
                # The user has deleted it.
                self._starters.pop(each).stop()
            with contextlib.suppress(OSError):
                record_deferred_cancellation(starter.submission)
        for each in self._own_unfinished() - self._starters.keys():
            # Under the lock, a submission that cannot be opened is not still being written.
            with self._folder.lock():
                if submission := self._folder.open(each):
                    self._starters[each] = Starter(submission, self._supervisors, self._nudge)
                else:
                    self._folder.mark_finished(self._context, each)

    def _start_threads(self) -> None:
        starters = list(self._starters.values())
        for starter in starters:
            if starter.submission.running:
                self._supervisors.look_after(starter.submission)
        chosen = choose_starters(starters)
        for starter in chosen:
            starter.go()
        for starter in set(starters).difference(chosen):
            starter.stop()
            self._supervisors.show_queued(starter.submission)

    def _give_way(self) -> bool:
        """True if `ulimit -f` blocks all the work. A dispatcher without it can then take over."""
        submissions = [each.submission for each in self._starters.values()]
        unfinished = [each for each in submissions if not _is_finished(each)]
        if self._supervisors or not unfinished or not all(map(file_size_obstacle, unfinished)):
            return False
        for starter in self._starters.values():
            starter.stop()
        with self._folder.lock():
            remove_socket(self._folder, self._context)
        return True

    def _reap_orphans(self) -> None:
        # The kernel gives orphans to the main thread, which starts no process of its own.
        for pid in _processes.children(os.getpid(), os.getpid()):
            if not self._supervisors.waits_for(pid):
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)

    def _retire_finished(self) -> bool:
        """Let go of finished submissions. True if none is left, and this process must end."""
        finished = [each for each in self._starters.values() if _is_finished(each.submission)]
        if self._starters and not finished:
            return False
        with self._folder.lock():
            for starter in finished:
                starter.submission.refresh()
                if _is_finished(starter.submission):
                    self._folder.mark_finished(self._context, starter.submission.id)
                    del self._starters[starter.submission.id]
            if self._starters or self._supervisors or self._own_unfinished():
                return False
            remove_socket(self._folder, self._context)
            host_lock.remove(self._folder, self._context)
            return True


def _is_finished(submission: Submission) -> bool:
    with submission.lock:
        return submission.is_finished()


def serve(folder: JobsFolder, context: str) -> None:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(DISPATCHER_NAME)
    # Jobs inherit the signals that are ignored here, except the two that `subprocess` resets.
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        is_ignored = number in (signal.SIGPIPE, signal.SIGXFSZ)
        signal.signal(number, signal.SIG_IGN if is_ignored else signal.SIG_DFL)
    signal.signal(signal.SIGHUP, lambda *_: None)
    lift_soft_limits()
    host_lock.hold(folder, context)
    preload()
    # If a job's parent shell is killed, the job's exit status then comes to this process.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    route_messages()
    _Dispatcher(folder, context).run()


if __name__ == "__main__":
    serve(JobsFolder(sys.argv[1]), sys.argv[2])
