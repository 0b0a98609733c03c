"""The small detached process that watches a job which gpuselect has become, or a hook's shell.

If it is killed, the claim lasts as before. Only its limits are then not enforced, and its end and
peak may be missing from the history.
"""

import array
import contextlib
import json
import os
import sys

# The full socket module would add 3 ms to the start of every job.
from _socket import AF_UNIX, SCM_RIGHTS, SOCK_SEQPACKET, SOL_SOCKET, socketpair
from typing import TYPE_CHECKING

from gpuselect._claims.claimant import Grant
from gpuselect._claims.job_processes import WATCHER_NAME
from gpuselect._detaching import detach
from gpuselect._records import Command
from gpuselect._settings import Settings
from gpuselect._store.format import encode_claim

if TYPE_CHECKING:
    from gpuselect._ranks.reporter import Reporter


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
                    keep = [theirs.fileno(), *([reporter.descriptor] if reporter else [])]
                    detach(keep, WATCHER_NAME)
                    from gpuselect._jobs.watcher_main import serve

                    serve(theirs, settings, reporter)
            finally:
                os._exit(0)
        theirs.close()

    def watch(self, grant: Grant) -> None:
        files, claim = grant.files, grant.record
        # Whoever reads the job's stderr waits for every copy of it, so only a watcher that may
        # have something to say gets one.
        has_limits = isinstance(claim.holder, Command) and bool(claim.time_limit or claim.budgets)
        stderr = [2] if has_limits and sys.__stderr__ else []
        brief = {
            "id": claim.id,
            "record": encode_claim(claim).decode(),
            "gpus": [(gpu.uuid, gpu.index, gpu.mig_index) for gpu in grant.gpus],
            "backend": [grant.machine.backend.name, grant.machine.backend.description],
            "marks": len(files.marked()),
            "has_limits": has_limits,
            "has_stderr": bool(stderr),
        }
        descriptors = array.array("i", [*files.marked(), *filter(None, [files.bell()]), *stderr])
        with contextlib.suppress(OSError):
            self._socket.sendmsg(
                [json.dumps(brief).encode()], [(SOL_SOCKET, SCM_RIGHTS, descriptors)]
            )
        self._socket.close()
        with contextlib.suppress(ChildProcessError):
            if self._child:
                os.waitpid(self._child, 0)
