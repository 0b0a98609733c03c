"""tmux continues the first process of a window whenever that stops, so it cannot be paused."""

import itertools
import os
import signal

from gpuselect import _processes
from gpuselect._claims.job_processes import TMUX_SERVER
from gpuselect._processes import Process


def tmux_obstacle(process: Process | None) -> str | None:
    parent = process and next(itertools.islice(_processes.lineage(process.pid), 1, None), None)
    if parent and _processes.program_name(parent.pid) == TMUX_SERVER:
        return "it is the first process of a tmux window, and tmux does not let that one stop"
    return None


def leave_parent_for_tmux() -> None:
    """If this is such a process, return in a child of it. The parent exits when the child does."""
    if tmux_obstacle(_processes.this_process()) and (child := os.fork()):
        # The terminal sends these to the child as well, which may need time to act on them.
        for number in (signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)
