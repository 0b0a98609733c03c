"""The supervisor of a submitted job, which also clears up after the job and records its outcome."""

import contextlib
from collections.abc import Callable, Sequence

from gpuselect import _processes
from gpuselect._claims.job_processes import Membership, processes_of
from gpuselect._config import load_usable_settings
from gpuselect._devices.backend import Backend, find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._messages import say
from gpuselect._records import ClaimRecord, Command, Process
from gpuselect._settings import Settings
from gpuselect._store.claim_files import is_bell_held
from gpuselect._store.folder import Folder
from gpuselect._store.scan import read_record
from gpuselect._supervisor.ending import CANCEL_GRACE, as_job, end_jobs
from gpuselect._supervisor.limits import Breach
from gpuselect._supervisor.loop import KeptFiles, Supervisor
from gpuselect._sweeps.attempts import RunningAttempt
from gpuselect._sweeps.messages import messages_to, report_if_bug
from gpuselect._sweeps.no_gpu import NoGpuSupervisor


class JobSupervisor(Supervisor):
    """`unlock` closes its copy of the claim's lock, which keeps the next job off until then."""

    def __init__(
        self,
        attempt: RunningAttempt,
        claim: ClaimRecord,
        folder: Folder,
        kept: KeptFiles,
        gpus: Sequence[Gpu],
        backend: Backend,
        settings: Settings,
        unlock: Callable[[], None] = lambda: None,
    ) -> None:
        log = attempt.submission.log(attempt.job)

        def tell(message: str) -> None:
            # The thread that samples the job has something to say too.
            with messages_to(log):
                say(message)

        super().__init__(claim, folder, kept, gpus, backend, settings, tell)
        self.may_requeue = attempt.submission.order.requeue
        self._attempt = attempt
        self._unlock = unlock
        attempt.measuring.follow(self.meter, backend)

    def look(self) -> float:
        seconds = min(self._attempt.keep_up(), super().look())
        seconds = min(seconds, self._attempt.measuring.seconds_to_next_look())
        # A full disk under the journal must not end the watching.
        with contextlib.suppress(OSError):
            if self._attempt.measuring.look(self.folder, self.claim):
                self._attempt.tell_dispatcher()
        if self.claim.pause and self.claim.pause.step == "failed" and not self.breach:
            message = "this job cannot be resumed, so it will be run again"
            self.end(Breach("failed restore", message, grace=0))
        elif self._attempt.stored.ended_for == "preempted" and not self.breach:
            self.end(Breach("preempted", "this job is still making room for another"))
        return seconds

    def end(self, breach: Breach) -> None:
        # A command that has succeeded stays so, if all that is left of it is off the GPU.
        if self._attempt.runs() or self.meter.latest or breach.kind == "trespass":
            breach = self._attempt.note_ending(breach)
        super().end(breach)

    def end_reason(self) -> str:
        status = self._attempt.exit_status()
        return f"failed with exit status {status}" if status else super().end_reason()

    def after_exit(self) -> None:
        attempt = self._attempt
        attempt.measuring.read_need(self.folder, self.claim)
        # A job whose claim was released goes on.
        if not attempt.runs():
            attempt.wait()
            if attempt.may_have_left_processes():
                # After a success, children that keep the claim's files open are the job at work.
                if attempt.exit_status() != 0:
                    self._end_leftovers()
                self.watch_while(lambda: is_bell_held(self.folder, self.claim.id))
                self._end_leftovers()
        self._unlock()

    def keep_for_leftovers(self) -> None:
        """`after_exit` has ended them."""

    def _end_leftovers(self) -> None:
        """End what the job has left on the GPU."""
        attempt = self._attempt
        if not (left := self._leftovers(has_succeeded=attempt.exit_status() == 0)):
            return
        if attempt.job.is_being_cancelled:
            # They have had their signal from `cancel`, and may be saving their work.
            self.watch_while(lambda: any(map(_processes.is_running, left)), left)
        else:
            pids = ", ".join(str(each.pid) for each in left[:10])
            say(f"this job is over, so what it left on the GPU is being ended (pid {pids})")
            end_jobs(list(map(as_job, left)), CANCEL_GRACE)

    def _leftovers(self, has_succeeded: bool) -> list[Process]:
        if not self.backend.is_real:
            return []
        self.meter.sample()
        # A command with a claim of its own is another job. So is any such process, after a success.
        others = self.other_claims()
        inner = [each for each in others if self.claim.id in each.outer]
        own = Membership(c for c in inner if has_succeeded or isinstance(c.holder, Command))
        processes = (p for p in processes_of(self.claim, inner) if not own.claims_of(p.pid))
        if self.meter.latest is None:
            # The driver does not say whose memory is whose, as in some containers.
            return [each for each in processes if _processes.has_loaded_cuda(each.pid)]
        return [each for each in processes if each.pid in self.meter.pids()]


def supervise(
    attempt: RunningAttempt, supervisor: Callable[[], JobSupervisor | NoGpuSupervisor | None]
) -> None:
    """Follow a running job to its end, and record what became of it."""
    try:
        if found := supervisor():
            found.run()
    except Exception as error:
        # Whatever keeps the job from being watched must not keep its end from being recorded.
        report_if_bug(error)
        if attempt.runs():
            return
    attempt.wait()
    attempt.record_end()


def adopt(attempt: RunningAttempt) -> JobSupervisor | NoGpuSupervisor | None:
    """For a job whose supervisor was killed, or that release 0.2 started."""
    if not attempt.submission.order.needs_gpus:
        return NoGpuSupervisor(attempt)
    stored, request = attempt.stored, attempt.submission.order.request
    with contextlib.suppress(FileNotFoundError):
        folder = Folder(stored.claims_folder)
        claim = read_record(folder, attempt.job.id)[0]
        if claim is None or claim.process != stored.process:
            return None
        if stored.is_unlimited:
            # Release 0.2 gave the job that it measured a budget, which was not meant to bind it.
            claim = claim._replace(budgets=None)
        # Notices about the site and the machine are not part of this job's output.
        with messages_to(None):
            settings = load_usable_settings()
            backend = find_backend(request["backend"], settings.machine)
            gpus = backend.read().gpus
        supervisor = JobSupervisor(attempt, claim, folder, KeptFiles(), gpus, backend, settings)
        if claim.preemptible:
            supervisor.offer_to_pause()
        return supervisor
    return None
