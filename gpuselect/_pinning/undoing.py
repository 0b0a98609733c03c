"""Ending a claim of this process, and undoing what it changed."""

import atexit
import contextlib
import os
import threading
from collections.abc import Sequence

from gpuselect._interrupts import uninterrupted
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.budgets import enforce_budgets
from gpuselect._pinning.leftovers import free_leftovers
from gpuselect._pinning.limits.startup._gpuselect_torch import FOLDER
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._store import history


def let_go(held: PinnedClaim) -> None:
    """Undo the pinning and end the claim. In a forked child, that is the parent's to do."""
    with uninterrupted(), contextlib.ExitStack() as steps:
        with registry.lock:
            if held.pid != os.getpid():
                return
            held.pid = 0
        # These run in reverse order, and each runs even if another raises.
        steps.callback(held.grant.files.release)
        steps.callback(_add_to_history, held)
        steps.callback(_unpin, held)
        if held.meter.finish() and held.gpus:
            steps.callback(free_leftovers, held.grant, held.meter)
        for undo in held.undo:
            steps.callback(undo)


@atexit.register
def _record_unreleased_claims() -> None:
    """They end with the process and its forked children, but only this process knows their peak."""
    for held in registry.active:
        if held.pid == os.getpid():
            held.meter.finish()
            _add_to_history(held)


def _add_to_history(held: PinnedClaim) -> None:
    # A peak of zero may only mean that the claim ended before its first sample.
    history.note_end(held.grant.files.folder, held.grant.record, held.meter.peak or None)


def _unpin(held: PinnedClaim) -> None:
    with registry.lock:
        if held not in registry.active:
            return
        later = registry.active[registry.active.index(held) + 1 :]
        registry.active.remove(held)
        held.grant.machine.backend.note_mask()
        _restore_variables(held, later)
        enforce_budgets()
        _restore_device(held, later)


def _restore_variables(held: PinnedClaim, later: Sequence[PinnedClaim]) -> None:
    """Claims may end in any order. What a later claim has changed since is its to restore."""
    for name, value in held.previous_variables.items():
        if successor := next((each for each in later if name in each.previous_variables), None):
            successor.previous_variables[name] = value
        elif name == "PYTHONPATH":
            _restore_search_path(value)
        elif value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _restore_search_path(earlier: str | None) -> None:
    """Take out only our own folder, because the block may have added folders for later use."""
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in os.environ else []
    kept = [folder for folder in folders if folder != FOLDER]
    if FOLDER in (earlier or "").split(os.pathsep):
        # An outer claim needs it.
        kept.insert(0, FOLDER)
    if kept or earlier == "":
        os.environ["PYTHONPATH"] = os.pathsep.join(kept)
    else:
        os.environ.pop("PYTHONPATH", None)


def _restore_device(held: PinnedClaim, later: Sequence[PinnedClaim]) -> None:
    thread = held.caller.thread
    if held.restore_device is None:
        return
    successors = [each for each in later if each.caller.thread is thread and each.restore_device]
    if successors:
        successors[0].restore_device = held.restore_device
    elif thread is threading.current_thread():
        held.restore_device()
