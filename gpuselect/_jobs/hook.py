"""A shell's claim: the variables that put the shell inside it, and those that take it out."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.fence import changed, values_in
from gpuselect._processes import Process
from gpuselect._records import ClaimRecord, Shell, Unknown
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
            isinstance(claim.holder, Shell),
            before,
            sorted(cpus) if cpus else None,
        ]
    )
    return {**(earlier.variables if earlier else {}), **variables, _UNDO_VARIABLE: undo}


def restore_cpus(undo: Undo | None, shell: Process) -> None:
    if undo and undo.cpus:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(shell.pid, undo.cpus)


def hook_of(shell: Process, undo: Undo | None, contents: Contents) -> ClaimRecord | None:
    """The claim that this shell made with `gpuselect env`."""
    for claim in reversed(contents.claims):
        if claim.uid == os.geteuid() and isinstance(claim.holder, Shell) and claim.process == shell:
            return claim
    # If a cleaner has deleted the record, only the shell still knows that the claim is its own.
    if undo and undo.claim_id in contents.unrecorded:
        return ClaimRecord(undo.claim_id, os.geteuid(), Unknown(), ())
    return None
