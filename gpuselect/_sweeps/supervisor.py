"""The supervisor of a submitted job, which also clears up after the job and records its outcome."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence

from gpuselect._base import proc
from gpuselect._base.config import load_usable_settings
from gpuselect._base.messages import say
from gpuselect._base.records import KILL_DELAY, ClaimRecord, Ending, Process
from gpuselect._base.settings import Settings
from gpuselect._claims.job_processes import Membership, processes_of
from gpuselect._devices.backend import Backend, find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._store import names
from gpuselect._store.claim_files import is_bell_held, was_released
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_ending
from gpuselect._store.scan import read_record
from gpuselect._supervisor.ending import CANCEL_GRACE, end_processes
from gpuselect._supervisor.limits import Breach
from gpuselect._supervisor.loop import KeptFiles, Supervisor
from gpuselect._sweeps.attempts import RunningAttempt
from gpuselect._sweeps.failures import messages_to, report_if_bug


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
        self._leftovers = Leftovers(self, attempt)
        self._has_finished = False
        attempt.measuring.follow(self.meter, backend)

    def look(self) -> float:
        self._read_mark()
        seconds = min(self._attempt.keep_up(), super().look())
        seconds = min(seconds, self._attempt.measuring.seconds_to_next_look())
        # A full disk under the journal must not end the watching.
        with contextlib.suppress(OSError):
            if self._attempt.measuring.look(self.folder, self.claim):
                self._attempt.tell_dispatcher()
        ending = self._attempt.stored.ending
        if self.claim.pause and self.claim.pause.step == "failed" and not self.breach:
            message = "this job cannot be resumed, so it will be run again"
            self.end(Breach("failed restore", message, grace=0))
        elif ending and ending.cause == "preempted" and not self.breach:
            self.end(Breach("preempted", "this job is still making room for another"))
        return seconds

    def end(self, breach: Breach) -> None:
        # A job that has succeeded stays so, if all that is left of it is a daemon.
        if self._attempt.exit_status() == 0 and breach.kind != "trespass":
            self._has_finished = not self._leftovers.find()
        if breach.kind == "time" and self.may_requeue and not self._has_finished:
            breach = breach._replace(remedy="it is then queued again")
        super().end(breach)

    def after_mark(self, ending: Ending) -> None:
        if not self._has_finished:
            self._attempt.note_ending(ending)

    def end_reason(self) -> str:
        status = self._attempt.final_status()
        return f"failed with exit status {status}" if status else super().end_reason()

    def after_exit(self) -> None:
        attempt = self._attempt
        attempt.measuring.read_need(self.folder, self.claim)
        # A job whose claim was released goes on.
        if not attempt.runs():
            attempt.wait()
            if attempt.may_have_left_processes() and attempt.final_status() == 0:
                self._wait_for_leftovers()
            if attempt.may_have_left_processes() and attempt.final_status() != 0:
                self._end_leftovers()
        self._read_mark()
        self._unlock()

    def keep_for_leftovers(self) -> None:
        """`after_exit` has seen to them."""
        self._read_mark()

    def _read_mark(self) -> None:
        if (ending := read_ending(self.folder, self.claim)) and ending.cause:
            self.after_mark(ending)

    def _wait_for_leftovers(self) -> None:
        """The job goes on in what its command has started, as when that was only a launcher."""
        attempt, leftovers = self._attempt, self._leftovers
        tell_at = time.monotonic() + 2 * _SECONDS_WATCHED
        while not was_released(self.folder, self.claim.id):
            left = leftovers.find()
            attempt.judge(leftovers.at_own_work(left))
            if not (leftovers.are_at_work(left) or is_bell_held(self.folder, self.claim.id)):
                break
            if left and time.monotonic() > tell_at:
                tell_at = math.inf
                names = (f"{proc.program_name(each.pid)} (pid {each.pid})" for each in left[:5])
                self.tell(
                    f"the command is done, but the job goes on while {', '.join(names)} runs; "
                    "if that is only a helper, kill it, and have the command do so next time"
                )
            self.sleep(min(self.look(), _SECONDS_WATCHED), left)
        attempt.keep_up()

    def _end_leftovers(self) -> None:
        """Nothing of a failed attempt may run beside the next."""
        attempt, left = self._attempt, self._leftovers.find()
        # Whoever has ended the job has signalled these too, and they may be saving their work.
        is_being_ended = attempt.job.is_being_cancelled or attempt.stored.ending
        deadline = time.monotonic() + (KILL_DELAY if is_being_ended else SECONDS_TO_FOLLOW)
        while left and (seconds := deadline - time.monotonic()) > 0:
            self.sleep(min(seconds, self.look()), left)
            left = self._leftovers.find()
        if left:
            pids = ", ".join(str(each.pid) for each in left[:10])
            say(f"this job is over, so what it has left is being ended (pid {pids})")
            end_processes(left, CANCEL_GRACE)


def supervise(attempt: RunningAttempt, supervisor: Callable[[], JobSupervisor | None]) -> None:
    """Follow a running job to its end, and record what became of it."""
    try:
        if found := supervisor():
            found.run()
    except Exception as error:
        # Whatever keeps the job from being watched must not keep its end from being recorded.
        report_if_bug(error)
        if attempt.runs():
            return
        # The mark would keep the claim's record, and with it the next attempt, waiting.
        with contextlib.suppress(OSError), Folder(attempt.stored.claims_folder) as folder:
            folder.remove(attempt.job.id + names.ENDING)
    attempt.wait()
    attempt.record_end()


def adopt(attempt: RunningAttempt) -> JobSupervisor | None:
    """For a job whose supervisor was killed. None if its claim is gone."""
    stored = attempt.stored
    with contextlib.suppress(FileNotFoundError):
        folder = Folder(stored.claims_folder)
        claim = read_record(folder, attempt.job.id)[0]
        if claim is None or claim.process != stored.process:
            return None
        if (ending := read_ending(folder, claim)) and ending.cause:
            attempt.note_ending(ending)
        # Notices about the site and the machine are not part of this job's output.
        with messages_to(None):
            settings = load_usable_settings()
            backend = find_backend(attempt.submission.order.backend, settings.machine)
            gpus = backend.read().gpus
        supervisor = JobSupervisor(attempt, claim, folder, KeptFiles(), gpus, backend, settings)
        if claim.preemptible:
            supervisor.offer_to_pause()
        return supervisor
    return None


# The processes of a submitted job that are still there once its command has ended.

# A trainer takes a while to reach the GPU. It counts as on its way there until it has spent less
# than this part of this many seconds on a processor.
_BUSY_PART, _SECONDS_WATCHED = 0.02, 5.0
# A process's helpers, such as `tee`, end by themselves within this time of its end.
SECONDS_TO_FOLLOW = 1.0


class Leftovers:
    def __init__(self, supervisor: Supervisor, attempt: RunningAttempt) -> None:
        self._supervisor = supervisor
        self._meter = supervisor.meter
        self._attempt = attempt
        # Those that were on a GPU at the last search.
        self._on_gpu: list[Process] = []
        self._orphan_since: dict[Process, float] = {}
        # When each was last seen to be busy, and its processor time then.
        self._last_busy: dict[Process, tuple[float, float]] = {}

    def find(self) -> list[Process]:
        """A command with a claim of its own is another job, and a daemon off the GPU is none."""
        claim = self._supervisor.claim
        inner = [each for each in self._supervisor.other_claims() if claim.id in each.outer]
        other_jobs = Membership(each for each in inner if each.is_command)
        found = processes_of(claim, inner, among=self._attempt.own_pids())
        found = [each for each in found if not other_jobs.claims_of(each.pid)]
        self._meter.sample()
        self._on_gpu = list(filter(self._is_on_gpu, found))
        daemons = {each.pid for each in found if proc.is_daemon(each.pid)}
        return [p for p in found if p in self._on_gpu or proc.session(p.pid) not in daemons]

    def are_at_work(self, processes: Sequence[Process]) -> bool:
        """Call it with each result of `find`."""
        are_busy = list(map(self._is_busy, processes))
        return bool(self._on_gpu) or any(are_busy)

    def at_own_work(self, processes: Sequence[Process]) -> Iterator[Process]:
        """The orphans whose failure is the job's. A helper may well fail as its parent ends."""
        now = time.monotonic()
        for process in processes:
            if (found := proc.stat(process.pid)) and found.parent == os.getpid():
                seconds = now - self._orphan_since.setdefault(process, now)
                if process in self._on_gpu or seconds > SECONDS_TO_FOLLOW:
                    yield process

    def _is_on_gpu(self, process: Process) -> bool:
        if self._meter.gpus and self._meter.latest is None:
            # The driver does not say whose memory is whose, as in some containers.
            return proc.has_loaded_cuda(process.pid)
        return process.pid in self._meter.pids()

    def _is_busy(self, process: Process) -> bool:
        found, now = proc.stat(process.pid), time.monotonic()
        if found is None:
            return False
        used = (found.user_ticks + found.system_ticks) / os.sysconf("SC_CLK_TCK")
        since, used_then = self._last_busy.setdefault(process, (now, used))
        # The state D is a wait for a disk or a file server.
        if found.state == "D" or used - used_then >= _BUSY_PART * _SECONDS_WATCHED:
            since, _ = self._last_busy[process] = now, used
        return now - since < _SECONDS_WATCHED
