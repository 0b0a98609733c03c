"""What the end of an attempt means for its job."""

import signal
from typing import Literal, NamedTuple

from gpuselect._records import Ending
from gpuselect._sweeps.job import Attempt, State

Rerun = Literal[
    "retry", "more memory", "failed restore", "never began", "preempted", "more time", "taken down"
]


class Outcome(NamedTuple):
    state: State
    exit_status: int | None = None
    reason: str | None = None
    # Why the job is queued again, if it is. Only "retry" counts against --retries.
    rerun: Rerun | None = None


class Evidence(NamedTuple):
    """What is known of an attempt's end, beyond what the journal holds."""

    exit_status: int | None
    has_rebooted: bool = False
    # Whether it ran out of memory under a budget that --memory auto chose.
    needs_more_memory: bool = False
    # As `Job.false_starts`, without this attempt.
    false_starts: int = 0
    # Whether it was submitted with --requeue.
    may_requeue: bool = False
    # Whether it failed because its MPS server did, or another client of that server.
    was_taken_down: bool = False


_KILLED_AT_SHUTDOWN = [128 + each for each in (signal.SIGHUP, signal.SIGTERM, signal.SIGKILL)]
_MOST_FALSE_STARTS = 4
_REASONS = {
    "time": "its time was up",
    "budget": "it stayed over its budget",
    "trespass": "it used another claim's GPU",
}


def decide(attempt: Attempt, evidence: Evidence, retries_left: int) -> Outcome:
    status, ending = evidence.exit_status, attempt.ending
    cause = ending.cause if ending and not ending.through else None
    reason = ending and _reason_for(ending)
    # After a power cut the journal may lack its last lines, so the job may have begun after all.
    if not attempt.has_begun and not evidence.has_rebooted:
        if evidence.false_starts < _MOST_FALSE_STARTS:
            return Outcome("queued", rerun="never began")
        return Outcome("failed", status or 126, "its shell kept ending before the command began")
    if cause == "failed restore":
        return Outcome("failed", status, "it could not be resumed", "failed restore")
    if cause == "preempted":
        return Outcome("queued", status, "it made room for another job", "preempted")
    if cause == "time" and evidence.may_requeue:
        return Outcome("queued", status, reason, "more time")
    if ending and ending.cause == "cancel":
        return Outcome("cancelled", status, reason)
    if status is None or (evidence.has_rebooted and status in _KILLED_AT_SHUTDOWN):
        why = "the machine restarted" if evidence.has_rebooted else "its exit status was lost"
        return Outcome("lost", reason=why)
    # A job that saves its work on SIGTERM and exits with 0 has still not finished.
    if status == 0 and ending is None:
        return Outcome("done", 0)
    if evidence.was_taken_down:
        return Outcome("failed", status, "its MPS server had a fault", "taken down")
    if evidence.needs_more_memory:
        return Outcome("failed", status, "it ran out of GPU memory", "more memory")
    return Outcome("failed", status, reason, "retry" if retries_left > 0 else None)


def _reason_for(ending: Ending) -> str:
    if ending.through:
        return f"it was ended through claim {ending.through} ({ending.reason})"
    return _REASONS.get(ending.cause or "", ending.reason)
