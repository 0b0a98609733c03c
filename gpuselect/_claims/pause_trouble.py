"""Naming a job that will not go on without its owner's help, for `status`, `doctor` and waiters."""

from gpuselect import _processes
from gpuselect._errors import Problem
from gpuselect._records import ClaimRecord, Process


def pause_trouble(claim: ClaimRecord) -> Problem | None:
    """Its remedy is the command that mends it."""
    note, resume = claim.pause, f"gpuselect resume {claim.id}"
    if note is None:
        return None
    if note.step == "failed":
        return Problem("its restore failed, and it cannot go on", f"gpuselect cancel {claim.id}")
    if note.step in ("pausing", "resuming") and _has_died(note.worker):
        return Problem(f"{note.step} it was interrupted", resume)
    for process in (note.worker if note.step != "paused" else None, note.keeper):
        if process and _processes.is_stopped(process):
            text = f"the process that pauses and resumes it (pid {process.pid}) is stopped"
            return Problem(text, f"kill -CONT {process.pid}")
    if note.step and note.resumed_by == "keeper" and _has_died(note.keeper):
        return Problem("it is paused, and the process that would resume it has died", resume)
    if note.step is None and _has_died(note.keeper):
        return Problem("it is no longer preemptible, because its supervisor has died", resume)
    return None


def _has_died(process: Process | None) -> bool:
    return process is not None and _processes.is_running(process) is False
