"""One running attempt of a submitted job, as its supervisor follows it in the journal."""

import contextlib
import os
import time

from gpuselect import _processes
from gpuselect._messages import say
from gpuselect._supervisor.ending import CANCEL_GRACE, end_jobs
from gpuselect._supervisor.limits import Breach
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.file_size import file_size_obstacle
from gpuselect._sweeps.job import Attempt, Job
from gpuselect._sweeps.measuring import Measuring
from gpuselect._sweeps.mps import taken_down_message, was_taken_down
from gpuselect._sweeps.outcome import Evidence, decide
from gpuselect._sweeps.submission import Submission
from gpuselect._units import format_size

_SECONDS_BETWEEN_LOOKS = 0.5
# A job that ends sooner than this is not worth a write to the disk.
_SECONDS_BEFORE_SYNC = 0.05


class RunningAttempt:
    """`dispatcher` is a pipe to the dispatcher. `is_own` means that this process started it."""

    def __init__(self, submission: Submission, job: Job, dispatcher: int, is_own: bool) -> None:
        assert job.attempt
        self.submission = submission
        self.job = job
        self.stored: Attempt = job.attempt
        self.measuring = Measuring(submission, job)
        self._dispatcher = dispatcher
        self._is_own = is_own
        # By PID, the exit statuses of the job and its parent shell, if this process reaped them.
        self._statuses: dict[int, int] = {}
        self._is_synced = False
        self._kill_at: float | None = None

    def runs(self) -> bool:
        return bool(_processes.is_running(self.stored.process))

    def wait(self) -> None:
        """Wait for the job's process, and for the parent shell to record its exit status."""
        nap = 0.0002
        while self.runs() or _processes.is_running(self.stored.shell):
            time.sleep(min(self.keep_up(), nap := min(2 * nap, 0.05)))
        self.keep_up()

    def exit_status(self) -> int | None:
        """On a full disk, or if the parent shell was killed, the journal does not have it."""
        if self.stored.exit_status is not None:
            return self.stored.exit_status
        if (status := self._statuses.get(self.stored.shell.pid, -1)) >= 0:
            return status
        own = self._statuses.get(self.stored.process.pid)
        return own if own is None or own >= 0 else 128 - own

    def may_have_left_processes(self) -> bool:
        """The supervisor that started a job is given all its orphans."""
        return self._reap() or not self._is_own

    def keep_up(self) -> float:
        """What is due whether or not the job has its claim. Returns the seconds until more is."""
        self._reap()
        with contextlib.suppress(OSError):
            self.submission.refresh()
            if not self._is_synced and time.time() - self.stored.started > _SECONDS_BEFORE_SYNC:
                # After a power cut, a job whose start was not on the disk would be run again.
                self._is_synced = True
                self.submission.sync()
        if self.job.is_being_cancelled:
            # `cancel` does the killing, unless it is itself interrupted.
            self._kill_at = self._kill_at or time.monotonic() + CANCEL_GRACE + 2
            if time.monotonic() > self._kill_at:
                end_jobs([self.stored.as_claim(self.job.id, os.geteuid())], grace=0)
        return _SECONDS_BETWEEN_LOOKS if self._is_synced else _SECONDS_BEFORE_SYNC

    def _reap(self) -> bool:
        """Returns whether this process still has children."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in (self.stored.shell.pid, self.stored.process.pid):
                    self._statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def note_ending(self, breach: Breach) -> Breach:
        """Record why the job is about to be ended. Returns the breach as the job is to be told.

        A job that saves its work exits with 0, and a later supervisor must not take it for done.
        """
        self.stored.ended_for = breach.kind
        with contextlib.suppress(OSError):
            self.submission.record_of(self.job, self.stored, "ending", cause=breach.kind)
        if breach.kind == "time" and self.submission.order.requeue:
            cause = breach.message.rpartition("; ")[0]
            return breach._replace(message=f"{cause}; it is then queued again")
        return breach

    def tell_dispatcher(self) -> None:
        """Have it read the journal. If it was killed, the next one looks by itself."""
        with contextlib.suppress(OSError):
            os.write(self._dispatcher, b"\n")

    def record_end(self) -> None:
        job, submission, measuring = self.job, self.submission, self.measuring
        status = self.exit_status()
        ended_for = self.stored.ended_for
        has_failed = bool(status or ended_for) and ended_for not in (
            "time",
            "preempted",
            "trespass",
        )
        may_be_taken_down = self.stored.is_under_mps and bool(status) and not ended_for
        evidence = Evidence(
            status,
            not self.stored.process.space.startswith(_processes.boot_id()),
            ended_for,
            has_failed and measuring.needs_more_memory(was_ended_for_it=ended_for == "budget"),
            job.false_starts,
            submission.order.requeue,
            may_be_taken_down and was_taken_down(status, measuring.last_output()),
        )
        outcome = decide(self.stored, evidence, submission.order.retries - job.failures)
        if outcome.rerun == "more memory" and not job.is_being_cancelled:
            budget = format_size(self.stored.budget)
            say(f"this job ran out of GPU memory with {budget}, so it will be run again with more")
        elif outcome.rerun == "taken down" and not job.is_being_cancelled:
            say(taken_down_message(job))
        while True:
            try:
                record_deferred_cancellation(submission)
                submission.record_of(
                    job,
                    self.stored,
                    "end",
                    outcome=outcome,
                    peak=measuring.peak(),
                    need=measuring.need,
                    host=measuring.host_use(),
                )
                return self.tell_dispatcher()
            except OSError:
                if not os.path.exists(submission.journal) or file_size_obstacle(submission):
                    return None
                time.sleep(_SECONDS_BETWEEN_LOOKS)
