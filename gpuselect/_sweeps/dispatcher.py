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
from gpuselect._sweeps.context import lift_soft_limits
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.messages import route_messages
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
                self._start_threads()
                self._reap_orphans()
                if self._retire_finished():
                    return
            except OSError:
                # A file server can be away for a while. The running jobs are still watched.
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
            return True


def _is_finished(submission: Submission) -> bool:
    with submission.lock:
        return submission.is_finished()


def serve(folder: JobsFolder, context: str) -> None:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(DISPATCHER_NAME)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    lift_soft_limits()
    # If a job's parent shell is killed, the job's exit status then comes to this process.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    route_messages()
    _Dispatcher(folder, context).run()


if __name__ == "__main__":
    serve(JobsFolder(sys.argv[1]), sys.argv[2])
