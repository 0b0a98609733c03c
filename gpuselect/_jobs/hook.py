"""A shell's claim: the variables that put the shell inside it, and those that take it out."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._processes import Process
from gpuselect._store.record import Record

_UNDO_VARIABLE = "GPUSELECT_UNDO"


class Undo(NamedTuple):
    """It lives in the shell itself, so that it outlasts a claim that has expired or been ended."""

    claim_id: str
    is_hook: bool
    variables: dict[str, str | None]
    cpus: list[int] | None = None


def read_undo(shell: Process) -> Undo | None:
    """What this shell's last `env` or `reserve` changed. A child shell inherits the text only."""
    with contextlib.suppress(KeyError, ValueError, TypeError):
        pid, *fields = json.loads(os.environ[_UNDO_VARIABLE])
        undo = Undo(*fields)
        if pid == shell.pid and all(name.isidentifier() for name in undo.variables):
            return undo
    return None


def environment_without(undo: Undo | None) -> dict[str, str]:
    """The shell's environment as it would be after `undo`, and untouched by our own flags."""
    inherited = _processes.environment(os.getpid()) or os.environ
    merged = {**inherited, **(undo.variables if undo else {})}
    return {name: value for name, value in merged.items() if value is not None}


def entering(
    variables: Mapping[str, str],
    claim: Record,
    shell: Process,
    earlier: Undo | None,
    cpus: set[int] | None = None,
) -> dict[str, str | None]:
    """What to export for a claim that takes the place of the `earlier` one."""
    original = environment_without(earlier)
    before = {name: original.get(name) for name in (*variables, _UNDO_VARIABLE)}
    undo = json.dumps(
        [shell.pid, claim.id, claim.kind == "hook", before, sorted(cpus) if cpus else None]
    )
    return {**(earlier.variables if earlier else {}), **variables, _UNDO_VARIABLE: undo}


def restore_cpus(undo: Undo | None, shell: Process) -> None:
    if undo and undo.cpus:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(shell.pid, undo.cpus)


def hook_of(shell: Process, undo: Undo | None, claims: Sequence[Record]) -> Record | None:
    for claim in reversed(claims):
        if (claim.uid, claim.kind, claim.process) == (os.geteuid(), "hook", shell):
            return claim
        # A cleaner has taken its record, and only the shell still knows whose it is.
        if claim.uid is None and undo and claim.id == undo.claim_id:
            return claim._replace(uid=os.geteuid())
    return None
