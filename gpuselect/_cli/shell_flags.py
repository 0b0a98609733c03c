"""The flags of the commands whose output a shell evaluates."""

import argparse
import contextlib
import itertools
import os
from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._errors import UsageError
from gpuselect._jobs.shell import evaluating_shell, parse_shell
from gpuselect._processes import Process


def add_shell_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pid", type=int, help="the claim's process (default: the shell that evaluates this)"
    )
    parser.add_argument(
        "--shell", metavar="sh|csh|fish|slurm", help="the syntax (default: the shell's)"
    )


def read_shell(options: argparse.Namespace) -> tuple[Process, str]:
    """The shell's process, and the syntax to write for it."""
    pid = evaluating_shell() if options.pid is None else options.pid
    process = _processes.find(pid)
    if process is None:
        raise UsageError(
            f"there is no process {pid}", "give --pid the PID of a running job, such as $$"
        )
    # Slurm starts a task's process as root, and runs its prolog as the user.
    owner, ancestors = _processes.owner(pid), _processes.lineage(os.getpid())
    if os.geteuid() not in (0, owner) and process not in ancestors:
        raise UsageError(f"process {pid} is another user's", "give --pid one of your own")
    return process, parse_shell(options.shell, pid)


def syntax_in(arguments: Sequence[str]) -> str:
    """The syntax to write for a command line that may itself be at fault."""
    words = [part for each in arguments for part in each.split("=", 1)]
    named = next((after for word, after in itertools.pairwise(words) if word == "--shell"), None)
    with contextlib.suppress(UsageError):
        return parse_shell(named, evaluating_shell())
    return parse_shell(None, evaluating_shell())
