"""A shell's claim: the variables that put the shell inside it, and those that take it out."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.commit import change_claim
from gpuselect._claims.fence import changed, values_in
from gpuselect._claims.job_processes import untag_process
from gpuselect._claims.leftovers import leftovers_of
from gpuselect._processes import Process
from gpuselect._records import ClaimRecord, Shell, Unknown
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents
from gpuselect._store.wakeup import ring_doorbell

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
    inherited = _processes.environment(os.getpid()) or os.environ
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
    undo = json.dumps(
        [
            shell.pid,
            claim.id,
            claim.is_shell,
            before,
            sorted(cpus) if cpus else None,
        ]
    )
    return {**(earlier.variables if earlier else {}), **variables, _UNDO_VARIABLE: undo}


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
    ring_doorbell(folder, claim.id + names.WATCH)
    return True


def _helpers_of(shell: Process) -> list[int]:
    """Those that run for this `$(gpuselect ...)`, and those of an `exec > >(tee log)`.

    They end only after the shell's next claim, so it would wait for ever if they kept the last.
    """
    above = list(_processes.lineage(os.getpid()))
    caller = above[above.index(shell) - 1] if shell in above[1:] else above[0]
    outputs = (_processes.link(shell.pid, each) for each in ("fd/1", "fd/2"))
    pipes = {each for each in outputs if each.startswith("pipe:")}
    readers = (
        pid for pid in _processes.children(shell.pid) if _processes.link(pid, "fd/0") in pipes
    )
    return [pid for top in (caller.pid, *readers) for pid in _processes.descendants(top)]


def hook_of(shell: Process, undo: Undo | None, contents: Contents) -> ClaimRecord | None:
    """The claim that this shell made with `gpuselect env`."""
    for claim in reversed(contents.claims):
        if claim.uid == os.geteuid() and claim.is_shell and claim.process == shell:
            return claim
    # If a cleaner has deleted the record, only the shell still knows that the claim is its own.
    if undo and undo.claim_id in contents.unrecorded:
        return ClaimRecord(undo.claim_id, os.geteuid(), Unknown(), ())
    return None
