"""Finding all the processes of a job, and ending them.

A process belongs to a job if it is one of the job's first processes, carries the job's tag, has
the job's claim in its environment, or descends from such a process. The tag finds those that have
left the session, lost their parent and cleared their environment.
"""

import contextlib
import os
import resource
import signal
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._processes import Process
from gpuselect._records import ClaimRecord

WATCHER_NAME = "gpuselect-watch"
DISPATCHER_NAME = "gpuselect-jobs"
# The seconds between SIGTERM and SIGKILL when a job is cancelled.
CANCEL_GRACE = 10.0

# The tag is kept in the limit on file locks. Every child inherits that limit, and Linux has not
# enforced it since 2.4, so its value has no effect on the job.
_RLIMIT_LOCKS = 10
_TAG_BASE = 2**62
# A killed process can stay for a while in the driver, or for ever on a dead file server.
_KILL_PATIENCE = 30.0
_TMUX_SERVER = "tmux: server"
# A tmux server starts its first pane within this many seconds of its own start.
_FIRST_PANE_DELAY = 2


class JobIdentity(NamedTuple):
    """What a job's processes are recognized by."""

    uid: int
    # The ID of its claim, and those of the claims inside it.
    claim_ids: frozenset[str]
    # The processes that hold those claims.
    holders: frozenset[Process]


def identify_job(claim: ClaimRecord, claims: Iterable[ClaimRecord]) -> JobIdentity:
    """The job that holds this claim. `claims` are all the live ones."""
    uid = os.geteuid() if claim.uid is None else claim.uid
    own = [claim, *(each for each in claims if claim.id in each.outer and each.uid == uid)]
    holders = frozenset(each.process for each in own if each.process)
    return JobIdentity(uid, frozenset(each.id for each in own), holders)


def tag_process(pid: int, claim_id: str | None) -> None:
    """Tag a process and its future children as a claim's. None takes the tag off."""
    # Under a lower hard limit there is no tag, and the environment and ancestry have to do.
    with contextlib.suppress(OSError, ValueError):
        hard = resource.prlimit(pid, _RLIMIT_LOCKS)[1]
        soft = hard if claim_id is None else _TAG_BASE + int(claim_id, 16)
        resource.prlimit(pid, _RLIMIT_LOCKS, (soft, hard))


def find_processes(*jobs: JobIdentity, since: int = 0) -> list[Process]:
    """The running processes of these jobs, parents before their children.

    The caller is never among them, and neither is a watcher or a dispatcher. To save time,
    processes are passed over if their `start` is before `since`.
    """
    owners: dict[str | Process, int] = {}
    for job in jobs:
        owners |= dict.fromkeys([*job.claim_ids, *job.holders], job.uid)
    children: dict[int, list[Process]] = defaultdict(list)
    pending: list[Process] = []
    for pid in _processes.all_pids():
        lineage = _processes.lineage(pid)
        if (process := next(lineage, None)) and process.start >= since:
            if parent := next(lineage, None):
                children[parent.pid].append(process)
            if _belongs(process, owners):
                pending.append(process)
    found: set[Process] = set()
    while pending:
        process = pending.pop()
        is_ours = _processes.program_name(process.pid) in (WATCHER_NAME, DISPATCHER_NAME)
        if process not in found and process.pid != os.getpid() and not is_ours:
            found.add(process)
            pending += children[process.pid]
    return sorted(_running(found), key=lambda process: (process.start, process.pid))


def end_processes(jobs: Iterable[JobIdentity], grace: float) -> list[Process]:
    """Send SIGTERM, and SIGKILL to what is left after `grace` seconds. Returns any survivors.

    A tmux server with later panes is spared together with those, and is not a survivor.
    """
    jobs = list(jobs)
    holders = {holder for job in jobs for holder in job.holders}
    found = find_processes(*jobs)
    shared_servers = _shared_tmux_servers(found)
    own_roots = holders | set(filter(None, shared_servers.values()))

    def without_spared(processes: list[Process]) -> list[Process]:
        if not shared_servers:
            return processes
        roots = own_roots | shared_servers.keys()

        def nearest_root(process: Process) -> Process | None:
            return next((each for each in _processes.lineage(process.pid) if each in roots), None)

        return [each for each in processes if nearest_root(each) not in shared_servers]

    left = without_spared(found)
    # A stopped or paused process acts on SIGTERM only once it is continued.
    for number in (signal.SIGTERM, signal.SIGCONT):
        for process in left:
            send_signal(process, number)
    kill_at, pause = time.monotonic() + grace, 0.002
    while left and time.monotonic() < kill_at + _KILL_PATIENCE:
        is_late = time.monotonic() >= kill_at
        if is_late or not _running(left):
            # Look again, for children that were started meanwhile. Those that were found before
            # are kept, since they may have been recognized only by a parent that has now ended.
            left = list({*_running(left), *without_spared(find_processes(*jobs, *_as_jobs(left)))})
        if is_late and not [each for each in left if send_signal(each, signal.SIGKILL)]:
            break
        if left:
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
    return _running(left)


def _shared_tmux_servers(processes: Iterable[Process]) -> dict[Process, Process | None]:
    """The tmux servers that may serve more than the job, each with the pane that is the job's.

    One server runs all of a user's sessions, and they inherit the tag of the job that happened to
    start it. Only the first pane is sure to be that job's, and it may have ended.
    """
    shared: dict[Process, Process | None] = {}
    for server in processes:
        if _processes.program_name(server.pid) == _TMUX_SERVER:
            panes = list(filter(None, map(_processes.find, _processes.children(server.pid))))
            latest_start = server.start + _FIRST_PANE_DELAY * os.sysconf("SC_CLK_TCK")
            first = panes[0] if panes and panes[0].start <= latest_start else None
            if any(pane != first for pane in panes):
                shared[server] = first
    return shared


def is_kept_by_spared(job: JobIdentity) -> bool:
    """Whether the caller or a tmux server, which `end_processes` spared, may keep the claim."""
    names = (_processes.program_name(each.pid) for each in find_processes(job))
    return _tag_of(os.getpid()) in job.claim_ids or _TMUX_SERVER in names


def send_signal(process: Process, number: int) -> bool:
    """Signal the process, unless its PID has since gone to another. False if that failed."""
    with contextlib.suppress(OSError):
        if _processes.is_running(process):
            os.kill(process.pid, number)
            return True
    return False


def _belongs(process: Process, owners: dict[str | Process, int]) -> bool:
    """Anyone can write a claim that names another's process, so the owner must match as well."""
    uid = _real_uid(process.pid)
    if uid is None or uid not in owners.values():
        return False
    return (
        owners.get(process) == uid
        or owners.get(_tag_of(process.pid)) == uid
        or owners.get(_processes.environment(process.pid).get(CLAIM_VARIABLE, "")) == uid
    )


def _tag_of(pid: int) -> str:
    limit = first_value(pid, "limits", "Max file locks")
    return f"{int(limit) - _TAG_BASE:08x}" if limit.isdigit() else ""


def _real_uid(pid: int) -> int | None:
    uid = first_value(pid, "status", "Uid:")
    return int(uid) if uid else None


def first_value(pid: int, file: str, key: str) -> str:
    """The word after `key` in one of a process's files in /proc, or "" if there is none."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{file}", errors="replace") as lines:
        return next((line[len(key) :].split()[0] for line in lines if line.startswith(key)), "")
    return ""


def _as_jobs(processes: Iterable[Process]) -> list[JobIdentity]:
    uids = ((each, _real_uid(each.pid)) for each in _running(processes))
    return [
        JobIdentity(uid, frozenset(), frozenset([each])) for each, uid in uids if uid is not None
    ]


def _running(processes: Iterable[Process]) -> list[Process]:
    return [process for process in processes if _processes.is_running(process)]
