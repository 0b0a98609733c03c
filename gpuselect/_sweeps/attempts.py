"""One running attempt of a submitted job, as its supervisor follows it in the journal."""

import contextlib
import os
import signal
import time
from collections.abc import Iterable

from gpuselect import _processes
from gpuselect._messages import say
from gpuselect._records import Ending, Process
from gpuselect._supervisor.ending import CANCEL_GRACE, end_jobs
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
# A `cancel` that has not ended its job after this long has been stopped or interrupted.
_SECONDS_FOR_CANCEL = 3 * CANCEL_GRACE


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
        # By PID, the exit statuses of the job, its parent shell and the processes that are judged,
        # if this process reaped them.
        self._statuses: dict[int, int] = {}
        self._judged: set[int] = set()
        self._is_synced = False
        self._cancelled_at: float | None = None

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
        return None if own is None else _as_in_shell(own)

    def judge(self, processes: Iterable[Process]) -> None:
        """From now on, the job fails if one of these orphans does."""
        self._judged.update(each.pid for each in processes)

    def final_status(self) -> int | None:
        """That of its command, or after a success that of a judged process which has failed."""
        status = self.exit_status()
        failures = filter(None, map(self._statuses.get, self._judged))
        return _as_in_shell(next(failures, 0)) if status == 0 else status

    def own_pids(self) -> list[int] | None:
        """A search of all processes by each of many supervisors would hold up the machine."""
        return _processes.descendants(os.getpid()) if self._is_own else None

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
        if _processes.is_stopped(self.stored.shell) and not self.runs():
            # It was stopped together with the job, and would hold the claim for ever.
            _processes.send_signal(self.stored.shell, signal.SIGCONT)
        if self.job.is_being_cancelled and self._is_left_by_cancel():
            end_jobs([self.stored.as_claim(self.job.id, os.geteuid())], CANCEL_GRACE)
        return _SECONDS_BETWEEN_LOOKS if self._is_synced else _SECONDS_BEFORE_SYNC

    def _is_left_by_cancel(self) -> bool:
        self._cancelled_at = self._cancelled_at or time.monotonic()
        canceller = self.stored.canceller
        is_gone = canceller is not None and _processes.is_running(canceller) is False
        return is_gone or time.monotonic() > self._cancelled_at + _SECONDS_FOR_CANCEL

    def _reap(self) -> bool:
        """Returns whether this process still has children."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in (self.stored.shell.pid, self.stored.process.pid, *self._judged):
                    self._statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def note_ending(self, ending: Ending) -> None:
        """Copy the mark into the journal, where it outlasts the claim and this process."""
        ending, known = ending._replace(untold=None), self.stored.ending
        # The end of the whole job counts for more than the end of a claim inside it.
        if known is None or (known.through and not ending.through):
            self.stored.ending = ending
            with contextlib.suppress(OSError):
                fields = {"cause": ending.cause, "reason": ending.reason, "through": ending.through}
                self.submission.record_of(self.job, self.stored, "ending", **fields)

    def tell_dispatcher(self) -> None:
        """Have it read the journal. If it was killed, the next one looks by itself."""
        with contextlib.suppress(OSError):
            os.write(self._dispatcher, b"\n")

    def record_end(self) -> None:
        job, submission, measuring = self.job, self.submission, self.measuring
        status, ending = self.final_status(), self.stored.ending
        is_over_budget = ending is not None and ending.cause == "budget"
        has_failed = bool(status) and not ending
        evidence = Evidence(
            status,
            not self.stored.process.space.startswith(_processes.boot_id()),
            (has_failed or is_over_budget) and measuring.needs_more_memory(status, is_over_budget),
            job.false_starts,
            submission.order.requeue,
            has_failed
            and self.stored.is_under_mps
            and was_taken_down(status, measuring.last_errors()),
        )
        outcome = decide(self.stored, evidence, submission.order.retries - job.failures)
        if outcome.rerun == "more memory" and not job.is_being_cancelled:
            budget = format_size(self.stored.budget)
            say(f"this job ran out of GPU memory with {budget}, so it will be run again with more")
        elif outcome.rerun == "taken down" and not job.is_being_cancelled:
            say(taken_down_message(submission, job))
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


def _as_in_shell(status: int) -> int:
    """Python gives a signal as a negative number."""
    return status if status >= 0 else 128 - status
