"""Telling which script a command is a part of, so that a script can wait for just its own jobs."""

import os

from gpuselect import _processes
from gpuselect._claims.prompts import is_interactive_shell


def enclosing_scripts() -> list[str]:
    """Names for this process and those that it runs in, nearest first.

    They end below a shell that somebody types in, and with the session: what different scripts
    merely have in common, such as sshd or cron, is no script.
    """
    names, session = [], os.getsid(0)
    for process in _processes.lineage(os.getpid()):
        if _processes.session(process.pid) != session or is_interactive_shell(process.pid):
            break
        names.append(f"{process.space[:8]}.{process.pid}.{process.start}")
    return names
