"""The small detached process that watches a job which gpuselect has become, or a hook's shell.

It records the job's end and peak memory, and keeps the claim's marks, by which other containers
see a claim whose files are closed. In its own PID namespace, no claim depends on it.
"""

import array
import contextlib
import json
import os
import signal
import time

# The full socket module would add 3 ms to the start of every job.
from _socket import AF_UNIX, CMSG_LEN, SCM_RIGHTS, SOCK_SEQPACKET, SOL_SOCKET, socket, socketpair
from typing import TYPE_CHECKING

from gpuselect import _processes
from gpuselect._claims.claimant import Grant
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._records import ClaimRecord
from gpuselect._store import history, marks, names
from gpuselect._store.folder import Folder
from gpuselect._store.format import decode_claim, encode_claim
from gpuselect._store.lease import remove_files, ring_bell, was_released
from gpuselect._store.scan import read_claim
from gpuselect._store.wakeup import Wakeup

if TYPE_CHECKING:
    from gpuselect._ranks.reporter import Reporter

_HISTORY_PERIOD = 1.0
_REPORT_PERIOD = 0.05
_NAP = 30.0
_LARGEST_BRIEF = 2**17


class Watcher:
    """Forked before the claim is made, so that starting the job costs it only one message."""

    def __init__(self, reporter: "Reporter | None" = None) -> None:
        self._socket, theirs = socketpair(AF_UNIX, SOCK_SEQPACKET)
        self._child: int | None = None
        # A job runs without a watcher sooner than not at all.
        with contextlib.suppress(OSError):
            self._child = os.fork()
        if self._child == 0:
            try:
                os.setsid()
                # The job must not find a child that it never started.
                if os.fork() == 0:
                    _detach([theirs.fileno(), *([reporter.descriptor] if reporter else [])])
                    _serve(theirs, reporter)
            finally:
                os._exit(0)
        theirs.close()

    def watch(self, grant: Grant) -> None:
        lease = grant.lease
        brief = {
            "id": grant.record.id,
            "record": encode_claim(grant.record).decode(),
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


def _detach(keep: list[int]) -> None:
    """Hold none of the job's pipes, nor its directory."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if descriptor not in (*keep, null):
                os.dup2(null, descriptor) if descriptor <= 2 else os.close(descriptor)
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("gpuselect-watch")


def _serve(connection: socket, reporter: "Reporter | None") -> None:
    message, attachments, _, _ = connection.recvmsg(_LARGEST_BRIEF, CMSG_LEN(64))
    if not message:
        return
    # Leave the processor to the job while it starts.
    time.sleep(0.002)
    brief = json.loads(message)
    descriptors = array.array("i", attachments[0][2])
    marked, bells = descriptors[: brief["marks"]], descriptors[brief["marks"] :]
    record = decode_claim(brief["record"].encode(), brief["id"], os.geteuid())
    if record is None or record.process is None:
        return
    folder = Folder(f"/proc/self/fd/{marked[0]}/.")
    gpus = [Gpu(index=0, uuid=uuid, name="") for uuid in record.gpus]
    meter = PeakMeter(record, gpus, find_backend(*brief["backend"]))
    meter.start(
        _REPORT_PERIOD if reporter else _HISTORY_PERIOD,
        reporter.on_growth(meter) if reporter else None,
    )

    wakeup = Wakeup()
    while _processes.is_running(record.process) and not was_released(folder, record.id):
        wakeup.sleep(folder, [record], _NAP)
    # Children may go on. The bell must hang up with them, and the launcher not wait for this.
    for descriptor in bells:
        os.close(descriptor)
    if reporter:
        reporter.close()
    while _is_still_held(folder, record):
        wakeup.sleep(folder, [record], _NAP)

    meter.stop()
    history.append(folder, record, time.time(), meter.peak)
    # With its record gone, the marks are all that shows the claim of the job's children.
    if record.id + names.CLAIM in folder or was_released(folder, record.id):
        for descriptor in marked:
            marks.clear(descriptor)
    ring_bell(folder, record.id)
    remove_files(folder, record)


def _is_still_held(folder: Folder, record: ClaimRecord) -> bool:
    return any(read_claim(folder, record.id, suffix)[1] for suffix in (names.CLAIM, names.PAUSED))
