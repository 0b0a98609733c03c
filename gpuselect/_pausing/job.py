"""One claim's job, as the process that pauses or resumes it sees and changes it."""

import contextlib
import functools
import itertools
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpuselect._base import clock, proc
from gpuselect._base.config import refreshed
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.records import ClaimRecord, PauseNote, Process, Step
from gpuselect._base.settings import Settings
from gpuselect._claims.job_processes import TMUX_SERVER, processes_of
from gpuselect._claims.site import Site, read_plan, uuids_of
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu
from gpuselect._pausing.transfer import Transfer, start_cuda, stop_processes
from gpuselect._scheduling.plan import Plan
from gpuselect._store import names
from gpuselect._store.folder import Folder, FolderLockedError
from gpuselect._store.notes import write_pause_note
from gpuselect._store.pausing import (
    ControlLock,
    has_record,
    is_lost,
    put_back,
    set_aside,
    take_back,
)
from gpuselect._store.scan import scan
from gpuselect._store.waiters import ring_doorbell

_LOCK_PATIENCE = 1.0
_MOST_PAUSES = 50


def raise_busy() -> None:
    """Give this to `PausableJob.control` in order not to wait for another process."""
    raise BusyError


class PausableJob:
    def __init__(self, claim: ClaimRecord, folder: Folder, backend: Backend, settings: Settings):
        self.claim = claim
        self.folder = folder
        self.backend = backend
        self.settings = settings
        self.note = PauseNote()
        # Whether the claim has given up its GPUs. That is the last step of a pause.
        self.is_set_aside = False
        # The claims that its own processes made inside it. They are paused together with it.
        self.inner: list[ClaimRecord] = []
        # All other claims on the machine.
        self.others: list[ClaimRecord] = []
        self._has_started_cuda = False

    def refresh(self) -> None:
        """Read the folder again. Raises JobEndedError if the claim is gone."""
        # A listing can miss a record that is being renamed, so its absence has to be seen twice.
        for _ in range(2):
            contents = scan(self.folder)
            claims = {each.id: each for each in (*contents.claims, *contents.paused)}
            claim = claims.pop(self.claim.id, None)
            # A submitted job that is run again has the same ID, and another start.
            if claim and self.claim.started == claim.started:
                self.claim, self.note = claim, claim.pause or PauseNote()
                self.is_set_aside = claim in contents.paused
                self.inner = [
                    each
                    for each in claims.values()
                    if claim.id in each.outer
                    and each.uid == claim.uid
                    and not (each.pause and each.pause.step)
                ]
                self.others = [each for each in claims.values() if each not in self.inner]
                return
        raise JobEndedError(self.claim.id)

    def write(self, **changes: Any) -> None:
        """Change the note. Call it with `control`."""
        note = self.note._replace(**changes)
        if note != self.note:
            write_pause_note(self.folder, self.claim, note)
            self.note = note

    def begin(self, step: Step, **changes: Any) -> None:
        """Record a step before taking it, so that whoever comes after a kill can undo it."""
        self.write(step=step, worker=proc.this_process(), **changes)

    def end_pause(self) -> None:
        pauses = self.note.spans(clock.time_of(self.claim))
        if len(pauses) > _MOST_PAUSES:
            # The note must stay small, so the oldest two become one of the same total length.
            (began, ended), (next_began, next_ended), *rest = pauses
            pauses = ((began, ended + next_ended - next_began), *rest)
        self.write(
            step=None,
            worker=None,
            resumed_by=None,
            gpu_process=None,
            gpu_memory=(),
            host_memory=None,
            paused_since=None,
            pauses=pauses,
        )

    @contextlib.contextmanager
    def control(self, while_busy: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Be the one process that pauses or resumes this job. `while_busy` is called until then."""
        if not has_record(self.folder, self.claim):
            # This raises if the claim has ended, so that no lock file is left behind for it.
            self.refresh()
        with contextlib.closing(ControlLock(self.folder, self.claim)) as lock:
            while not lock.try_to_take():
                while_busy()
                time.sleep(0.01)
            self.refresh()
            if self.note.step == "paused" and not self.is_set_aside:
                # A cleaner has taken the tombstone, and another job may have the GPUs by now.
                self.set_aside()
            yield

    # Its claim

    def set_aside(self) -> None:
        """Give up the GPUs, with the inner claims first."""
        with self._folder_lock():
            self.refresh()
            for claim in (*self.inner, self.claim):
                set_aside(self.folder, claim)
        self.is_set_aside = True
        # Waiters also check every few seconds, so an error here only delays them.
        with contextlib.suppress(GpuSelectError, OSError):
            self.tell_waiters()

    def take_back(self) -> bool:
        """If the claim holds its GPUs, make all of its records say so. Returns whether it does.

        Only this answer allows a restore. Until then, `put_back_files` may set the claim aside.
        """
        with self._folder_lock():
            self.refresh()
            if not self.is_set_aside:
                for claim in (self.claim, *self.inner):
                    take_back(self.folder, claim)
        return not self.is_set_aside

    def put_back_files(self) -> bool:
        """A cleaner may delete a paused job's files, without which it could never be resumed.

        Returns whether any were missing.
        """
        claim, folder = self.claim, self.folder
        if not (self.is_set_aside and self.note.step and claim.process):
            return False
        if claim.id + names.PAUSE_NOTE in folder and not is_lost(folder, claim):
            return False
        # Python code may have been resumed and released meanwhile. It kills its keeper first.
        is_keeper = self.note.keeper == proc.this_process()
        is_paused = is_keeper or any(map(proc.is_stopped, self.processes()))
        if not (is_paused and proc.is_running(claim.process)):
            return False
        if not folder.is_in_place():
            folder.make_anew()
        with folder.lock(_LOCK_PATIENCE):
            if claim.id + names.PAUSE_NOTE not in folder:
                write_pause_note(folder, claim, self.note)
            for each in (*self.inner, claim):
                put_back(folder, each)
        return True

    @contextlib.contextmanager
    def _folder_lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(self.folder.lock(_LOCK_PATIENCE))
                    break
                except FolderLockedError:
                    # If the job was stopped with that lock, nobody could claim until it resumed.
                    if self.folder.lock_holder() in self.stoppable_processes():
                        raise CannotPauseError(self.claim, "it was making a claim") from None
            yield

    def tell_waiters(self) -> None:
        """Have the queue plan again, after a change that no waiter would hear of."""
        plan = self.read_plan()
        for waiter in plan.front if plan else ():
            ring_doorbell(self.folder, waiter.id + names.DOORBELL)

    def read_plan(self) -> Plan | None:
        """None if nobody waits."""
        if not scan(self.folder).queue:
            return None
        self.settings = refreshed(self.settings)
        machine = self.backend.read()
        return read_plan(machine, self.settings, self.folder, scan(self.folder, uuids_of(machine)))

    # Its processes

    def processes(self) -> list[Process]:
        return processes_of(self.claim, self.inner)

    def stoppable_processes(self) -> list[Process]:
        processes = (each for each in self.processes() if each not in self.unstopped())
        return [each for each in processes if not tmux_obstacle(each)]

    def stop(self, but: Process | None = None) -> None:
        stop_processes(lambda: [each for each in self.stoppable_processes() if each != but])

    def unstopped(self) -> set[Process | None]:
        """A notebook's kernel is never stopped, because it has to receive the next cell."""
        is_idle_notebook = self.note.keeper and not (self.claim.preemptible or self.note.is_in_use)
        by_cell = self.note.resumed_by == "cell" if self.note.step else is_idle_notebook
        return {self.claim.process} if by_cell else set()

    # Its GPUs

    @functools.cached_property
    def gpus(self) -> list[Gpu]:
        """The claim's GPUs, as first read. For their present memory, use `read_gpus`."""
        return [gpu for gpu in self.backend.read().gpus if gpu.uuid in self.claim.gpus]

    def read_gpus(self) -> list[Gpu]:
        return [self.backend.read_again(gpu) for gpu in self.gpus]

    def transfer(self, process: Process) -> Transfer:
        if not self._has_started_cuda:
            start_cuda(self.gpus)
            self._has_started_cuda = True
        return Transfer(process, process in self.unstopped())


@contextlib.contextmanager
def open_job(claim: ClaimRecord, site: Site) -> Iterator[PausableJob]:
    with site.open() as folder:
        settings = site.settings._replace(dir=os.path.abspath(site.settings.dir))
        yield PausableJob(claim, folder, site.backend, settings)


# What can go wrong in pausing and resuming.


class CannotPauseError(GpuSelectError):
    """The job is not known to come back, and runs on unharmed."""

    def __init__(self, claim: ClaimRecord, obstacle: str, lasts: float = 0.0) -> None:
        super().__init__(
            f"claim {claim.id} cannot be paused: {obstacle}",
            f"let it run on, or end it with `gpuselect cancel {claim.id}`",
        )
        self.obstacle = obstacle
        # The seconds for which another attempt is pointless.
        self.lasts = lasts


class RestoreFailedError(GpuSelectError):
    def __init__(self, claim_id: str) -> None:
        super().__init__(
            f"the driver could not restore the GPU memory of claim {claim_id}, and that job can "
            "never go on (most likely a program outside gpuselect took the room)",
            "a submitted job is run again, and any other must be ended with `gpuselect cancel "
            f"{claim_id}`",
        )


class JobEndedError(GpuSelectError):
    def __init__(self, claim_id: str) -> None:
        super().__init__(f"claim {claim_id} has ended", "see `gpuselect history`")


class BusyError(Exception):
    """Another process is pausing or resuming the job."""


# tmux continues the first process of a window whenever that stops, so it cannot be paused.


def tmux_obstacle(process: Process | None) -> str | None:
    parent = process and next(itertools.islice(proc.lineage(process.pid), 1, None), None)
    if parent and proc.program_name(parent.pid) == TMUX_SERVER:
        return "it is the first process of a tmux window, and tmux does not let that one stop"
    return None


def leave_parent_for_tmux() -> None:
    """If this is such a process, return in a child of it. The parent exits when the child does."""
    if tmux_obstacle(proc.this_process()) and (child := os.fork()):
        # The terminal sends these to the child as well, which may need time to act on them.
        for number in (signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)
