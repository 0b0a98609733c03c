"""What the keeper does: it pauses one preemptible job when the plan says so, and resumes it."""

import contextlib
import os
import select
import time

from gpuselect import _processes
from gpuselect._claims.place import WithdrawnError
from gpuselect._claims.wording import cannot_be_paused, name_holder
from gpuselect._errors import GpuSelectError
from gpuselect._messages import printable
from gpuselect._pausing import stopping
from gpuselect._pausing.errors import BusyError, CannotPauseError, JobEndedError
from gpuselect._pausing.job import Job, raise_busy
from gpuselect._pausing.pause import pause
from gpuselect._pausing.resume import resume
from gpuselect._pausing.survey import survey
from gpuselect._preloading import preload
from gpuselect._records import Waiter
from gpuselect._store.wakeup import Doorbell, Wakeup

# Seconds between checks: while the job runs, and while it is up to another process to resume it.
_NAP = 5.0
_SHORT_NAP = 0.25
# A job is restored only once nobody has asked for its GPUs for a while, the quiet time. That is as
# long as its pause took, within these bounds.
_LEAST_QUIET, _MOST_QUIET = 1.0, 60.0


class Keeper:
    def __init__(self, job: Job, stderr: int | None) -> None:
        self._job = job
        # The job's stderr.
        self._stderr = stderr
        self._last_told: str | None = None
        self._wakeup = Wakeup()
        self._doorbell: Doorbell | None = None
        self._quiet_time = _LEAST_QUIET
        # After a refusal, no pause is tried until this moment of time.monotonic().
        self._refuses_until = 0.0

    def serve(self) -> None:
        """Returns when the claim has ended."""
        job = self._job
        while True:
            try:
                preload()
                with job.control(raise_busy):
                    nap = self._check()
            except JobEndedError:
                break
            except (BusyError, WithdrawnError):
                nap = _SHORT_NAP
            except (GpuSelectError, OSError, ImportError) as error:
                self._tell(str(error))
                nap = _NAP
            except Exception as error:
                self._tell(f"its keeper has failed ({error!r}); run `gpuselect doctor`")
                raise
            self._sleep(nap)
        if self._doorbell:
            self._doorbell.remove(job.folder)
        if job.note.step:
            # The job's remaining processes cannot exit while they are stopped.
            stopping.carry_on(job.processes())

    def _check(self) -> float:
        """Pause or resume the job if that is due. Returns the seconds until the next check."""
        job, note = self._job, self._job.note
        if note.step == "failed":
            return _NAP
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
            self._refuses_until = time.monotonic() + error.lasts
            if job.note.refusal != error.obstacle:
                if job.note.refusal is None:
                    self._tell(cannot_be_paused(error.obstacle))
                job.write(refusal=error.obstacle)
                job.tell_waiters()
            return _NAP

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
            self._sleep(left)

    def _listen(self) -> None:
        # A new one each time, because waiting in the queue replaces it by one of the same name.
        if self._doorbell:
            self._doorbell.close()
        self._doorbell = Doorbell(self._job.folder, self._job.claim.id)

    def _sleep(self, seconds: float) -> None:
        job, process = self._job, self._job.claim.process
        job.backend.close()
        if self._stderr is not None and not (process and _processes.is_running(process)):
            # Whoever reads the job's output waits until this is closed.
            os.close(self._stderr)
            self._stderr = None
        if self._doorbell and self._doorbell.answer():
            return
        processes = [process] if process else []
        self._wakeup.sleep(job.folder, [], seconds, processes=processes, doorbell=self._doorbell)

    def _tell(self, message: str) -> None:
        if self._stderr is None or message == self._last_told:
            return
        self._last_told = message
        poller = select.poll()
        poller.register(self._stderr, select.POLLOUT)
        # A full pipe must not keep the keeper from its work.
        if poller.poll(0):
            with contextlib.suppress(OSError):
                os.write(self._stderr, f"gpuselect: {printable(message)}\n".encode())
