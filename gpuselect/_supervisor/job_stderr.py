"""Getting a message to a job's stderr, from its supervisor or from whoever ends it."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence

from gpuselect._base import proc
from gpuselect._base.messages import printable
from gpuselect._base.proc import acting_as
from gpuselect._base.records import ClaimRecord, Ending, Process
from gpuselect._claims.job_processes import processes_of
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.notes import mark_ending, read_ending, write_ending
from gpuselect._store.waiters import ring_doorbell

_WRITE_PATIENCE = 0.5
_SUPERVISOR_PATIENCE = 1.0


class JobStderr:
    """The supervisor's copy of a process's stderr. Whoever reads that waits until it is closed."""

    def __init__(
        self, descriptor: int | None, claim: ClaimRecord, process: Process, is_kept: bool
    ) -> None:
        self._claim = claim
        self._descriptor = descriptor
        self._process = process
        # Whether messages go there even after the process has sent its stderr elsewhere.
        self._is_kept = is_kept
        self._lock = threading.Lock()

    def follow(self) -> None:
        """Close the copy once the process itself has no use for that file."""
        if self._is_kept or self._descriptor is None:
            return
        with contextlib.suppress(PermissionError):
            try:
                present = os.stat(f"/proc/{self._process.pid}/fd/2")
            except (FileNotFoundError, ProcessLookupError):
                present = None
            if not (present and os.path.samestat(present, os.fstat(self._descriptor))):
                self.close()

    def tell(self, message: str) -> None:
        def write(descriptor: int) -> None:
            with contextlib.suppress(OSError), open(descriptor, "wb", buffering=0) as file:
                file.write(_line(message))

        with self._lock:
            copy = None if self._descriptor is None else os.dup(self._descriptor)
        if copy is None:
            # Once the job's own process has ended, one that it has left behind is told.
            listeners = (
                [self._process] if proc.is_running(self._process) else processes_of(self._claim)
            )
            for listener in listeners[:1]:
                tell_process(listener, os.geteuid(), message)
            return
        # A pipe that nobody reads must not keep the job from being ended.
        writer = threading.Thread(target=write, args=[copy], daemon=True)
        try:
            writer.start()
        except RuntimeError:
            # There is no new thread at the limit of processes.
            os.close(copy)
        else:
            writer.join(_WRITE_PATIENCE)

    def close(self) -> None:
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def announce(
    folder: Folder, jobs: Sequence[ClaimRecord], claims: Sequence[ClaimRecord], ending: Ending
) -> None:
    """Mark why these jobs are about to be ended, and tell each of them what is `untold`.

    The claims around them and inside them are found among `claims`.
    """
    mark_ending(folder, jobs, claims, ending)
    message = ending.untold
    if message is None:
        return

    def is_told(job: ClaimRecord) -> bool:
        return (read_ending(folder, job) or ending).untold is None

    # A supervisor shares the job's place in its log file, so the job does not overwrite its words.
    rung = [job for job in jobs if ring_doorbell(folder, job.id + names.WATCH)]
    deadline = time.monotonic() + _SUPERVISOR_PATIENCE
    while (rung := [job for job in rung if not is_told(job)]) and time.monotonic() < deadline:
        time.sleep(0.005)
    for job in jobs:
        if job.process and job.uid is not None and not is_told(job):
            write_ending(folder, job, ending._replace(untold=None))
            tell_process(job.process, job.uid, message)


def released_message(claim: ClaimRecord, how: str) -> str:
    """`how` is such as "released by root"."""
    is_shells = claim.is_for_later_work
    remedy = 'run `eval "$(gpuselect release)"`, and claim again' if is_shells else "end it soon"
    return (
        f"claim {claim.id} was {how}, so what still uses its GPUs may collide with other jobs; "
        f"{remedy}"
    )


def expired_message(reservation: ClaimRecord) -> str:
    return (
        f"reservation {reservation.id} has expired, so its GPUs may now be another job's; run "
        '`eval "$(gpuselect release)"`, and claim again before you start more work'
    )


def tell_process(process: Process, uid: int, message: str) -> None:
    if not proc.is_running(process) or proc.owner(process.pid) != uid:
        return
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        handle = os.open(f"/proc/{process.pid}/fd/2", os.O_PATH)
        stack.callback(os.close, handle)
        # Root must not append to a file that the user could only read.
        if not proc.link("self", f"fd/{handle}").startswith("pipe:"):
            stack.enter_context(acting_as(uid))
        flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
        with open(os.open(f"/proc/self/fd/{handle}", flags), "wb", buffering=0) as file:
            file.write(_line(message))


def _line(message: str) -> bytes:
    return f"gpuselect: {printable(message)}\n".encode()
