"""Starting a supervisor for a job that is not its child: that of `run`, the hook or Python.

It is either forked by the process that gets the grant, or attached to a running claim by its ID.
"""

import array
import contextlib
import ctypes
import json
import os
import stat
import sys

# The full socket module would add 3 ms to the start of every job.
from _socket import AF_UNIX, SCM_RIGHTS, SOCK_SEQPACKET, SOL_SOCKET, socketpair
from collections.abc import Iterator, Mapping, Sequence

from gpuselect._base import features, proc
from gpuselect._base.config import load_usable_settings
from gpuselect._base.helpers import detach, reap
from gpuselect._base.records import ClaimRecord, PauseNote, Process
from gpuselect._claims.claimant import Grant
from gpuselect._claims.job_processes import SUPERVISOR_NAME
from gpuselect._claims.site import Site
from gpuselect._devices.gpu import Gpu
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.format import encode_claim
from gpuselect._store.scan import read_record, with_pauses
from gpuselect._supervisor.attaching import OWN_PURPOSES, attach

_PR_SET_PTRACER = 0x59616D61


class NewSupervisor:
    """A supervisor that waits to be given its job, and ends if it is given none.

    Create it before this process starts CUDA, which does not survive a fork. Starting the job then
    costs only one message.
    """

    def __init__(self, site: Site, reporter: "features.reporter.Reporter | None" = None) -> None:
        settings, backend = site
        # The driver's modules are imported once for both processes. Each starts it after the fork.
        backend.prepare()
        self._backend = backend
        self._socket, theirs = socketpair(AF_UNIX, SOCK_SEQPACKET)
        # The supervisor leaves the working directory.
        settings = settings._replace(dir=os.path.abspath(settings.dir))

        def serve() -> None:
            os.environ["GPUSELECT_DIR"] = settings.dir
            from gpuselect._supervisor.loop import follow_running_job

            follow_running_job(theirs, Site(settings, backend), reporter)

        keep = [theirs.fileno(), *([reporter.descriptor] if reporter else [])]
        self._child: int | None = None
        # It is better to run a job without a supervisor than not to run it.
        with contextlib.suppress(OSError):
            self._child = detach(SUPERVISOR_NAME, serve, keep)
        theirs.close()

    def supervise(self, grant: Grant, shell: Process | None = None) -> None:
        """Hand over a new claim. If it is preemptible, the caller is about to become its job.

        A reservation has no process, so its messages go to `shell`.
        """
        claim, files = grant.record, grant.files
        is_command = claim.is_command
        speaks = is_command and bool(claim.budgets or claim.time_limit or claim.preemptible)
        # A reservation outlives its shell, but a file can still take its messages.
        speaks |= shell is not None and os.path.isfile("/proc/self/fd/2")
        kept = [] if shell else [*files.marked(), *filter(None, [files.bell()])]
        brief = {
            "marks": 0 if shell else len(files.marked()),
            "pauses": claim.preemptible and is_command and claim.seat is None,
            "speaks": speaks,
            "listener": shell or claim.process,
        }
        # A reader waits for every copy of a pipe to close. For a rare message it is opened anew.
        if pid := self._send(claim, grant.machine.gpus, kept, brief, speaks or not _is_own_pipe(2)):
            let_hold_threads(pid)

    def attach(self, claim: ClaimRecord, purpose: str) -> None:
        """Hand over a running claim. `purpose` is a `Purpose`."""
        is_own, note = purpose in OWN_PURPOSES, claim.pause or PauseNote()
        pauses = purpose == "pausing" or note.keeper is not None
        is_in_use = not claim.preemptible if purpose == "pausing" else note.is_in_use
        gpus = self._backend.read().gpus
        brief = {"marks": 0, "pauses": pauses, "in_use": is_in_use, "listener": claim.process}
        self._send(claim, gpus, [], brief | {"speaks": is_own}, has_stderr=is_own)

    def _send(
        self,
        claim: ClaimRecord,
        gpus: Sequence[Gpu],
        kept: list[int],
        brief: Mapping[str, object],
        has_stderr: bool,
    ) -> int | None:
        """A supervisor that is to pause the job is waited for, and its PID is returned."""
        stderr = [2] if has_stderr and sys.__stderr__ else []
        message = {
            **brief,
            "id": claim.id,
            "record": encode_claim(claim).decode(),
            "gpus": [
                (gpu.uuid, gpu.index, gpu.mig_index, gpu.processes)
                for gpu in gpus
                if gpu.uuid in claim.gpus or not gpu.fault
            ],
            "has_stderr": bool(stderr),
        }
        files = [(SOL_SOCKET, SCM_RIGHTS, array.array("i", kept + stderr))]
        answer = b""
        with contextlib.suppress(OSError):
            self._socket.sendmsg([json.dumps(message).encode()], files * bool(kept + stderr))
            answer = self._socket.recv(32) if brief["pauses"] else b""
        self._socket.close()
        if self._child:
            reap(self._child)
        return int(answer) if answer else None


def _is_own_pipe(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        file = os.fstat(descriptor)
        return stat.S_ISFIFO(file.st_mode) and file.st_uid == os.geteuid()
    return False


def let_hold_threads(pid: int) -> None:
    """Allow this process to hold the caller's threads where Yama restricts ptrace, as on Ubuntu."""
    proc.libc().prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


@contextlib.contextmanager
def supervised(claim: ClaimRecord, site: Site) -> Iterator[None]:
    """For pausing or resuming by hand. Afterwards the claim's supervisor looks at it.

    A claim that has none gets one: that of Python code, or one that has lost its own.
    """
    with Folder(site.path) as folder:
        try:
            yield
        finally:
            if not features.waiters.ring_doorbell(folder, claim.id + names.WATCH):
                attach(folder, claim, site.backend, "paused by hand")


def main(arguments: list[str]) -> None:
    """Carries out `attach_command`."""
    claim_id, purpose, backend_name = arguments
    site = Site.of(load_usable_settings(), backend_name)
    supervisor = NewSupervisor(site)
    with Folder(site.path) as folder:
        claim, doorbell = read_record(folder, claim_id)[0], claim_id + names.WATCH
        if claim is None or (purpose == "replacing" and not _take_away(folder, doorbell)):
            return
        supervisor.attach(with_pauses(folder, claim), purpose)


def _take_away(folder: Folder, doorbell: str) -> bool:
    """Of several who notice a killed supervisor at once, only one gets its doorbell."""
    is_taken = features.waiters.is_abandoned(folder, doorbell) and folder.rename(
        doorbell, doorbell + names.DRAFT
    )
    folder.remove(doorbell + names.DRAFT)
    return is_taken
