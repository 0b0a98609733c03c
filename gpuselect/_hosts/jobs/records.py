"""Writing into a list's journal and logs what happens to its jobs on other hosts.

Call these with the list's lock held.
"""

from typing import Any

from gpuselect import _processes
from gpuselect._hosts.jobs.tasks import Progress
from gpuselect._records import Process
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.folder import append_to_log
from gpuselect._sweeps.job import Attempt, Job
from gpuselect._sweeps.outcome import Evidence, Outcome, decide
from gpuselect._sweeps.submission import Submission


def open_attempts(submission: Submission) -> dict[str, tuple[Job, Attempt]]:
    """Those that run, or may still do so, by the IDs of their claims."""
    jobs = [*submission.running.values(), *submission.in_doubt.values()]
    return {job.attempt.claim_id: (job, job.attempt) for job in jobs if job.attempt}


def note_start(
    submission: Submission, job: Job, host: str, claim_id: str, details: dict[str, Any]
) -> bool:
    """False if the job has just been cancelled or changed."""
    heading = f"gpuselect: attempt {job.attempts + 1} begins on {host}\n" if job.attempts else ""
    offset = append_to_log(submission.log(job), heading.encode())
    # The journal names an attempt by its shell's PID, for which the claim's ID stands in.
    shell = Process(int(claim_id, 16), 0, "")
    details = details | {"process": shell, "parent": shell, "host": host, "claim_id": claim_id}
    submission.record("start", job=job.id, revision=job.revision, log_offset=offset, **details)
    # It is on the disk before the host hears of it, so no job can ever run twice.
    submission.sync()
    return claim_id in open_attempts(submission)


def note_progress(
    submission: Submission, job: Job, attempt: Attempt, output: bytes, progress: Progress
) -> int:
    """Returns how much of the attempt's output has arrived."""
    if attempt.is_in_doubt:
        submission.record_of(job, attempt, "found")
    size = append_to_log(submission.log(job), output)
    if progress.process and not attempt.has_begun:
        submission.record_of(job, attempt, "begin", process=progress.process)
    if outcome := progress.outcome:
        record_deferred_cancellation(submission)
        if outcome.rerun == "never began":
            # The host knows of no earlier attempt, and may even have lost its record of this one.
            outcome = decide(attempt, Evidence(None, false_starts=job.false_starts), 0)
        has_retries = attempt.has_begun and job.failures < submission.order.retries
        if outcome.state == "failed" and outcome.rerun is None and has_retries:
            outcome = outcome._replace(rerun="retry")
        measured = {"peak": progress.peak, "ran": progress.ran}
        submission.record_of(job, attempt, "end", outcome=outcome, **measured)
        # The host is about to delete its own record.
        submission.sync()
    elif progress.peak and progress.peak != attempt.peak:
        submission.record_of(job, attempt, "memory", peak=progress.peak, settled=False)
    # The user may have emptied the log.
    return max(0, size - attempt.log_offset)


def lose(submission: Submission, job: Job, attempt: Attempt) -> None:
    """For a job whose host does not answer. It does not start again while it may be running."""
    if not attempt.is_in_doubt:
        reason = f"{attempt.host} stopped answering, and the job may still be running there"
        outcome = Outcome("lost", reason=reason)
        submission.record_of(job, attempt, "end", outcome=outcome, peak=None, in_doubt=True)
    elif job.state != "lost" and _is_seen_to_have_ended(attempt.process):
        submission.record("gone", jobs=[job.id])


def _is_seen_to_have_ended(process: Process) -> bool:
    """This machine may itself be one of the hosts."""
    return process.space == _processes.own_space() and _processes.is_running(process) is False
