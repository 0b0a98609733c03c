"""A PID for each claim and waiter that means something to the person who is looking.

The PID in a record may have ended, leaving a child to keep the claim. Or it may be a container's
own number, which here belongs to some other process.
"""

import functools

from gpuselect import _processes
from gpuselect._claims.job_processes import processes_of
from gpuselect._records import ClaimRecord, Process, Unknown, Waiter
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
        job = ClaimRecord(request.id, request.uid, Unknown(process), ())
        on_gpus = (pid for pid, owner in self._owners.items() if request.id in owner.claims)
        return next(on_gpus, None) or next((each.pid for each in processes_of(job)), None)

    def _pid_outside_container(self, process: Process) -> int | None:
        started_together = self._pids_by_start.get(process.start, ())
        matches = [pid for pid in started_together if _is_same_process(pid, process)]
        return matches[0] if len(matches) == 1 else None

    @functools.cached_property
    def _pids_by_start(self) -> dict[int, list[int]]:
        pids: dict[int, list[int]] = {}
        for process in filter(None, map(_processes.find, _processes.all_pids())):
            pids.setdefault(process.start, []).append(process.pid)
        return pids


def _is_same_process(pid: int, process: Process) -> bool:
    # This gives the PID in our namespace, and then in each namespace further in.
    inner = _processes.values(pid, "status", "NSpid:")[1:]
    # Only root and the process's owner may read its namespace.
    return inner[-1:] == [str(process.pid)] and process.space.endswith(
        _processes.link(pid, "ns/pid")
    )
