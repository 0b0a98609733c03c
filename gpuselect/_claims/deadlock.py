"""Recognising a wait that only the waiter's own job could end, and never will."""

import itertools
from collections.abc import Collection, Sequence

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._devices.gpu import Gpu, capacity, with_readings
from gpuselect._errors import Problem
from gpuselect._messages import plural
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._scheduling.load import is_beyond_context
from gpuselect._scheduling.plan import Start, make_plan
from gpuselect._scheduling.snapshot import Snapshot

# Where the kernel has a process sleep while it waits for a child, or for that child's output.
_WAITING_FOR_CHILD = ("do_wait", "pipe_read", "anon_pipe_read", "do_poll", "poll_schedule_timeout")


def why_endless(snapshot: Snapshot, waiter: Waiter, claimant: Claimant) -> Problem | None:
    """None unless the request could not start even after all else had ended."""
    pools = [each for each in snapshot.claims if each.id in claimant.lasting]
    team = [each for each in snapshot.claims if claimant.team and each.team == claimant.team]
    parents = set() if claimant.starts_process else _blocked_parents(snapshot, waiter, claimant)
    if not (pools or team or parents) or _could_start(snapshot, waiter, [*pools, *team], parents):
        return None
    if not _could_start(snapshot, waiter, (), ()):
        return None
    if team:
        return Problem(
            f"the GPUs are full with {plural(len(team), 'worker')} of this test run, which keep "
            "them until it ends",
            "start fewer workers, or give each a smaller memory",
        )
    if pools:
        return Problem(
            "it needs GPUs that a pool of this thread holds",
            "shut the pool down first, or claim all the GPUs with claim_gpus and make the pool "
            "inside that",
        )
    return Problem(
        f"process {min(parents)} keeps the GPU memory that it needs, and is waiting for it",
        "free that memory first, or ask for less with memory",
    )


def _blocked_parents(snapshot: Snapshot, waiter: Waiter, claimant: Claimant) -> set[int]:
    """Those above the claimant that hold GPU memory, and do nothing but wait for it to end."""
    listed = (each for gpu in snapshot.machine.gpus for each in gpu.processes or ())
    owners = (
        (each.pid, snapshot.owners.get(each.pid)) for each in listed if is_beyond_context(each)
    )
    # A claim of another of its threads will end by itself.
    holding = {
        pid
        for pid, owner in owners
        if owner and (owner.former or owner.claims) and owner.claims.issubset(waiter.outer)
    }
    above = (each.pid for each in _processes.lineage(claimant.process.pid)) if holding else ()
    return holding & {*itertools.takewhile(_waits_for_only_child, list(above)[1:])}


def _waits_for_only_child(pid: int) -> bool:
    is_waiting = _processes.read(pid, "wchan").startswith(_WAITING_FOR_CHILD)
    return is_waiting and len(_processes.children(pid)) == 1


def _could_start(
    snapshot: Snapshot, waiter: Waiter, claims: Sequence[ClaimRecord], pids: Collection[int]
) -> bool:
    """Whether it could start beside only these claims and processes, and its outer claims."""

    def emptied(gpu: Gpu) -> Gpu:
        kept = tuple(each for each in gpu.processes or () if each.graphics or each.pid in pids)
        whole, used = capacity(gpu), sum(each.memory or 0 for each in kept if not each.graphics)
        free = None if whole is None or gpu.memory_free is None else whole - used
        return with_readings(gpu, processes=kept, memory_free=free, utilization=0)

    alone = snapshot._replace(
        machine=snapshot.machine._replace(gpus=tuple(map(emptied, snapshot.machine.gpus))),
        claims=[each for each in snapshot.claims if each in claims or each.id in waiter.outer],
        waiters=[waiter._replace(gang=None)],
        drains=(),
        settling=frozenset(),
    )
    return isinstance(make_plan(alone).verdicts[waiter.id], Start)
