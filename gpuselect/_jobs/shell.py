"""Shells: which one will evaluate our output, and how to write for it."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from gpuselect import _processes
from gpuselect._errors import UsageError

SHELLS = ("sh", "fish", "slurm")


def evaluating_shell() -> int:
    """The PID of the shell that reads our stdout, or of our parent if no shell does.

    That shell is not always our parent: `$(gpuselect env 2>log)` puts a subshell in between, and
    `$(timeout 5 gpuselect env)` another program.
    """
    parent = os.getppid()
    pipes = {_processes.link("self", "fd/1")}
    for ancestor in _processes.lineage(parent):
        if _reads_any(ancestor.pid, pipes):
            return ancestor.pid if _processes.is_shell(ancestor.pid) else parent
        if _processes.is_bare_fork(ancestor.pid):
            # A subshell may pass our output on through its own, as in `$(gpuselect env | tee log)`.
            pipes.add(_processes.link(ancestor.pid, "fd/1"))
    return parent


def _reads_any(pid: int, pipes: set[str]) -> bool:
    files = _processes.open_files(pid).items()
    ours = (each for each, target in files if target.startswith("pipe:") and target in pipes)
    flags = (word for each in ours for word in _processes.values(pid, f"fdinfo/{each}", "flags:"))
    return any(int(word, 8) & os.O_ACCMODE == os.O_RDONLY for word in flags)


def parse_shell(name: str | None, pid: int) -> str:
    if name is None:
        return "fish" if _processes.program_name(pid) == "fish" else "sh"
    shell = {"bash": "sh", "zsh": "sh", "dash": "sh", "ksh": "sh"}.get(name.lower(), name.lower())
    if shell not in SHELLS:
        raise UsageError(f"--shell: {name!r} is not known; use {', '.join(SHELLS)}")
    return shell


def assignments(variables: Mapping[str, str | None], shell: str) -> str:
    """Lines that set these variables, and unset those that are None."""
    return "".join(_assignment(name, value, shell) + "\n" for name, value in variables.items())


def _assignment(name: str, value: str | None, shell: str) -> str:
    if shell == "slurm":
        # Slurm reads these lines itself, and would keep any quotes as part of the value.
        return f"unset {name}" if value is None else f"export {name}={' '.join(value.splitlines())}"
    if shell == "fish":
        quoted = re.sub(r"(['\\])", r"\\\1", value or "")
        # `true` is there because erasing an unset variable fails. The semicolons are there because
        # fish's `eval (...)` joins the lines with spaces.
        return f"set -e {name}; true;" if value is None else f"set -gx {name} '{quoted}';"
    return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"


def how_to_evaluate(arguments: Sequence[str], shell: str) -> str:
    """What to type so that the shell acts on the output of this gpuselect command."""
    command = shlex.join(["gpuselect", *arguments])
    return f"{command} | source" if shell == "fish" else f'eval "$({command})"'


def failure(status: int) -> str:
    """A line that fails with this status, without ending the shell. Slurm ignores it."""
    return f"/bin/sh -c 'exit {status}'\n"
