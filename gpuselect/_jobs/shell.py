"""Shells: which one will evaluate our output, and how to write for it."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence

from gpuselect import _processes
from gpuselect._errors import UsageError

SHELLS = ("sh", "csh", "fish", "slurm")
_SYNTAX_OF = {"bash": "sh", "zsh": "sh", "dash": "sh", "ksh": "sh", "tcsh": "csh", "bsd-csh": "csh"}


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
        # A script's process has the script's name, so the program itself is asked for.
        name = os.path.basename(_processes.link(pid, "exe")).removesuffix(" (deleted)")
        name = name if name in (*SHELLS, *_SYNTAX_OF) else "sh"
    shell = _SYNTAX_OF.get(name.lower(), name.lower())
    if shell not in SHELLS:
        raise UsageError(f"--shell: {name!r} is not known", f"use {', '.join(SHELLS)}")
    return shell


def assignments(variables: Mapping[str, str | None], shell: str) -> str:
    """Lines that set these variables, and unset those that are None."""
    return "".join(_assignment(name, value, shell) + "\n" for name, value in variables.items())


def _assignment(name: str, value: str | None, shell: str) -> str:
    if shell == "slurm":
        # Slurm reads these lines itself, and would keep any quotes as part of the value.
        return f"unset {name}" if value is None else f"export {name}={' '.join(value.splitlines())}"
    if shell == "csh":
        # The semicolons are there because backquotes join the lines.
        return f"unsetenv {name};" if value is None else f"setenv {name} {_for_csh(value)};"
    if shell == "fish":
        quoted = re.sub(r"(['\\])", r"\\\1", value or "")
        # `true` is there because erasing an unset variable fails. The semicolons are there because
        # fish's `eval (...)` joins the lines with spaces.
        return f"set -e {name}; true;" if value is None else f"set -gx {name} '{quoted}';"
    return f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"


def _for_csh(value: str) -> str:
    """Quotes do not keep csh's `eval` from expanding `{`, `*` and `!`, so printf makes those."""
    if shlex.quote(value) == value or not value:
        return shlex.quote(value)
    spelled = re.sub(rb"[^\w/.,:=]", lambda byte: b"\\%03o" % byte[0][0], os.fsencode(value))
    return f"\"`printf '{spelled.decode()}'`\""


def how_to_evaluate(arguments: Sequence[str], shell: str) -> str:
    """What to type so that the shell acts on the output of this gpuselect command."""
    command = shlex.join(["gpuselect", *arguments])
    forms = {"fish": f"{command} | source", "csh": f'eval "`{command}`"'}
    return forms.get(shell, f'eval "$({command})"')


def failure(status: int, shell: str, stops_script: bool) -> str:
    """A line that fails with this status. It never ends an interactive shell. Slurm ignores it."""
    fail = f"/bin/sh -c 'exit {status}'"
    stopping = {
        "sh": f"case $- in *i*) {fail} ;; *) exit {status} ;; esac",
        "csh": f"if (! $?prompt) exec {fail}; {fail}",
        # In fish, `exit` would end only the `source`.
        "fish": f"status is-interactive; or exec {fail}; {fail}",
    }
    return f"{stopping.get(shell, fail) if stops_script else fail}\n"
