"""Recording a running job's peak memory, and acting on it for `--memory auto`."""

import contextlib
import math
import os
import signal
import time

from gpuselect import _processes
from gpuselect._claims.commit import change_claim
from gpuselect._claims.job_processes import processes_of
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.backend import Backend
from gpuselect._records import ClaimRecord
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_need
from gpuselect._sweeps import auto_memory
from gpuselect._sweeps.error_lines import last_error, last_output
from gpuselect._sweeps.file_size import file_size_obstacle
from gpuselect._sweeps.host_use import HostMeter, HostUse
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.submission import Submission

_NOTABLE_GROWTH = 0.02
_SECONDS_BETWEEN_LOOKS = 0.1


class Measuring:
    def __init__(self, submission: Submission, job: Job) -> None:
        assert job.attempt
        self._submission = submission
        self._job = job
        self._attempt = job.attempt
        # There is no meter for a job that ended unwatched.
        self._meter: PeakMeter | None = None
        self._can_be_measured = False
        self._settling = auto_memory.Settling(time.monotonic())
        self._has_settled = False
        # A job that had to be given a whole GPU is not asked to share it after all.
        self._may_be_joined = job.attempt.budget is None and not job.outgrown
        # The files to which the job's processes were seen to send their stderr.
        self._error_files: set[str] = set()
        self._next_search = 0.0
        self._host = HostMeter()
        # The most memory that the job has asked for itself.
        self.need = 0

    def follow(self, meter: PeakMeter, backend: Backend) -> None:
        self._meter, self._can_be_measured = meter, backend.is_real

    def peak(self) -> int | None:
        peaks = (self._attempt.peak, self._meter.peak if self._meter else None)
        return max((each for each in peaks if each is not None), default=None)

    def host_use(self) -> HostUse:
        return self._host.use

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
        if attempt.is_measured:
            known = self._submission.host_use.memory
            is_news |= self._has_settled and self._host.use.memory > known * (1 + _NOTABLE_GROWTH)
            utilization = self._meter.utilization if self._meter else 0
            is_settled = self._settling.has_settled(peak, time.monotonic(), utilization)
            if (is_settled or not self._can_be_measured) and not self._has_settled:
                self._has_settled = is_news = True
            elif is_settled and peak and not self._submission.peaks.has_settled_figure:
                # It was idle for so long that it counted as settled, and has now shown its use.
                is_news = True
        else:
            is_settled = False
        if is_news and not file_size_obstacle(self._submission):
            settled = is_settled or (self._has_settled and not peak)
            # While a job starts, it takes the processors for other things than its work.
            host = self._host.use if self._has_settled else HostUse(self._host.use.memory)
            self._submission.record_of(
                self._job, attempt, "memory", peak=peak, settled=settled, need=self.need, host=host
            )
        if self._has_settled and self._may_be_joined and peak:
            is_news |= self._let_sweep_join(folder, peak)
        return is_news

    def seconds_to_next_look(self) -> float:
        """The whole sweep may be waiting for this job to settle."""
        is_awaited = self._attempt.is_measured and self._may_be_joined and not self._has_settled
        return _SECONDS_BETWEEN_LOOKS if is_awaited else math.inf

    def last_errors(self) -> str:
        """The last error in the job's log, and in each other file that had its stderr."""
        log = self._submission.log(self._job)
        starts = dict.fromkeys(self._error_files, 0) | {log: self._attempt.log_offset}
        return "\n".join(last_error(last_output(path, start)) for path, start in starts.items())

    def needs_more_memory(self, exit_status: int | None, was_ended_for_it: bool) -> bool:
        """Call it for a job that has failed."""
        budget = self._attempt.budget
        if not self._attempt.is_measured or budget is None:
            return False
        # Inside another claim, even a "whole GPU" has that claim's budget.
        if len(self._job.outgrown) >= auto_memory.MOST_BUDGETS:
            return False
        # A job that is not held to its budget does not fail by reaching it.
        peak = None if self._attempt.is_unlimited else self.peak()
        if was_ended_for_it or (self.need > budget and not self._attempt.is_unlimited):
            return True
        # SIGKILL is how the kernel answers a lack of host memory.
        is_killed = exit_status == 128 + signal.SIGKILL
        return not is_killed and auto_memory.ran_out_of_memory(self.last_errors(), peak, budget)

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
                self._host.sample(processes)
            # A line such as `python train.py > run.txt 2>&1` leaves nothing in the job's log.
            targets = (_processes.link(each.pid, "fd/2") for each in processes)
            self._error_files.update(filter(os.path.isfile, targets))
