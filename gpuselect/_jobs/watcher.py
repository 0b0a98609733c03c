"""The small detached process that watches a job which gpuselect has become, or a hook's shell.

If it is killed, the claim lasts as before. Only its limits are then not enforced, and its end and
peak may be missing from the history.
"""

import array
import contextlib
import json
import os
import signal
import threading
import time

# The full socket module would add 3 ms to the start of every job.
from _socket import AF_UNIX, CMSG_LEN, SCM_RIGHTS, SOCK_SEQPACKET, SOL_SOCKET, socket, socketpair
from typing import TYPE_CHECKING

from gpuselect._claims.claimant import Grant
from gpuselect._claims.job_processes import WATCHER_NAME
from gpuselect._claims.peak import PeakMeter
from gpuselect._detaching import detach
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._jobs.enforcer import Enforcer
from gpuselect._jobs.watch import KeptFiles, watch_claim
from gpuselect._messages import printable
from gpuselect._records import Command
from gpuselect._settings import Settings
from gpuselect._store.folder import Folder
from gpuselect._store.format import decode_claim, encode_claim

if TYPE_CHECKING:
    from gpuselect._ranks.reporter import Reporter

_LARGEST_BRIEF = 2**17
_WRITE_PATIENCE = 0.5


class Watcher:
    """Forked before the claim is made, so that starting the job costs it only one message."""

    def __init__(self, settings: Settings, reporter: "Reporter | None" = None) -> None:
        self._socket, theirs = socketpair(AF_UNIX, SOCK_SEQPACKET)
        self._child: int | None = None
        # It is better to run a job without a watcher than not to run it.
        with contextlib.suppress(OSError):
            self._child = os.fork()
        if self._child == 0:
            try:
                os.setsid()
                # The second fork keeps the job from finding a child that it never started.
                if os.fork() == 0:
                    stderr = _JobStderr()
                    keep = [theirs.fileno(), stderr.descriptor, reporter and reporter.descriptor]
                    detach([each for each in keep if isinstance(each, int)], WATCHER_NAME)
                    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
                    _serve(theirs, settings, stderr, reporter)
            finally:
                os._exit(0)
        theirs.close()

    def watch(self, grant: Grant) -> None:
        lease = grant.lease
        brief = {
            "id": grant.record.id,
            "record": encode_claim(grant.record).decode(),
            "gpus": [(gpu.uuid, gpu.index, gpu.mig_index) for gpu in grant.gpus],
            "backend": [grant.machine.backend.name, grant.machine.backend.description],
            "marks": len(lease.marked()),
        }
        descriptors = array.array("i", [*lease.marked(), *filter(None, [lease.bell()])])
        with contextlib.suppress(OSError):
            self._socket.sendmsg(
                [json.dumps(brief).encode()], [(SOL_SOCKET, SCM_RIGHTS, descriptors)]
            )
        self._socket.close()
        with contextlib.suppress(ChildProcessError):
            if self._child:
                os.waitpid(self._child, 0)


class _JobStderr:
    """The watcher's copy of the job's stderr. Whoever reads that waits until this is closed."""

    def __init__(self) -> None:
        self.descriptor: int | None = None
        with contextlib.suppress(OSError):
            self.descriptor = os.dup(2)

    def tell(self, message: str) -> None:
        line = f"gpuselect: {printable(message)}\n".encode()

        def write() -> None:
            with contextlib.suppress(OSError):
                if self.descriptor is not None:
                    os.write(self.descriptor, line)

        # A pipe that nobody reads must not keep the job from being ended.
        with contextlib.suppress(RuntimeError):
            writer = threading.Thread(target=write, daemon=True)
            writer.start()
            writer.join(_WRITE_PATIENCE)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _serve(
    connection: socket, settings: Settings, stderr: _JobStderr, reporter: "Reporter | None"
) -> None:
    message, attachments, _, _ = connection.recvmsg(_LARGEST_BRIEF, CMSG_LEN(64))
    if not message:
        return
    # Leave the processor to the job while it starts.
    time.sleep(0.002)
    brief = json.loads(message)
    claim = decode_claim(brief["record"].encode(), brief["id"], os.geteuid())
    if claim is None or claim.process is None:
        return
    descriptors = array.array("i", attachments[0][2])
    kept = KeptFiles(descriptors[: brief["marks"]], *descriptors[brief["marks"] :])
    folder = Folder(f"/proc/self/fd/{kept.marked[0]}/.")
    gpus = [Gpu(uuid=uuid, index=at, mig_index=mig, name="") for uuid, at, mig in brief["gpus"]]
    meter = PeakMeter(claim, gpus, find_backend(*brief["backend"]))
    meter.start(on_sample=reporter.on_growth(meter) if reporter else None, folder=folder)

    enforcer = Enforcer(claim, folder, meter, settings, stderr.tell)
    has_limits = isinstance(claim.holder, Command) and bool(claim.time_limit or claim.budgets)
    if not has_limits:
        stderr.close()

    def on_exit() -> None:
        # A launcher waits for these to close, and must not have to wait for the job's children.
        stderr.close()
        if reporter:
            reporter.close()

    watch_claim(claim, folder, kept, meter, [enforcer.check] if has_limits else [], on_exit)
    enforcer.finish()
