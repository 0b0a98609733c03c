"""What a `NewSupervisor` does once it has been forked. The job's own start never imports this."""

import array
import contextlib
import json
import os
import time
from _socket import CMSG_LEN, socket
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpuselect import _processes
from gpuselect._claims.unsupervised import attach_command, needs_restart
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu, GpuProcess
from gpuselect._records import Process
from gpuselect._settings import Settings
from gpuselect._store import clock
from gpuselect._store.folder import Folder, folder_path
from gpuselect._store.format import decode_claim
from gpuselect._store.notes import read_ending
from gpuselect._supervisor.loop import KeptFiles, Supervisor
from gpuselect._supervisor.telling import JobStderr, expired_message

if TYPE_CHECKING:
    from gpuselect._ranks.reporter import Reporter

_LARGEST_BRIEF = 2**17


def serve(connection: socket, settings: Settings, reporter: "Reporter | None") -> None:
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
    backend = find_backend(*brief["backend"])
    path = folder_path(settings, backend.subfolder)
    folder = Folder(f"/proc/self/fd/{kept.marked[0]}/." if kept.marked else path)
    folder.path = path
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
            if is_reservation and not (settings.limits.idle or _processes.is_running(listener)):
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
