"""The supervisor's loop, which is the same however the job began.

If a supervisor is killed, its job and its claim go on. A job with a time limit gets a new one. Any
other is no longer watched, and its end and peak may be missing from the history.
"""

import array
import contextlib
import json
import math
import os
import time
from _socket import CMSG_LEN, socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from gpuselect._base import clock, features, proc
from gpuselect._base.config import refreshed
from gpuselect._base.errors import Problem
from gpuselect._base.helpers import show_command_line
from gpuselect._base.records import ClaimRecord, Command, Ending, Process, Reservation, Shell
from gpuselect._base.settings import Settings
from gpuselect._claims.granting import finish
from gpuselect._claims.harm import Guard, Harm, excess_of_process
from gpuselect._claims.job_processes import SUPERVISOR_NAME, kept_by_spared, processes_of
from gpuselect._claims.peak import Excess, PeakMeter
from gpuselect._claims.site import Site, keeps_memory, leftovers_of, may_go_on
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu, GpuProcess
from gpuselect._mps.control import stop_abandoned
from gpuselect._store import history, marks, names
from gpuselect._store.claim_files import (
    end_claim,
    keep_as_former,
    remove_files,
    ring_bell,
    was_released,
)
from gpuselect._store.folder import Folder, FolderLockedError, try_flock, wait_for_lock
from gpuselect._store.format import decode_claim
from gpuselect._store.notes import read_ending, write_ending
from gpuselect._store.scan import is_alive, read_record, scan, with_pauses
from gpuselect._store.waiters import Doorbell, Wakeup, ring_doorbell
from gpuselect._supervisor.attaching import attach_command, needs_restart
from gpuselect._supervisor.ending import CANCEL_GRACE, end_jobs, is_only_released, with_outsiders
from gpuselect._supervisor.job_stderr import JobStderr, announce, expired_message
from gpuselect._supervisor.limits import (
    Breach,
    LimitChecker,
    make_room_for,
    release_if_in_the_way,
    seconds_to_idle_check,
)

_LONGEST_NAP = 30.0
_RECORD_PATIENCE = 10.0
# Nothing announces that a leftover process has freed its memory.
_SECONDS_BETWEEN_SEARCHES = 1.0
# Short jobs do without the code for pausing. Others load it now, before an upgrade can replace it.
_SECONDS_BEFORE_LOADING = 2.0


class KeptFiles(NamedTuple):
    """The descriptors of a claim that are kept open on the job's behalf.

    The marks show other containers that the claim lasts, even if the job closes its own files.
    """

    marked: Sequence[int] = ()
    bell: int | None = None


class Supervisor:
    """Follows one claim to its end. `tell` writes to the job's stderr, and must not block.

    `gpus` are readings of the whole machine.
    """

    def __init__(
        self,
        claim: ClaimRecord,
        folder: Folder,
        kept: KeptFiles,
        gpus: Sequence[Gpu],
        backend: Backend,
        settings: Settings,
        tell: Callable[[str], None],
    ) -> None:
        self.claim = claim
        self.folder = folder
        self.backend = backend
        self.meter = PeakMeter(claim, [gpu for gpu in gpus if gpu.uuid in claim.gpus], backend)
        self.tell = tell
        # Why the supervisor has ended the job, if it has.
        self.breach: Breach | None = None
        # Whether the job may be ended for a waiter, if it cannot be paused.
        self.may_requeue = False
        self._harm: Breach | None = None
        self._gpus = gpus
        self._kept = kept
        self._settings = settings
        self._limits = LimitChecker(settings, tell)
        self._keeper: features.keeper.Keeper | None = None
        self._may_be_paused = bool(claim.process and claim.gpus)
        self._load_at = (
            time.monotonic() + _SECONDS_BEFORE_LOADING if self._may_be_paused else math.inf
        )
        self._wakeup = Wakeup()
        self._doorbell = Doorbell(folder, claim.id + names.WATCH)
        # Until now, `update` had no doorbell to ring.
        self._read_time_limit()
        show_command_line(f"{SUPERVISOR_NAME} {claim.id}")

    def offer_to_pause(self, is_in_use: bool = False) -> None:
        """Become the one who pauses the job for others, or tell the job why nobody will."""
        self._load_keeper().begin(is_in_use)

    def run(self, also: Sequence[Process] = ()) -> None:
        """It looks at the job again when one of `also` ends."""
        # Python code samples itself, from a thread, and keeps its own note.
        if isinstance(self.claim.holder, Command | Shell | Reservation) and self.claim.gpus:
            self.meter.start(folder=self.folder, tell=self.tell, make_guard=self._make_guard)
        elif self.claim.budgets and self._settings.limits.over_budget == "end":
            self.meter.start()
        try:
            self.watch_while(self.runs, also)
        finally:
            # The job's children may go on. From here on the bell must hang up when they end.
            if self._kept.bell is not None:
                os.close(self._kept.bell)
        self.after_exit()
        self.watch_while(self._is_locked)
        with contextlib.suppress(OSError, FolderLockedError):
            self.keep_for_leftovers()
        self._record_end()
        if self.claim.mps_group:
            stop_abandoned()

    def runs(self) -> bool:
        if self._keeper and self._keeper.put_back_files():
            self._doorbell.close()
            self._doorbell = Doorbell(self.folder, self.claim.id + names.WATCH)
        if self.claim.is_reservation:
            # It may have been extended.
            record = read_record(self.folder, self.claim.id)[0]
            self.claim = record or self.claim
            return record is not None and is_alive(record, is_locked=False, is_marked=False)
        if self.claim.is_shell:
            # The shell may have left the claim to its background jobs.
            record = read_record(self.folder, self.claim.id)[0] or self.claim
            self.claim = self.claim._replace(holder=record.holder)
        is_running = self.claim.process and proc.is_running(self.claim.process)
        # Python code takes its record away as it releases. Elsewhere, only a cleaner does.
        is_held = bool(self._kept.marked or read_record(self.folder, self.claim.id)[0])
        return bool(is_running) and is_held and not was_released(self.folder, self.claim.id)

    def leave(self) -> NoReturn:
        """End this process, and let the claim go on without it."""
        self.meter.stop()
        self._doorbell.remove(self.folder)
        raise SystemExit

    def after_mark(self, ending: Ending) -> None:
        """Called before the first signal with which the supervisor ends its job."""

    def after_exit(self) -> None:
        """Called once the job's own process has ended, or its claim has been released."""

    def keep_for_leftovers(self) -> None:
        """Hold the claim's lock for what the job has left behind, so that its limits still apply.

        Until the lock is taken, everyone else finds the same leftovers by `read_contents`.
        """
        left, holder = self._left_behind(), self.claim.process
        if not left or holder is None or proc.is_running(holder):
            return
        with contextlib.ExitStack() as stack:
            with self.folder.lock():
                opened = self.folder.open(self.claim.id + names.CLAIM)
                if opened is None:
                    return
                stack.callback(os.close, opened[0])
                if not may_go_on(self.claim, self.other_claims()):
                    return
                wait_for_lock(try_flock, opened[0], _RECORD_PATIENCE)
            while left and not was_released(self.folder, self.claim.id):
                self.sleep(min(self.look(), _SECONDS_BETWEEN_SEARCHES), left)
                left = self._left_behind()

    def _left_behind(self) -> list[Process]:
        self.meter.sample()
        # Most jobs leave nothing, and then the folder need not be read.
        if not leftovers_of(self.claim, self.meter.gpus, ()):
            return []
        return leftovers_of(self.claim, self.meter.gpus, self.other_claims())

    def look(self) -> float:
        """Do what is due. Returns the seconds until something else will be."""
        now, is_rung = time.monotonic(), self._doorbell.answer()
        if is_rung:
            self._tell_of_ending()
        with contextlib.suppress(ImportError):
            if self._may_be_paused and (is_rung or now >= self._load_at):
                self._load_at = math.inf
                self._load_keeper()
        seconds = min(self._load_at - now, self._keeper.look(is_rung) if self._keeper else math.inf)
        self.claim = with_pauses(self.folder, self.claim)
        if self.breach:
            return seconds
        if is_rung or (self.claim.ends_by and clock.seconds_until(self.claim.ends_by) < 1):
            self._read_time_limit()
        breach = self._harm or self._limits.check(self.claim, self._excess())
        if self._keeper and self._keeper.in_the_way_of:
            breach = breach or make_room_for(self._keeper.in_the_way_of)
        if breach:
            self.end(breach)
            return 0.0
        return min(seconds, self._limits.seconds_to_next_check(self.claim), self._make_way())

    def _tell_of_ending(self) -> None:
        ending = read_ending(self.folder, self.claim)
        if ending and ending.untold:
            self.tell(ending.untold)
            write_ending(self.folder, self.claim, ending._replace(untold=None))

    def _excess(self) -> Excess | None:
        excess = self.meter.excess
        if excess is None or not self.claim.is_python:
            return excess
        return excess_of_process(excess, self.claim, self.other_claims())

    def _make_guard(self) -> Guard:
        where = (self._gpus, self.backend, self.folder, self._settings)
        return Guard(self.claim, *where, self.tell, self._note_harm)

    def _note_harm(self, harm: Harm) -> None:
        """The sampling thread calls this."""
        self._harm = Breach(harm.kind, harm.ending_message(), CANCEL_GRACE, harm.processes)
        ring_doorbell(self.folder, self.claim.id + names.WATCH)

    def _make_way(self) -> float:
        """Apply the site's `idle`. Returns the seconds until it is to be applied again."""
        claim, since = self.claim, self.meter.empty_since
        if not claim.is_for_later_work or claim.seat is not None:
            return math.inf
        settings = refreshed(self._settings)
        if message := release_if_in_the_way(claim, since, self.folder, self.backend, settings):
            self.tell(message)
            return 0.0
        return seconds_to_idle_check(since, settings)

    def _read_time_limit(self) -> None:
        """`update` may have changed it."""
        record = read_record(self.folder, self.claim.id)[0]
        if record and record.started == self.claim.started:
            self.claim = self.claim._replace(time_limit=record.time_limit)

    def end(self, breach: Breach) -> None:
        self.breach = breach
        self.tell(str(Problem(breach.message, breach.remedy)))
        if is_only_released(self.claim):
            with contextlib.suppress(OSError):
                finish(self.folder, self.claim, breach.end_reason())
            return
        others = self.other_claims()
        ending = Ending(breach.end_reason(), cause=breach.kind)
        announce(self.folder, [self.claim], others, ending)
        self.after_mark(ending)
        survivors = end_jobs(with_outsiders(self.claim, breach.also), breach.grace, others)
        with contextlib.suppress(OSError):
            is_kept = not survivors and self.claim.id in kept_by_spared([self.claim])
            if is_kept and self._is_locked():
                end_claim(self.folder, self.claim)

    def end_reason(self) -> str:
        """For the history, unless the job was ended from outside."""
        return history.FINISHED

    def other_claims(self) -> list[ClaimRecord]:
        with contextlib.suppress(OSError):
            contents = scan(self.folder)
            return [c for c in (*contents.claims, *contents.paused) if c.id != self.claim.id]
        return []

    def watch_while(self, condition: Callable[[], object], also: Sequence[Process] = ()) -> None:
        """The condition is checked again when the claim or one of `also` may have ended."""
        while condition():
            self.sleep(min(self.look(), _LONGEST_NAP), also)

    def sleep(self, seconds: float, also: Sequence[Process]) -> None:
        doorbells = [self._doorbell, *(self._keeper.doorbells() if self._keeper else ())]
        # The bell does not show the job's end to the supervisor, which holds it open itself.
        watched = filter(None, (self.claim.process, *also))
        self._wakeup.sleep(
            self.folder, [self.claim], seconds, processes=watched, doorbells=doorbells
        )

    def _load_keeper(self) -> "features.keeper.Keeper":
        if self._keeper is None:
            where = (self.folder, self.backend, self._settings)
            job = features.pausable_job.PausableJob(self.claim, *where)
            self._keeper = features.keeper.Keeper(job, self.tell, self.may_requeue)
        return self._keeper

    def _is_locked(self) -> bool:
        record, is_locked = read_record(self.folder, self.claim.id)
        return is_locked and not self._is_later_attempt(record)

    def _is_later_attempt(self, record: ClaimRecord | None) -> bool:
        return record is not None and record.started != self.claim.started

    def _may_leave_memory(self) -> bool:
        """A child of the job may still be on its way to the GPU."""
        claim, gpus = self.claim, self.meter.gpus
        is_run = bool(gpus) and claim.is_command and not claim.is_submitted
        return keeps_memory(claim, gpus) or (is_run and bool(processes_of(claim)))

    def _record_end(self) -> None:
        folder, claim = self.folder, self.claim
        self.meter.stop()
        if self._keeper:
            self._keeper.close()
        self._doorbell.remove(folder)
        if self._is_later_attempt(read_record(folder, claim.id)[0]):
            return
        if self._may_leave_memory():
            keep_as_former(folder, claim)
        history.note_end(folder, claim, self.meter.peak, self.meter.idle_seconds, self.end_reason())
        # If the record was deleted, the marks are all that shows the claim of the job's children.
        if claim.id + names.CLAIM in folder or was_released(folder, claim.id):
            for descriptor in self._kept.marked:
                marks.clear(descriptor)
        ring_bell(folder, claim.id)
        remove_files(folder, claim)


# What a `NewSupervisor` does once it has been forked. The job's own start never imports this.

_LARGEST_BRIEF = 2**17


def follow_running_job(
    connection: socket, site: Site, reporter: "features.reporter.Reporter | None"
) -> None:
    message, attachments, _, _ = connection.recvmsg(_LARGEST_BRIEF, CMSG_LEN(64))
    if not message:
        return
    # Leave the processor to the job while it starts.
    time.sleep(0.002)
    brief = json.loads(message)
    claim = decode_claim(brief["record"].encode(), brief["id"], os.geteuid())
    if claim is None:
        return
    descriptors = array.array("i", attachments[0][2] if attachments else b"")
    listener = Process(*brief["listener"])
    stderr = JobStderr(
        descriptors.pop() if brief["has_stderr"] else None, claim, listener, brief["speaks"]
    )
    kept = KeptFiles(descriptors[: brief["marks"]], *descriptors[brief["marks"] :])
    settings, backend = site
    folder = Folder(f"/proc/self/fd/{kept.marked[0]}/." if kept.marked else site.path)
    folder.path = site.path
    gpus = [
        Gpu(uuid=uuid, index=at, mig_index=mig, name="", processes=_as_processes(listed))
        for uuid, at, mig, listed in brief["gpus"]
    ]
    # The ranks of a launch share one stderr, so each message says which rank it is about.
    who = f"rank {claim.rank.world_rank} on {os.uname().nodename}: " if claim.rank else ""

    class OfRunningJob(Supervisor):
        def runs(self) -> bool:
            # Without its terminal and the site's `idle`, nothing is left to do for a reservation.
            is_reservation = self.claim.is_reservation
            if is_reservation and not (settings.limits.idle or proc.is_running(listener)):
                self.leave()
            return super().runs()

        def look(self) -> float:
            stderr.follow()
            return super().look()

        def after_exit(self) -> None:
            expires = self.claim.expires
            if expires and clock.seconds_until(expires) <= 0:
                self.tell(expired_message(self.claim))
            # A launcher waits for these to close, and must not have to wait for the job's children.
            stderr.close()
            if reporter:
                reporter.close(was_ended=read_ending(folder, self.claim) is not None)

    supervisor = OfRunningJob(
        claim, folder, kept, gpus, backend, settings, lambda text: stderr.tell(who + text)
    )
    if brief["pauses"]:
        supervisor.offer_to_pause(brief.get("in_use", False))
        with contextlib.suppress(OSError):
            connection.send(b"%d" % os.getpid())
    if reporter:
        supervisor.meter.on_sample = reporter.on_growth(supervisor.meter)
    restart = attach_command(folder, claim, backend, "replacing") if needs_restart(claim) else None
    with _deputy(restart):
        supervisor.run(also=[listener] if claim.process is None else [])


@contextlib.contextmanager
def _deputy(restart: Sequence[str] | None) -> Iterator[None]:
    """A sleeping shell that runs this command if the supervisor is killed."""
    deputy = None
    if restart:
        import subprocess

        with contextlib.suppress(OSError):
            script = 'read -r _ || exec "$@"'
            deputy = subprocess.Popen(
                ["/bin/sh", "-c", script, "deputy", *restart], stdin=subprocess.PIPE
            )
    try:
        yield
    finally:
        if deputy:
            deputy.communicate(b"\n")


def _as_processes(listed: list[Any] | None) -> tuple[GpuProcess, ...] | None:
    return None if listed is None else tuple(map(GpuProcess._make, listed))
