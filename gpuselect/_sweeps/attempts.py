"""One running attempt of a submitted job, as its supervisor follows it in the journal."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterable

from gpuselect._base import proc
from gpuselect._base.messages import say
from gpuselect._base.records import ClaimRecord, Ending, Process
from gpuselect._base.units import format_size
from gpuselect._claims.granting import change_claim
from gpuselect._claims.job_processes import processes_of
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.backend import Backend
from gpuselect._mps.control import shows_shared_fault
from gpuselect._mps.server import log_path
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_need
from gpuselect._supervisor.ending import CANCEL_GRACE, end_jobs
from gpuselect._sweeps.context import file_size_obstacle
from gpuselect._sweeps.failures import last_error, last_output
from gpuselect._sweeps.job import Attempt, Evidence, Job, Order, decide
from gpuselect._sweeps.journal import Submission, record_deferred_cancellation
from gpuselect._sweeps.lessons import MOST_BUDGETS, HostMeter, HostUse, Settling, ran_out_of_memory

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
        return bool(proc.is_running(self.stored.process))

    def wait(self) -> None:
        """Wait for the job's process, and for the parent shell to record its exit status."""
        nap = 0.0002
        while self.runs() or proc.is_running(self.stored.shell):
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
        return proc.descendants(os.getpid()) if self._is_own else None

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
        if proc.is_stopped(self.stored.shell) and not self.runs():
            # It was stopped together with the job, and would hold the claim for ever.
            proc.send_signal(self.stored.shell, signal.SIGCONT)
        if self.job.is_being_cancelled and self._is_left_by_cancel():
            end_jobs([self.stored.as_claim(self.job.id, os.geteuid())], CANCEL_GRACE)
        return _SECONDS_BETWEEN_LOOKS if self._is_synced else _SECONDS_BEFORE_SYNC

    def _is_left_by_cancel(self) -> bool:
        self._cancelled_at = self._cancelled_at or time.monotonic()
        canceller = self.stored.canceller
        is_gone = canceller is not None and proc.is_running(canceller) is False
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
        may_lack_memory = has_failed or is_over_budget
        evidence = Evidence(
            status,
            not self.stored.process.space.startswith(proc.boot_id()),
            may_lack_memory and measuring.needs_more_memory(status, is_over_budget),
            job.false_starts,
            submission.order.requeue,
            has_failed and measuring.was_taken_down(status),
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
                    host=measuring.host.use,
                )
                return self.tell_dispatcher()
            except OSError:
                if not os.path.exists(submission.journal) or file_size_obstacle(submission):
                    return None
                time.sleep(_SECONDS_BETWEEN_LOOKS)


def _as_in_shell(status: int) -> int:
    """Python gives a signal as a negative number."""
    return status if status >= 0 else 128 - status


# Recording a running job's peak memory, and acting on it for `--memory auto`.

_NOTABLE_GROWTH = 0.02
_SECONDS_BETWEEN_MEASUREMENTS = 0.1


class Measuring:
    def __init__(self, submission: Submission, job: Job) -> None:
        assert job.attempt
        self._submission = submission
        self._job = job
        self._attempt = job.attempt
        # There is no meter for a job that ended unwatched.
        self._meter: PeakMeter | None = None
        self._can_be_measured = False
        self._settling = Settling(time.monotonic())
        self._has_settled = False
        # A job that had to be given a whole GPU is not asked to share it after all.
        self._may_be_joined = job.attempt.budget is None and not job.outgrown
        # The files to which the job's processes were seen to send their stderr.
        self._error_files: set[str] = set()
        self._next_search = 0.0
        self.host = HostMeter()
        # The most memory that the job has asked for itself.
        self.need = 0

    def follow(self, meter: PeakMeter, backend: Backend) -> None:
        self._meter, self._can_be_measured = meter, backend.is_real

    def peak(self) -> int | None:
        peaks = (self._attempt.peak, self._meter.peak if self._meter else None)
        return max((each for each in peaks if each is not None), default=None)

    def read_need(self, folder: Folder, claim: ClaimRecord) -> bool:
        """Returns whether the job has asked for more than before."""
        before = self.need
        if self._attempt.is_measured:
            with contextlib.suppress(OSError):
                self.need = max(before, read_need(folder, claim))
        return self.need > before

    def look(self, folder: Folder, claim: ClaimRecord) -> bool:
        """Returns whether there is news, which may change the budgets of queued jobs."""
        attempt, peak = self._attempt, self.peak()
        is_news = self.read_need(folder, claim)
        is_news |= (peak or 0) > (attempt.peak or 0) * (1 + _NOTABLE_GROWTH)
        if attempt.is_measured or attempt.is_under_mps:
            self._look_at_processes(claim)
        is_settled = False
        if attempt.is_measured:
            known = self._submission.host_use.memory
            is_news |= self._has_settled and self.host.use.memory > known * (1 + _NOTABLE_GROWTH)
            utilization = self._meter.utilization if self._meter else 0
            is_settled = self._settling.has_settled(peak, time.monotonic(), utilization)
            if (is_settled or not self._can_be_measured) and not self._has_settled:
                self._has_settled = is_news = True
            elif is_settled and peak and not self._submission.peaks.has_settled_figure:
                # It was idle for so long that it counted as settled, and has now shown its use.
                is_news = True
        if is_news and not file_size_obstacle(self._submission):
            settled = is_settled or (self._has_settled and not peak)
            # While a job starts, it takes the processors for other things than its work.
            host = self.host.use if self._has_settled else HostUse(self.host.use.memory)
            self._submission.record_of(
                self._job, attempt, "memory", peak=peak, settled=settled, need=self.need, host=host
            )
        if self._has_settled and self._may_be_joined and peak:
            is_news |= self._let_sweep_join(folder, peak)
        return is_news

    def seconds_to_next_look(self) -> float:
        """The whole sweep may be waiting for this job to settle."""
        is_awaited = self._attempt.is_measured and self._may_be_joined and not self._has_settled
        return _SECONDS_BETWEEN_MEASUREMENTS if is_awaited else math.inf

    def _last_errors(self) -> str:
        """The last error in the job's log, and in each other file that had its stderr."""
        log = self._submission.log(self._job)
        starts = dict.fromkeys(self._error_files, 0) | {log: self._attempt.log_offset}
        return "\n".join(last_error(last_output(path, start)) for path, start in starts.items())

    def was_taken_down(self, exit_status: int | None) -> bool:
        """Call it for a job that has failed. The one that was killed is not run again."""
        is_bystander = self._attempt.is_under_mps and exit_status not in _KILLED
        return is_bystander and shows_shared_fault(self._last_errors())

    def needs_more_memory(self, exit_status: int | None, was_ended_for_it: bool) -> bool:
        """Call it for a job that has failed."""
        budget = self._attempt.budget
        if not self._attempt.is_measured or budget is None:
            return False
        # Inside another claim, even a "whole GPU" has that claim's budget.
        if len(self._job.outgrown) >= MOST_BUDGETS:
            return False
        # A job that is not held to its budget does not fail by reaching it.
        peak = None if self._attempt.is_unlimited else self.peak()
        if was_ended_for_it or (self.need > budget and not self._attempt.is_unlimited):
            return True
        # SIGKILL is how the kernel answers a lack of host memory.
        is_killed = exit_status == 128 + signal.SIGKILL
        return not is_killed and ran_out_of_memory(self._last_errors(), peak, budget)

    def _let_sweep_join(self, folder: Folder, peak: int) -> bool:
        """Let the sweep's other jobs share the GPUs of this one. Returns whether they now can.

        Nothing stops this job from growing, so to everyone else its claim stays exclusive.
        """
        budget = self._submission.peaks.budget() if self._submission.queued else None
        if budget is None or not change_claim(folder, self._job.id, sweep_budget=budget):
            return False
        self._submission.record_of(
            self._job, self._attempt, "memory", peak=peak, settled=True, budget=budget
        )
        self._may_be_joined = False
        return True

    def _look_at_processes(self, claim: ClaimRecord) -> None:
        if time.monotonic() >= self._next_search:
            self._next_search = time.monotonic() + (time.time() - self._attempt.started) / 20
            processes = processes_of(claim)
            if self._attempt.is_measured:
                self.host.sample(processes)
            # A line such as `python train.py > run.txt 2>&1` leaves nothing in the job's log.
            targets = (proc.link(each.pid, "fd/2") for each in processes)
            self._error_files.update(filter(os.path.isfile, targets))


# What a private MPS server means for a sweep, whose jobs can take each other down.

# A job that was taken down this often runs without MPS. No neighbour can reach it there, and if
# the fault was its own, it harms no neighbour again.
_MOST_TIMES_TAKEN_DOWN = 2
_KILLED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)


def uses_mps(order: Order, job: Job) -> bool:
    return order.mps and job.times_taken_down < _MOST_TIMES_TAKEN_DOWN


def mps_group(submission: Submission) -> str:
    """On another host, each job of a sweep is a submission of its own."""
    return submission.order.job_variables.get("GPUSELECT_SWEEP", submission.id)


def taken_down_message(submission: Submission, job: Job) -> str:
    is_last = job.times_taken_down + 1 == _MOST_TIMES_TAKEN_DOWN
    return (
        "this job failed with a fault of its MPS server, as when a job beside it is killed; it "
        f"will be run again{' without MPS' * is_last}, which uses up no retry; the server's "
        f"log is {log_path(mps_group(submission))}"
    )
