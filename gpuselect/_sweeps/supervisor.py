"""Following a running job to its end, and recording what became of it."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator

from gpuselect import _processes
from gpuselect._claims.acquire import LOCK_PATIENCE
from gpuselect._claims.claimant import Grant
from gpuselect._claims.commit import change_claim
from gpuselect._claims.job_processes import CANCEL_GRACE, JobIdentity, end_processes
from gpuselect._claims.peak import PeakMeter
from gpuselect._config import load_usable_settings
from gpuselect._devices.backend import Backend, find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._jobs.enforcer import Enforcer
from gpuselect._jobs.watch import KeptFiles, watch_claim
from gpuselect._messages import say
from gpuselect._records import ClaimRecord, Sweep
from gpuselect._settings import Settings
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_pause_note
from gpuselect._store.scan import read_claim
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.file_size import file_size_obstacle
from gpuselect._sweeps.job import Attempt, Job
from gpuselect._sweeps.measuring import Measuring
from gpuselect._sweeps.messages import messages_to, report_if_bug
from gpuselect._sweeps.outcome import Evidence, decide
from gpuselect._sweeps.start import Started
from gpuselect._sweeps.submission import Submission
from gpuselect._units import format_size

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_AFTER_TROUBLE = 5.0


class Supervisors:
    """A thread for each running job of one dispatcher."""

    def __init__(self, nudge: Callable[[], None]) -> None:
        self._nudge = nudge
        self._lock = threading.Lock()
        self._by_job: dict[str, _Supervisor] = {}
        self._starting: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._by_job or self._starting)

    @contextlib.contextmanager
    def starting(self, job: Job) -> Iterator[None]:
        """In this block, the job is not mistaken for one that an earlier dispatcher left."""
        with self._lock:
            self._starting.add(job.id)
        try:
            yield
        finally:
            with self._lock:
                self._starting.discard(job.id)

    def add(self, submission: Submission, job: Job, settings: Settings, started: Started) -> None:
        with self._lock:
            self._begin(_Supervisor(submission, job, self._nudge, settings, started))

    def look_after(self, submission: Submission) -> None:
        """Take over the running jobs that have no thread, and settle those that are long over."""
        with self._lock, submission.lock:
            known = self._by_job.keys() | self._starting
            left = [job for job in submission.running.values() if job.id not in known]
            adopted = [_Supervisor(submission, job, self._nudge) for job in left]
            for supervisor in (*self._by_job.values(), *adopted):
                self._begin(supervisor)
        # The command that started this dispatcher is about to show these jobs' states.
        for supervisor in adopted:
            supervisor.has_looked.wait(1.0)

    def waits_for(self, pid: int) -> bool:
        with self._lock:
            attempts = [each.attempt for each in self._by_job.values() if each.started]
        return any(pid in (each.shell.pid, each.process.pid) for each in attempts)

    def show_queued(self, submission: Submission) -> None:
        """While a sweep is not in the queue, `status` counts its jobs from its latest claim."""
        with submission.lock:
            job, queued = next(reversed(submission.running.values()), None), len(submission.queued)
        supervisor = self._by_job.get(job.id) if job and len(submission.jobs) > 1 else None
        if supervisor and supervisor.shown_queued != queued:
            # A record counts its own job among the queued ones.
            sweep = Sweep(submission.id, queued + 1)
            with contextlib.suppress(OSError), Folder(supervisor.attempt.claims_folder) as folder:
                if change_claim(folder, supervisor.job.id, LOCK_PATIENCE, sweep=sweep):
                    supervisor.shown_queued = queued

    def _begin(self, supervisor: "_Supervisor") -> None:
        self._by_job[supervisor.job.id] = supervisor
        # At the limit of processes there is no new thread, and `look_after` tries again later.
        with contextlib.suppress(RuntimeError):
            if not supervisor.has_thread:
                threading.Thread(target=self._run, args=[supervisor], daemon=True).start()
                supervisor.has_thread = True

    def _run(self, supervisor: "_Supervisor") -> None:
        try:
            with messages_to(supervisor.submission.log(supervisor.job)):
                supervisor.run()
        except Exception as error:
            # The job is still "running" in the journal, so a new thread will take it over.
            report_if_bug(error)
            supervisor.has_looked.set()
            if os.path.exists(supervisor.submission.journal):
                time.sleep(_SECONDS_AFTER_TROUBLE)
        supervisor.has_looked.set()
        with self._lock:
            # The job's next attempt may have begun already.
            if self._by_job.get(supervisor.job.id) is supervisor:
                del self._by_job[supervisor.job.id]
        self._nudge()


class _Supervisor:
    """`started` is None for a job that an earlier dispatcher started."""

    def __init__(
        self,
        submission: Submission,
        job: Job,
        nudge: Callable[[], None],
        settings: Settings | None = None,
        started: Started | None = None,
    ) -> None:
        assert job.attempt
        self.submission = submission
        self.job = job
        self.attempt: Attempt = job.attempt
        self.started = started
        self.has_thread = False
        self.has_looked = threading.Event()
        # How many of its sweep's jobs its claim shows as queued, if that is known.
        sweep = started.grant.record.sweep if started else None
        self.shown_queued = sweep.queued - 1 if sweep else None
        self._nudge = nudge
        self._settings = settings
        self._measuring: Measuring | None = None
        self._enforcer: Enforcer | None = None
        self._restore_has_failed = False
        self._is_synced = False
        self._kill_at: float | None = None

    def run(self) -> None:
        has_rebooted = not self.attempt.process.space.startswith(_processes.boot_id())
        status = None
        try:
            if self.started:
                self._watch_from_start(self.started.grant)
            elif not has_rebooted:
                self._watch_again()
        except Exception as error:
            # Whatever keeps the job from being watched must not keep its end from being recorded.
            if _processes.is_running(self.attempt.process):
                raise
            report_if_bug(error)
        # A job goes on if its claim is released.
        while _processes.is_running(self.attempt.process) or self._shell_is_still_recording():
            self.has_looked.set()
            time.sleep(min(self._keep_up(), 0.05))
        if self.started:
            status = self.started.shell.wait()
        self.submission.refresh()
        if self.attempt.exit_status is not None:
            status = self.attempt.exit_status
        self._record_end(status, has_rebooted)

    def _shell_is_still_recording(self) -> bool:
        return not self.started and bool(_processes.is_running(self.attempt.shell))

    def _watch_from_start(self, grant: Grant) -> None:
        # From here on only the job holds the record's lock, so that shows whether it lasts.
        kept = KeptFiles(grant.files.marked(), grant.files.hand_over())
        with contextlib.closing(grant.files):
            self._watch(grant.record, grant.files.folder, kept, grant.gpus, grant.machine.backend)

    def _watch_again(self) -> None:
        with contextlib.suppress(FileNotFoundError), Folder(self.attempt.claims_folder) as folder:
            records = (
                read_claim(folder, self.job.id, each) for each in (names.CLAIM, names.PAUSED)
            )
            claim = next((record for record, _ in records if record), None)
            if claim is None or claim.process != self.attempt.process:
                return
            # Notices about the site and the machine are not part of this job's output.
            with messages_to(None):
                settings = self._settings = load_usable_settings()
                backend = find_backend(self.submission.order.request["backend"], settings.machine)
                gpus = [gpu for gpu in backend.read().gpus if gpu.uuid in claim.gpus]
            self._watch(claim, folder, KeptFiles(), gpus, backend)

    def _watch(
        self, claim: ClaimRecord, folder: Folder, kept: KeptFiles, gpus: list[Gpu], backend: Backend
    ) -> None:
        assert self._settings
        meter = PeakMeter(claim, gpus, backend)
        enforcer = self._enforcer = Enforcer(claim, folder, meter, self._settings, say)
        grant = self.started.grant if self.started else None
        measuring = self._measuring = Measuring(self.submission, self.job, meter, backend, grant)

        def look() -> float:
            self.has_looked.set()
            # A full disk under the journal must not end the watching.
            with contextlib.suppress(OSError):
                if measuring.look(folder, claim):
                    self._nudge()
            note = read_pause_note(folder, claim)
            if note and note.step == "failed":
                self._restore_has_failed = True
                enforcer.end_job("this job cannot be resumed, so it will be run again", grace=0)
            return self._keep_up()

        meter.start(folder=folder)
        try:
            last_look = functools.partial(measuring.read_need, folder, claim)
            watch_claim(claim, folder, kept, meter, [enforcer.check, look], on_exit=last_look)
        finally:
            meter.stop()
        enforcer.finish()

    def _keep_up(self) -> float:
        """What has to be done whether or not the job still has its claim."""
        if not self._is_synced and time.time() - self.attempt.started > 0.05:
            # After a power cut, a job whose start was not on the disk would be run a second time.
            self._is_synced = True
            with contextlib.suppress(OSError):
                self.submission.sync()
        if self.job.is_being_cancelled:
            # `cancel` does the killing, unless it is itself interrupted.
            self._kill_at = self._kill_at or time.monotonic() + CANCEL_GRACE + 2
            if time.monotonic() > self._kill_at:
                holders = frozenset([self.attempt.process])
                end_processes([JobIdentity(os.geteuid(), frozenset([self.job.id]), holders)], 0)
        return _SECONDS_BETWEEN_LOOKS if self._is_synced else 0.06

    def _record_end(self, status: int | None, has_rebooted: bool) -> None:
        job, attempt = self.job, self.attempt
        breach = self._enforcer.breach if self._enforcer else None
        measuring = self._measuring or Measuring(self.submission, job)
        has_failed = bool(status or breach) and breach != "time"
        evidence = Evidence(
            status,
            has_rebooted,
            "failed restore" if self._restore_has_failed else breach,
            has_failed and measuring.needs_more_memory(was_ended_for_it=breach == "budget"),
            job.false_starts,
        )
        outcome = decide(attempt, evidence, self.submission.order.retries - job.failures)
        if outcome.rerun == "more memory" and not job.is_being_cancelled:
            budget = format_size(attempt.budget)
            say(f"this job ran out of GPU memory with {budget}, so it will be run again with more")
        while True:
            try:
                record_deferred_cancellation(self.submission)
                self.submission.record_of(
                    job, attempt, "end", outcome=outcome, peak=measuring.peak(), need=measuring.need
                )
                return
            except OSError:
                if not os.path.exists(self.submission.journal) or file_size_obstacle(
                    self.submission
                ):
                    raise
                # On a full disk the shell could not record the status either. Only we know it.
                self.has_looked.set()
                time.sleep(_SECONDS_BETWEEN_LOOKS)
