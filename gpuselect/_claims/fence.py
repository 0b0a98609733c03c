"""Telling a mask that someone set on purpose from one that an ended claim has left behind.

A tmux server keeps the environment that it was started with, and passes it on long after the
claim has ended. So beside each mask that it writes, gpuselect notes the mask that it replaced.
The variables that hold a budget's limits are noted and undone together with the mask.
"""

import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.config import CLAIM_VARIABLE
from gpuselect._base.records import ClaimRecord
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents

VARIABLE = "GPUSELECT_EARLIER_MASKS"
# Each holds the ID of the job that a scheduler runs: Slurm, PBS, LSF, Flux or Grid Engine.
SCHEDULER_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "JOB_ID")
# A scheduler sets its own mask, which may by chance equal ours. These show that it did.
_SCHEDULER_JOBS = ("SLURM_JOB_ID", "SLURM_STEP_ID", *SCHEDULER_JOB_VARIABLES[1:])

# Variables to set, and with None to unset.
Changes = dict[str, str | None]


class _Change(NamedTuple):
    claim_id: str
    # Only a process that uses the same folder on the same machine can know that the claim ended.
    context: str
    written: dict[str, str]
    before: dict[str, str | None]
    # Unlike the masks, these can be changed without making the whole change the user's own.
    limits: dict[str, str]


def note_masks(
    masks: Mapping[str, str],
    limits: Mapping[str, str],
    claim_id: str,
    folder: Folder,
    environment: Mapping[str, str],
) -> dict[str, str]:
    """The variable to set together with these masks and limits."""
    before = values_in(environment, [*masks, *limits])
    change = _Change(claim_id, _context(folder, environment), dict(masks), before, dict(limits))
    return {VARIABLE: json.dumps([*_changes(environment), change], separators=(",", ":"))}


def without_stale_masks(
    environment: Mapping[str, str], folder: Folder, contents: Contents
) -> Mapping[str, str]:
    """The environment with each ended claim's mask replaced by the one from before that claim."""
    changes = _changes(environment)
    live_ids = {claim.id for claim in (*contents.claims, *contents.paused)} | contents.unrecorded
    while changes and changes[-1].claim_id not in live_ids:
        change = changes.pop()
        if change.context != _context(folder, environment):
            break
        limits = [name for name, each in change.limits.items() if environment.get(name) == each]
        if any(environment.get(name) != each for name, each in change.written.items()):
            # Someone has set this mask on purpose, but the budget has still ended.
            return changed(environment, values_in(change.before, limits))
        undone = values_in(change.before, [*change.written, *limits])
        environment = changed(environment, undone | {VARIABLE: json.dumps(changes)})
    return environment


def without_any_claim(environment: Mapping[str, str]) -> Mapping[str, str]:
    """The environment without the masks and limits that claims have set."""
    for change in reversed(_changes(environment)):
        environment = _undone(environment, change)
    return environment


def without_claim(environment: Mapping[str, str], claim: ClaimRecord) -> Mapping[str, str]:
    """The environment as it was before this claim, and those that were made inside it."""
    changes = _changes(environment)
    while any(each.claim_id == claim.id for each in changes):
        environment = _undone(environment, changes.pop())
    around = {CLAIM_VARIABLE: next(iter(claim.outer), None), "GPUSELECT_UNDO": None}
    return changed(environment, around | {VARIABLE: json.dumps(changes) if changes else None})


def _undone(environment: Mapping[str, str], change: _Change) -> Mapping[str, str]:
    written = (change.written | change.limits).items()
    unchanged = [name for name, each in written if environment.get(name) == each]
    return changed(environment, values_in(change.before, unchanged))


def claims_named_in(environment: Mapping[str, str]) -> set[str]:
    """The IDs of the claims under which this environment was made."""
    earlier = _changes(environment) if VARIABLE in environment else []
    return {environment.get(CLAIM_VARIABLE, ""), *(each.claim_id for each in earlier)} - {""}


def values_in(environment: Mapping[str, str | None], names: Iterable[str]) -> Changes:
    """The changes that bring these variables back to what they are in this environment."""
    return {name: environment.get(name) for name in names}


def changed(environment: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**environment, **changes}.items() if value is not None}


def differences(earlier: Mapping[str, str], later: Mapping[str, str]) -> Changes:
    """The changes that turn one environment into the other."""
    if earlier is later:
        return {}
    names = (name for name in (*earlier, *later) if earlier.get(name) != later.get(name))
    return values_in(later, names)


def _context(folder: Folder, environment: Mapping[str, str]) -> str:
    jobs = (environment[name] for name in _SCHEDULER_JOBS if name in environment)
    return "/".join(map(str, (proc.boot_id()[:8], *folder.identity, *jobs)))


def _changes(environment: Mapping[str, str]) -> list[_Change]:
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
        changes = [_Change(*each) for each in json.loads(environment.get(VARIABLE, "[]"))]
        parts = (part for each in changes for part in (each.written, each.before, each.limits))
        texts = [*(each.claim_id for each in changes), *(x for p in parts for x in p.values())]
        if all(isinstance(text, str | None) for text in texts):
            return changes
    return []
