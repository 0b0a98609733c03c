"""The dispatcher's side of its supervisors: forking one for each job, and hearing from them."""

import contextlib
import os
import select
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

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
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisor import adopt, supervise

_SECONDS_BETWEEN_ADOPTIONS = 1.0
_SECONDS_FOR_AN_END = 1.0


class _Child(NamedTuple):
    pid: int
    job: Job


class Supervisors:
    def __init__(self, nudge: Callable[[], None]) -> None:
        self._nudge = nudge
        # By the pipe on which each says that it has recorded something, and hangs up as it ends.
        self._children: dict[int, _Child] = {}
        # By job ID: when it was last given a new supervisor, and how many jobs it shows as queued.
        self._adopted_at: dict[str, float] = {}
        self._shown_queued: dict[str, int] = {}

    def pipes(self) -> list[int]:
        return list(self._children)

    def fork(
        self,
        submission: Submission,
        job: Job,
        keep: Sequence[int],
        serve: Callable[[int], None],
        patience: float | None = None,
    ) -> str:
        """Call `serve` in a new supervisor, and return the first line from its pipe."""
        pipe, its_end = os.pipe()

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
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        line = os.read(pipe, 65536) if poller.poll(patience and 1000 * patience) else b""
        self._children[pipe] = _Child(pid, job)
        submission.refresh()
        self._nudge()
        return line.decode(errors="replace").strip()

    def listen(self, ready: Collection[int]) -> None:
        for pipe in self._children.keys() & ready:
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

        # The command that started the dispatcher is about to show the job's state.
        is_over = job.attempt and not _processes.is_running(job.attempt.process)
        self.fork(submission, job, [], serve, patience=_SECONDS_FOR_AN_END if is_over else 0)

    def show_queued(self, submission: Submission) -> None:
        """While a sweep is not in the queue, `status` counts its jobs from its latest claim."""
        with submission.lock:
            job, queued = next(reversed(submission.running.values()), None), len(submission.queued)
        if (
            job
            and job.attempt
            and len(submission.jobs) > 1
            and self._shown_queued.get(job.id) != queued
        ):
            # A record counts its own job among the queued ones.
            sweep = Sweep(submission.id, queued + 1)
            with contextlib.suppress(OSError), Folder(job.attempt.claims_folder) as folder:
                if change_claim(folder, job.id, LOCK_PATIENCE, sweep=sweep):
                    self._shown_queued[job.id] = queued

    def note_queued(self, job: Job, sweep: Sweep | None) -> None:
        if sweep:
            self._shown_queued[job.id] = sweep.queued - 1


def _has_supervisor(attempt: Attempt | None) -> bool:
    return bool(attempt and attempt.supervisor and _processes.is_running(attempt.supervisor))
