"""Writing into a list's journal and logs what happens to its jobs on other hosts.

Call these with the list's lock held.
"""

import logging
import os
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpuselect import __version__
from gpuselect._base import proc
from gpuselect._base.errors import GpuBusyError, GpuSelectError, NoSuchGpuError, WithdrawnError
from gpuselect._base.records import Process, split_reason
from gpuselect._base.units import format_duration, parse_duration
from gpuselect._hosts.agents import Agents
from gpuselect._hosts.ssh import (
    MissingFolderError,
    RefusalError,
    active_paths,
    own_versions,
    travelling,
)
from gpuselect._hosts.tasks import Progress, Want, cancel_job, follow_job, start_jobs
from gpuselect._sweeps import failures
from gpuselect._sweeps.attempts import uses_mps
from gpuselect._sweeps.dispatcher import Dispatcher, serve
from gpuselect._sweeps.failures import report_if_bug
from gpuselect._sweeps.folder import JobsFolder, append_to_log
from gpuselect._sweeps.job import Attempt, Evidence, Job, Outcome, decide, job_variables
from gpuselect._sweeps.journal import (
    Submission,
    deferred_cancellations,
    record_deferred_cancellation,
)
from gpuselect._sweeps.queueing import FIRST_IN_QUEUE, NextJob, next_job, program_name, sweep_of
from gpuselect._sweeps.wake import remove_socket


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
    return process.space == proc.own_space() and proc.is_running(process) is False


# The dispatcher of lists with --hosts. It makes Dask tasks of what the journals leave to do.
#
# Its methods `want`, `take` and `report` are for those tasks, and run in Dask's thread.

# After this many seconds without Dask's heartbeats, each side takes the other for gone.
_SILENCE = 15.0
# It uses only public names, since it runs under whatever release is installed by then.
_PRINT_IF_UPGRADED = """
import sys, gpuselect, importlib.metadata as installed
if [gpuselect.__version__, *map(installed.version, ["dask", "distributed"])] != sys.argv[1:]:
    print(__import__("distributed"))
"""


@dataclass
class _Standing:
    """How far one host has come with the request that has these words."""

    words: dict[str, Any]
    is_waiting: bool = False
    # Why the host starts no job of the list.
    error: BaseException | None = None


class HostsDispatcher(Dispatcher):
    def __init__(self, folder: JobsFolder, context: str) -> None:
        super().__init__(folder, context)
        question = {"versions": own_versions(False), "silence": _SILENCE, "starts_jobs": True}
        self._agents = Agents(question, self, self.nudge)
        # By the name of a list, and a host.
        self._standings: dict[tuple[str, str], _Standing] = {}
        # By a claim's ID, why its attempt cannot be followed or cancelled.
        self._errors: dict[str, BaseException] = {}
        # By host and then by name, the lists that may stand in that host's queue.
        self._first: dict[str, dict[str, NextJob]] = {}
        self._refusals_seen: set[RefusalError] = set()

    def run(self) -> None:
        super().run()
        self._agents.close()

    def must_give_way(self) -> bool:
        """If a host refuses this release and this machine has been upgraded, start the new one."""
        refusals = {e for e in list(self._agents.troubles.values()) if isinstance(e, RefusalError)}
        is_news, self._refusals_seen = bool(refusals - self._refusals_seen), refusals
        probe = [sys.executable, "-P", "-c", _PRINT_IF_UPGRADED, __version__]
        probe += own_versions(False).values()
        if is_news and subprocess.run(probe, capture_output=True, check=False).stdout:
            with self._folder.lock():
                remove_socket(self._folder, self._context)
            # Every command starts the dispatchers that are missing.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.execv(sys.executable, [sys.executable, "-P", "-m", "gpuselect", "jobs"])
        return False

    def look_after_running_jobs(self) -> bool:
        for submission in self.submissions():
            deferred = {key for each in deferred_cancellations(submission) for key in each["jobs"]}
            with submission.lock:
                for job, attempt in open_attempts(submission).values():
                    self._follow(submission.name, job, attempt, job.id in deferred)
                    if attempt.host in self._agents.silent:
                        lose(submission, job, attempt)
        return True

    def _follow(self, name: str, job: Job, attempt: Attempt, is_cancelled: bool) -> None:
        assert attempt.host
        host, key = attempt.host, attempt.claim_id
        on_error = partial(self._errors.__setitem__, key)
        self._agents.run(host, ("follow", key), partial(follow_job, name, key), on_error)
        if is_cancelled or job.is_being_cancelled or job.state == "cancelled":
            reason = split_reason(job.reason or "")[1] or None
            self._agents.run(host, ("cancel", key), partial(cancel_job, key, reason), on_error)

    def start_jobs(self) -> None:
        jobs = {each: job for each in self.submissions() if (job := self._next_job(each))}
        first: dict[str, dict[str, NextJob]] = defaultdict(dict)
        for submission in sorted(jobs, key=lambda each: (-jobs[each].priority, jobs[each].ticket)):
            for host in submission.order.hosts:
                has_place = len(first[host]) < FIRST_IN_QUEUE
                if has_place and self._may_use(submission, jobs[submission], host):
                    first[host][submission.name] = jobs[submission]
        self._first = first
        for host, lists in first.items():
            for name, wanted in lists.items():
                on_error = partial(self._on_error, name, host, wanted.words)
                self._agents.run(host, name, partial(start_jobs, name, host), on_error)
        for submission in self.submissions():
            self._note_troubles(submission)

    def _on_error(self, name: str, host: str, words: dict[str, Any], error: BaseException) -> None:
        report_if_bug(error)
        standing = self._standings.get((name, host))
        # That a host cannot meet an earlier request says nothing of the present one.
        if standing and (standing.words == words or not isinstance(error, NoSuchGpuError)):
            standing.is_waiting, standing.error = False, error

    def _next_job(self, submission: Submission) -> NextJob | None:
        """Those before it that no host will start are refused."""
        hosts = submission.order.hosts
        while wanted := next_job(submission):
            for key in ((submission.name, host) for host in hosts):
                if key not in self._standings or self._standings[key].words != wanted.words:
                    self._standings[key] = _Standing(wanted.words)
            if (refusal := self._refusal(submission, wanted)) is None:
                break
            failures.refuse(submission, submission.jobs[wanted.id], wanted.revision, refusal)
        for host in () if submission.queued else hosts:
            self._standings.pop((submission.name, host), None)
        return wanted

    def _refusal(self, submission: Submission, wanted: NextJob) -> Exception | None:
        hosts = submission.order.hosts
        errors = [self._standings[submission.name, host].error for host in hosts]
        # Only a host's own verdict lasts. No job fails because of trouble on the way there.
        if all(isinstance(e, NoSuchGpuError | MissingFolderError | WithdrawnError) for e in errors):
            cause, remedy = failures.describe(errors[0] or NoSuchGpuError())
            return NoSuchGpuError(f"{hosts[0]}: {cause}", remedy)
        if (timeout := wanted.words.get("timeout")) is None:
            return None
        seconds = parse_duration(timeout)
        is_late = time.time() >= submission.jobs[wanted.id].ready_at + seconds
        if is_late and not any(self._may_have_room(submission, host) for host in hosts):
            return GpuBusyError(
                f"no host had room within {format_duration(seconds)}", "give a longer --timeout"
            )
        return None

    def _may_use(self, submission: Submission, wanted: NextJob, host: str) -> bool:
        """A job keeps off the hosts where jobs fail at once, while another host can take it."""
        if isinstance(self._standings[submission.name, host].error, WithdrawnError):
            return False
        with submission.lock:
            job, results = submission.jobs[wanted.id], submission.host_results
            avoided = results.avoided_by(job, submission.running.values())
            last = results.last_choice(job)
        others = [each for each in submission.order.hosts if each not in last]
        if host in avoided:
            return all(self._trouble(submission, each) for each in others)
        return host not in last or not any(self._may_have_room(submission, e) for e in others)

    def _may_have_room(self, submission: Submission, host: str) -> bool:
        is_waiting = self._standings[submission.name, host].is_waiting
        return not (is_waiting or self._trouble(submission, host))

    def _trouble(self, submission: Submission, host: str) -> BaseException | None:
        standing = self._standings.get((submission.name, host))
        return self._agents.troubles.get(host) or (standing.error if standing else None)

    def _note_troubles(self, submission: Submission) -> None:
        """`jobs` and `wait` show them."""
        with submission.lock:
            attempts = open_attempts(submission).items()
        found = {each.host: e for key, (_, each) in attempts if (e := self._errors.get(key))}
        troubles = {
            host: str(failures.describe(error))
            for host in submission.order.hosts
            if (error := self._trouble(submission, host) or found.get(host))
        }
        if troubles != submission.host_troubles:
            submission.record("host troubles", troubles=troubles)

    def want(self, name: str, host: str, fault: str | None) -> Want | None:
        """`fault` is None unless the host's request is waiting, and empty if that is all."""
        submission, standing = self.submission_named(name), self._standings.get((name, host))
        if not (submission and standing and name in self._first.get(host, ())):
            return None
        if fault is not None:
            standing.is_waiting, standing.error = True, GpuSelectError(fault) if fault else None
        wanted = next_job(submission)
        return _want(submission, wanted) if wanted else None

    def take(
        self, name: str, host: str, words: dict[str, Any], claim_id: str, details: dict[str, Any]
    ) -> tuple[str | list[str], dict[str, str]] | None:
        """Give the host's GPUs to the next job, and return its command and its variables."""
        if (submission := self.submission_named(name)) is None:
            return None
        record_deferred_cancellation(submission)
        self._standings[name, host] = _Standing(words)
        with submission.lock:
            wanted = next_job(submission)
            if not (wanted and wanted.words == words and self._may_use(submission, wanted, host)):
                return None
            job = submission.jobs[wanted.id]
            variables = job_variables(submission.id, job)
            is_taken = note_start(submission, job, host, claim_id, details)
        self.nudge()
        return (job.command, variables) if is_taken else None

    def report(self, name: str, claim_id: str, output: bytes, progress: Progress) -> int | None:
        """Returns how much of the attempt's output has arrived, or None if it had ended before."""
        self._errors.pop(claim_id, None)
        if submission := self.submission_named(name):
            with submission.lock:
                if found := open_attempts(submission).get(claim_id):
                    return note_progress(submission, *found, output, progress)
        return None


def _want(submission: Submission, wanted: NextJob) -> Want:
    order, job = submission.order, submission.jobs[wanted.id]
    order = order._replace(
        request=wanted.words,
        environment=travelling(order.environment),
        inheritance={key: order.inheritance[key] for key in ("umask", "nice")},
        retries=0,
        mps=uses_mps(order, job),
        after={},
        after_any={},
        hosts=(),
    )
    sweep = sweep_of(submission, wanted)
    program, paths = program_name(job, order), active_paths(order.environment)
    return Want(order, paths, sweep, program, wanted.set_aside, wanted.last_choice)


def main(arguments: list[str]) -> None:
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    serve(JobsFolder(arguments[0]), arguments[1], HostsDispatcher)


if __name__ == "__main__":
    main(sys.argv[1:])
