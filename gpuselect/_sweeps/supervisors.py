"""The dispatcher's side of its supervisors: starting them, and hearing from them.

Each is either forked with a job's grant, or attached to a running job by its ID.
"""

import contextlib
import functools
import os
import select
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from gpuselect import _processes
from gpuselect._claims.commit import LOCK_PATIENCE, change_claim
from gpuselect._claims.job_processes import SUPERVISOR_NAME
from gpuselect._detaching import detach, reap
from gpuselect._records import Sweep
from gpuselect._store.folder import Folder
from gpuselect._sweeps import host_lock
from gpuselect._sweeps.attempts import RunningAttempt
from gpuselect._sweeps.job import Attempt, Job
from gpuselect._sweeps.messages import messages_to, report_bug
from gpuselect._sweeps.start import Start, run_job
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisor import adopt, supervise

_SECONDS_BETWEEN_ADOPTIONS = 1.0
_SECONDS_FOR_AN_END = 1.0


@dataclass
class _Child:
    pid: int
    # It says on this that it has recorded something, and hangs up as it ends.
    pipe: int
    job: Job


class Supervisors:
    def __init__(self, nudge: Callable[[], None]) -> None:
        self._nudge = nudge
        # By their pipes.
        self._children: dict[int, _Child] = {}
        # By job ID: when it was last given a new supervisor, and how many jobs it shows as queued.
        self._adopted_at: dict[str, float] = {}
        self._shown_queued: dict[str, int] = {}

    def pipes(self) -> list[int]:
        return list(self._children)

    def start(self, submission: Submission, start: Start) -> str:
        """Have a supervisor start this job, and close the claim's files here.

        Returns why it could not, if that may pass.
        """
        files = start.grant.files
        if sweep := files.record.sweep:
            self._shown_queued[start.job.id] = sweep.queued - 1
        with contextlib.closing(files):
            answer, its_end = os.pipe()
            with open(answer, errors="replace") as pipe:
                try:
                    serve = functools.partial(run_job, submission, start, its_end)
                    self._fork(submission, start.job, [its_end, *files.descriptors()], serve)
                finally:
                    os.close(its_end)
                trouble = pipe.read()
        submission.refresh()
        self._nudge()
        return trouble

    def _fork(
        self, submission: Submission, job: Job, keep: Sequence[int], serve: Callable[[int], None]
    ) -> _Child:
        pipe, its_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

        def serve_job() -> None:
            try:
                with messages_to(submission.log(job)):
                    serve(its_end)
            except Exception as error:
                report_bug(error)

        try:
            # The supervisor gets a copy of the submission, which no other thread may be changing.
            with submission.lock:
                kept = [2, its_end, *keep, *host_lock.held]
                pid = detach(SUPERVISOR_NAME, serve_job, kept, as_child=True)
        except BaseException:
            os.close(pipe)
            raise
        finally:
            os.close(its_end)
        child = self._children[pipe] = _Child(pid, pipe, job)
        return child

    def listen(self, ready: Collection[int]) -> None:
        for pipe in set(self.pipes()).intersection(ready):
            if not os.read(pipe, 65536):
                child = self._children.pop(pipe)
                self._shown_queued.pop(child.job.id, None)
                os.close(pipe)
                reap(child.pid)

    def look_after(self, submission: Submission) -> bool:
        """Give each running job that has lost its supervisor a new one.

        Returns whether any job has a supervisor that is not this dispatcher's child.
        """
        own = {child.job.id for child in list(self._children.values())}
        with submission.lock:
            others = [
                (job, job.attempt) for job in submission.running.values() if job.id not in own
            ]
        left = [(job, each) for job, each in others if not _has_supervisor(each)]
        # This comes after, since a supervisor records the job's end just before it exits.
        submission.refresh()
        for job, attempt in left:
            is_due = (
                time.monotonic() > self._adopted_at.get(job.id, -1) + _SECONDS_BETWEEN_ADOPTIONS
            )
            if is_due and job.state == "running" and job.attempt is attempt:
                self._adopted_at[job.id] = time.monotonic()
                self._adopt(submission, job)
        return bool(others)

    def _adopt(self, submission: Submission, job: Job) -> None:
        def serve(pipe: int) -> None:
            attempt = RunningAttempt(submission, job, pipe, is_own=False)
            with contextlib.suppress(OSError):
                submission.record_of(job, attempt.stored, "adopted", by=_processes.this_process())
            supervise(attempt, lambda: adopt(attempt))

        poller = select.poll()
        poller.register(self._fork(submission, job, [], serve).pipe, select.POLLIN)
        if job.attempt and not _processes.is_running(job.attempt.process):
            # The command that started the dispatcher is about to show how the job ended.
            poller.poll(1000 * _SECONDS_FOR_AN_END)
            submission.refresh()

    def show_queued(self, submission: Submission) -> None:
        """While a sweep is not in the queue, `status` counts its jobs from its latest claim."""
        with submission.lock:
            job, queued = next(reversed(submission.running.values()), None), len(submission.queued)
        if (
            job
            and job.attempt
            and job.attempt.gpus
            and len(submission.jobs) > 1
            and self._shown_queued.get(job.id) != queued
        ):
            # A record counts its own job among the queued ones.
            sweep = Sweep(submission.id, queued + 1)
            with contextlib.suppress(OSError), Folder(job.attempt.claims_folder) as folder:
                if change_claim(folder, job.id, LOCK_PATIENCE, sweep=sweep):
                    self._shown_queued[job.id] = queued


def _has_supervisor(attempt: Attempt | None) -> bool:
    return bool(attempt and attempt.supervisor and _processes.is_running(attempt.supervisor))
