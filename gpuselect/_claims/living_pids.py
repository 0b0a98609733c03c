"""A PID for each claim and waiter that means something to the person who is looking.

The PID in a record may have ended, leaving a child to keep the claim. Or it may be a container's
own number, which here belongs to some other process.
"""

import contextlib
import functools
import os

from gpuselect import _processes
from gpuselect._claims.job_processes import JobIdentity, find_processes
from gpuselect._records import ClaimRecord, Process, Waiter
from gpuselect._scheduling.snapshot import Snapshot


class LivingPids:
    def __init__(self, snapshot: Snapshot) -> None:
        self._owners = snapshot.owners

    def of(self, request: ClaimRecord | Waiter) -> int | None:
        """None if no process of it can be seen from here."""
        process = request.process
        if process is None or request.uid is None:
            return None
        if not process.space.startswith(_processes.boot_id()):
            # The record is from another boot, whose processes cannot be looked up.
            return process.pid
        if process.space == _processes.own_space():
            if _processes.is_running(process) is not False:
                return process.pid
        elif pid := self._pid_outside_container(process):
            return pid
        job = JobIdentity(request.uid, frozenset([request.id]), frozenset())
        on_gpus = (pid for pid, owner in self._owners.items() if request.id in owner.claims)
        return next(on_gpus, None) or next((each.pid for each in find_processes(job)), None)

    def _pid_outside_container(self, process: Process) -> int | None:
        started_together = self._pids_by_start.get(process.start, ())
        matches = [pid for pid in started_together if _is_same_process(pid, process)]
        return matches[0] if len(matches) == 1 else None

    @functools.cached_property
    def _pids_by_start(self) -> dict[int, list[int]]:
        pids: dict[int, list[int]] = {}
        for name in filter(str.isdigit, os.listdir("/proc")):
            if process := _processes.find(int(name)):
                pids.setdefault(process.start, []).append(process.pid)
        return pids


def _is_same_process(pid: int, process: Process) -> bool:
    # Only root and the process's owner may read its namespace.
    with contextlib.suppress(OSError):
        if not process.space.endswith(os.readlink(f"/proc/{pid}/ns/pid")):
            return False
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        # The line gives the PID in our namespace, and then in each namespace further in.
        inner = next((line.split()[2:] for line in status if line.startswith(b"NSpid:")), [])
        return inner[-1:] == [b"%d" % process.pid]
    return False
