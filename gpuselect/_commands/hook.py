"""A shell's claim: the variables that put the shell inside it, and those that take it out."""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuselect._base import features, proc
from gpuselect._base.errors import UsageError
from gpuselect._base.records import ClaimRecord, Process, Shell, Unknown
from gpuselect._claims.fence import changed, values_in
from gpuselect._claims.granting import change_claim
from gpuselect._claims.job_processes import untag_process
from gpuselect._claims.site import leftovers_of
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents

_UNDO_VARIABLE = "GPUSELECT_UNDO"


class Undo(NamedTuple):
    """What to restore on release. It is kept in a shell variable, so it outlasts the claim."""

    claim_id: str
    is_hook: bool
    variables: dict[str, str | None]
    cpus: list[int] | None = None


def read_undo(shell: Process) -> Undo | None:
    """What this shell's last `env` or `reserve` changed.

    A value that was inherited from a parent shell is ignored.
    """
    with contextlib.suppress(KeyError, ValueError, TypeError):
        pid, *fields = json.loads(os.environ[_UNDO_VARIABLE])
        undo = Undo(*fields)
        if pid == shell.pid and all(name.isidentifier() for name in undo.variables):
            return undo
    return None


def environment_without(undo: Undo | None) -> dict[str, str]:
    """The shell's environment as it would be after `undo`."""
    inherited = proc.environment(os.getpid()) or os.environ
    return changed(inherited, undo.variables if undo else {})


def entering(
    variables: Mapping[str, str | None],
    claim: ClaimRecord,
    shell: Process,
    earlier: Undo | None,
    cpus: set[int] | None = None,
) -> dict[str, str | None]:
    """The variables that put the shell inside a claim, and undo what `earlier` had set."""
    before = values_in(environment_without(earlier), [*variables, _UNDO_VARIABLE])
    undo = Undo(claim.id, claim.is_shell, before, sorted(cpus) if cpus else None)
    stored = json.dumps([shell.pid, *undo])
    return {**(earlier.variables if earlier else {}), **variables, _UNDO_VARIABLE: stored}


def restore_cpus(undo: Undo | None, shell: Process) -> None:
    if undo and undo.cpus:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(shell.pid, undo.cpus)


def leave_to_background_jobs(folder: Folder, contents: Contents, claim: ClaimRecord) -> bool:
    """Take the shell out of its claim, if it has started jobs that still need that claim."""
    if not isinstance(claim.holder, Shell):
        return False
    shell, helpers = claim.holder.process, _helpers_of(claim.holder.process)
    if all(each.pid in helpers for each in leftovers_of(claim, (), contents.claims)):
        return False
    for pid in (shell.pid, *helpers):
        untag_process(pid, claim.id)
    # No process has this PID, so to everyone it is as if the shell had exited.
    change_claim(folder, claim.id, holder=Shell(shell._replace(pid=0)))
    features.waiters.ring_doorbell(folder, claim.id + names.WATCH)
    return True


def _helpers_of(shell: Process) -> list[int]:
    """Those that run for this `$(gpuselect ...)`, and those of an `exec > >(tee log)`.

    They end only after the shell's next claim, so it would wait for ever if they kept the last.
    """
    above = list(proc.lineage(os.getpid()))
    caller = above[above.index(shell) - 1] if shell in above[1:] else above[0]
    outputs = (proc.link(shell.pid, each) for each in ("fd/1", "fd/2"))
    pipes = {each for each in outputs if each.startswith("pipe:")}
    readers = (pid for pid in proc.children(shell.pid) if proc.link(pid, "fd/0") in pipes)
    return [pid for top in (caller.pid, *readers) for pid in proc.descendants(top)]


def hook_of(shell: Process, undo: Undo | None, contents: Contents) -> ClaimRecord | None:
    """The claim that this shell made with `gpuselect env`."""
    for claim in reversed(contents.claims):
        if claim.uid == os.geteuid() and claim.is_shell and claim.process == shell:
            return claim
    # If a cleaner has deleted the record, only the shell still knows that the claim is its own.
    if undo and undo.claim_id in contents.unrecorded:
        return ClaimRecord(undo.claim_id, os.geteuid(), Unknown(), ())
    return None


# Shells: which one will evaluate our output, and how to write for it.

SHELLS = ("sh", "csh", "fish", "slurm")
_SYNTAX_OF = {"bash": "sh", "zsh": "sh", "dash": "sh", "ksh": "sh", "tcsh": "csh", "bsd-csh": "csh"}


def evaluating_shell() -> int:
    """The PID of the shell that reads our stdout, or of our parent if no shell does.

    That shell is not always our parent: `$(gpuselect env 2>log)` puts a subshell in between, and
    `$(timeout 5 gpuselect env)` another program.
    """
    parent = os.getppid()
    pipes = {proc.link("self", "fd/1")}
    for ancestor in proc.lineage(parent):
        if _reads_any(ancestor.pid, pipes):
            return ancestor.pid if proc.is_shell(ancestor.pid) else parent
        if proc.is_bare_fork(ancestor.pid):
            # A subshell may pass our output on through its own, as in `$(gpuselect env | tee log)`.
            pipes.add(proc.link(ancestor.pid, "fd/1"))
    return parent


def _reads_any(pid: int, pipes: set[str]) -> bool:
    files = proc.open_files(pid).items()
    ours = (each for each, target in files if target.startswith("pipe:") and target in pipes)
    flags = (word for each in ours for word in proc.values(pid, f"fdinfo/{each}", "flags:"))
    return any(int(word, 8) & os.O_ACCMODE == os.O_RDONLY for word in flags)


def parse_shell(name: str | None, pid: int) -> str:
    if name is None:
        # A script's process has the script's name, so the program itself is asked for.
        name = os.path.basename(proc.link(pid, "exe")).removesuffix(" (deleted)")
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
