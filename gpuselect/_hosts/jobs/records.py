"""Writing into a submission's journal and logs what happens to its jobs on other hosts."""

import os

from gpuselect import _processes
from gpuselect._hosts.jobs.exchange import Assignment, Progress, Standing
from gpuselect._records import Process
from gpuselect._sweeps.folder import create_private
from gpuselect._sweeps.job import Attempt, Job
from gpuselect._sweeps.job_variables import job_variables
from gpuselect._sweeps.outcome import Evidence, Outcome, decide
from gpuselect._sweeps.starter import next_job
from gpuselect._sweeps.submission import Submission


def assign(submission: Submission, host: str, standing: Standing) -> Assignment | None:
    """Give the offered GPUs to the next job.

    The start is on the disk before the host hears of it, so no job can ever run twice.
    """
    with submission.lock:
        offer, wanted = standing.offer, next_job(submission)
        if not (offer and wanted and wanted.words == standing.words):
            return None
        job = submission.jobs[wanted.id]
        variables = job_variables(submission.id, job)
        heading = f"gpuselect: attempt {job.attempts + 1} begins on {host}\n" * bool(job.attempts)
        # The journal names an attempt by the PID of its shell, for which the claim's ID stands in.
        name = Process(int(offer.claim_id, 16), 0, "")
        submission.record(
            "start",
            job=job.id,
            revision=wanted.revision,
            process=name,
            parent=name,
            host=host,
            claim_id=offer.claim_id,
            log_offset=_append(submission.log(job), heading.encode()),
            **offer.details,
        )
        if job.attempt is None or job.attempt.claim_id != offer.claim_id:
            return None
    submission.sync()
    return Assignment(offer.claim_id, job.command, variables)


def note_progress(submission: Submission, job: Job, attempt: Attempt, progress: Progress) -> bool:
    """Returns whether the attempt has ended."""
    if attempt.is_in_doubt:
        submission.record_of(job, attempt, "found")
    if progress.output:
        _append(submission.log(job), progress.output)
    if progress.process and not attempt.has_begun:
        submission.record_of(job, attempt, "begin", process=progress.process)
    if not progress.is_over:
        if progress.peak != attempt.peak and progress.peak:
            submission.record_of(job, attempt, "memory", peak=progress.peak, settled=False)
        return False
    outcome = progress.outcome or decide(attempt, Evidence(None, false_starts=job.false_starts), 0)
    has_retries = attempt.has_begun and job.failures < submission.order.retries
    if outcome.state == "failed" and outcome.rerun is None and has_retries:
        outcome = outcome._replace(rerun="retry")
    submission.record_of(job, attempt, "end", outcome=outcome, peak=progress.peak, ran=progress.ran)
    # The host is about to delete its own record.
    submission.sync()
    return True


def lose(submission: Submission, job: Job, attempt: Attempt) -> None:
    """For a job whose host does not answer. It does not start again while it may be running."""
    if not attempt.is_in_doubt:
        reason = f"{attempt.host} stopped answering, and the job may still be running there"
        outcome = Outcome("lost", reason=reason)
        submission.record_of(job, attempt, "end", outcome=outcome, peak=None, in_doubt=True)
    elif job.state == "queued" and _is_seen_to_have_ended(attempt.process):
        submission.record("gone", jobs=[job.id])


def _is_seen_to_have_ended(process: Process) -> bool:
    """This machine may itself be one of the hosts."""
    return process.space == _processes.own_space() and _processes.is_running(process) is False


def _append(log: str, output: bytes) -> int:
    """Returns the log's new size."""
    with open(create_private(log, os.O_WRONLY | os.O_APPEND), "ab") as file:
        file.write(output)
        return file.tell()
