"""The supervisor's part in pausing.

It pauses a preemptible job when the plan says so, and resumes it. It also keeps a job that was
paused by hand stopped, although `fg`, `bg` or `kill -CONT` continues it. A job that may be requeued
always makes room: where it cannot be paused, the supervisor ends it.
"""

import contextlib
import math
import time
from collections.abc import Callable

from gpuselect._base import proc
from gpuselect._base.errors import GpuSelectError, WithdrawnError
from gpuselect._base.features import preload
from gpuselect._base.records import Process, Waiter
from gpuselect._claims.wording import cannot_be_paused, name_holder
from gpuselect._pausing.job import (
    BusyError,
    CannotPauseError,
    JobEndedError,
    PausableJob,
    raise_busy,
    tmux_obstacle,
)
from gpuselect._pausing.safety import obstacle_at_start, survey
from gpuselect._pausing.steps import POLL_PERIOD, needs_attention, pause, resume, stop_again
from gpuselect._pausing.transfer import carry_on
from gpuselect._store import names
from gpuselect._store.folder import FolderLockedError
from gpuselect._store.waiters import Doorbell, Wakeup

# Seconds between checks: while the job runs, and while it is up to another process to resume it.
_NAP = 5.0
_SHORT_NAP = 0.25
# A job is restored only once nobody has asked for its GPUs for a while, the quiet time. That is as
# long as its pause took, within these bounds.
_LEAST_QUIET, _MOST_QUIET = 1.0, 60.0


class Keeper:
    def __init__(self, job: PausableJob, tell: Callable[[str], None], may_requeue: bool) -> None:
        # Whose waiter the job has to be ended for.
        self.in_the_way_of: str | None = None
        self._may_requeue = may_requeue
        self._job = job
        self._tell_job = tell
        self._last_told: str | None = None
        # Waiters ring this when the plan says that the job is to be paused.
        self._doorbell: Doorbell | None = None
        self._quiet_time = _LEAST_QUIET
        # By time.monotonic(): the next check, and until when no pause is tried after a refusal.
        self._next_check = 0.0
        self._refuses_until = 0.0
        # While the job is paused by hand, its processes that must stay stopped.
        self._stopped: list[Process] = []
        preload()

    def begin(self, is_in_use: bool) -> None:
        job = self._job
        with contextlib.suppress(JobEndedError), job.control():
            if any(each.preemptible and each.id in job.claim.outer for each in job.others):
                # It is paused together with that outer claim.
                return
            if job.note.keeper and proc.is_running(job.note.keeper) is not False:
                return
            obstacle = obstacle_at_start(job.claim, job.gpus, job.backend)
            # A notebook's kernel is never stopped, so tmux is no obstacle to it.
            if job.claim.preemptible:
                obstacle = obstacle or tmux_obstacle(job.claim.process)
            if not obstacle or self._may_requeue:
                job.write(keeper=proc.this_process(), is_in_use=is_in_use)
            elif not job.note.refusal:
                job.write(refusal=obstacle)
                self._tell(cannot_be_paused(obstacle))

    def put_back_files(self) -> bool:
        """Returns whether a cleaner had taken any."""
        with contextlib.suppress(OSError, FolderLockedError):
            return self._job.put_back_files()
        return False

    def doorbells(self) -> list[Doorbell]:
        return [self._doorbell] if self._doorbell else []

    def look(self, has_news: bool) -> float:
        """Returns the seconds until the next look."""
        job = self._job
        has_news |= bool(self._doorbell and self._doorbell.answer())
        if self._stopped and not has_news and not needs_attention(self._stopped):
            return POLL_PERIOD
        if has_news or time.monotonic() >= self._next_check:
            nap, self._stopped = math.inf, []
            try:
                if job.claim.id + names.PAUSE_NOTE in job.folder:
                    with job.control(raise_busy):
                        nap = self._check()
            except (BusyError, WithdrawnError, JobEndedError):
                nap = _SHORT_NAP
            except (GpuSelectError, OSError, ImportError) as error:
                self._tell(str(error))
                nap = _NAP
            self._next_check = time.monotonic() + nap
        return self._next_check - time.monotonic()

    def close(self) -> None:
        if self._doorbell:
            self._doorbell.remove(self._job.folder)
        if self._job.note.step:
            # The job's remaining processes cannot exit while they are stopped.
            carry_on(self._job.processes())

    def _check(self) -> float:
        """Pause or resume the job if that is due. Returns the seconds until the next check."""
        job, note = self._job, self._job.note
        if note.step == "failed":
            return _NAP
        if note.keeper and proc.is_running(note.keeper) is False:
            job.write(keeper=proc.this_process())
        if note.step and note.resumed_by == "owner" and job.is_set_aside:
            self._stopped = stop_again(job)
            return POLL_PERIOD
        if job.note.keeper != proc.this_process():
            return _SHORT_NAP if note.step else math.inf
        if note.step:
            # The keeper resumes only what it has paused itself, or what a killed process has left
            # halfway. A job of the second kind still holds its GPUs.
            if note.resumed_by != "keeper" and job.is_set_aside:
                return _SHORT_NAP
            resume(job, tell=lambda _: None, is_wanted_again=self._is_wanted_soon)
            self._tell("this job has resumed")
        self._listen()
        if note.is_in_use or time.monotonic() < self._refuses_until:
            return _NAP
        try:
            return self._pause_if_wanted()
        except CannotPauseError as error:
            if self._may_requeue:
                waiter = self._wanted_by()
                self.in_the_way_of = name_holder(waiter) if waiter else None
                return _NAP
            self._refuses_until = time.monotonic() + error.lasts
            if job.note.refusal != error.obstacle:
                if job.note.refusal is None:
                    self._tell(cannot_be_paused(error.obstacle))
                job.write(refusal=error.obstacle)
                job.tell_waiters()
            return _NAP
        finally:
            job.backend.close()

    def _pause_if_wanted(self) -> float:
        job = self._job
        waiter = self._wanted_by()
        if waiter is None:
            # Obstacles are looked for beforehand, so that no waiter counts on this job in vain.
            survey(job)
            if job.note.refusal:
                job.write(refusal=None)
                job.tell_waiters()
            return _NAP
        began = time.monotonic()
        pause(job, "keeper" if job.claim.preemptible else "cell")
        self._quiet_time = min(max(time.monotonic() - began, _LEAST_QUIET), _MOST_QUIET)
        then = "by itself" if job.claim.preemptible else "with its next cell"
        self._tell(f"this job is paused to make room for {name_holder(waiter)}; it resumes {then}")
        return 0.0

    def _wanted_by(self) -> Waiter | None:
        """The waiter for which the plan would pause this job now."""
        plan = self._job.read_plan()
        return plan.pauses.get(self._job.claim.id) if plan else None

    def _is_wanted_soon(self) -> bool:
        """Wait before restoring, so that a series of short ordinary jobs costs only one pause.

        The claim holds its GPUs meanwhile, which keeps other preemptible jobs off them.
        """
        deadline = time.monotonic() + self._quiet_time
        while True:
            self._listen()
            if self._wanted_by():
                return True
            if (left := deadline - time.monotonic()) <= 0:
                return False
            Wakeup().sleep(self._job.folder, [], left, doorbells=self.doorbells())

    def _listen(self) -> None:
        # A new one each time, because waiting in the queue replaces it by one of the same name.
        if self._doorbell:
            self._doorbell.close()
        self._doorbell = Doorbell(self._job.folder, self._job.claim.id + names.DOORBELL)

    def _tell(self, message: str) -> None:
        if message != self._last_told:
            self._last_told = message
            self._tell_job(message)
