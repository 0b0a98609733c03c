"""Whose memory is on the GPUs: the driver's processes, matched to claims."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._devices.gpu import Gpu, capacity
from gpuselect._processes import Process
from gpuselect._store.record import Record
from gpuselect._units import MIB

CLAIM_VARIABLE = "GPUSELECT_CLAIM"


class Owner(NamedTuple):
    """A process on a GPU that is known to be running. One that is not is simply left out."""

    process: Process | None = None
    # The claims that it works under, outer ones included.
    claims: frozenset[str] = frozenset()


def find_owners(gpus: Sequence[Gpu], claims: Sequence[Record], described: bool) -> dict[int, Owner]:
    if described:
        return {process.pid: Owner() for gpu in gpus for process in gpu.processes or ()}
    owners: dict[int, Owner] = {}
    for gpu in gpus:
        lineages = {each.pid: list(_processes.lineage(each.pid)) for each in gpu.processes or ()}
        # In a container, one PID that is not here shows that the driver numbers them as the host.
        if not all(lineages.values()) and not _processes.in_host_namespace():
            continue
        for pid, lineage in lineages.items():
            if lineage and pid not in owners and _processes.find(pid):
                owners[pid] = Owner(lineage[0], _claims_of(lineage, claims))
    return owners


def _claims_of(lineage: list[Process], claims: Sequence[Record]) -> frozenset[str]:
    # A gang's process is its launcher, whose other children are not its ranks.
    held = [claim for claim in claims if claim.kind != "gang" and claim.process in lineage]
    pid = lineage[0].pid
    if claims and not held and (uid := _processes.owner(pid)) is not None:
        # Orphans and the jobs of a reservation have only their environment to show.
        named = (
            _processes.environment(pid).get(CLAIM_VARIABLE) if os.geteuid() in (0, uid) else None
        )
        held = [claim for claim in claims if claim.id == named and claim.uid == uid]
    return frozenset(each for claim in held for each in (claim.id, *claim.outer))


def unexplained_memory(gpu: Gpu, owners: Mapping[int, Owner]) -> int:
    """Memory in use that belongs to no process known to be running."""
    whole = capacity(gpu)
    if whole is None or gpu.memory_free is None:
        return 0
    computing = (each for each in gpu.processes or () if not each.graphics)
    known = sum(each.memory or 0 for each in computing if each.pid in owners)
    return max(0, whole - gpu.memory_free - known)


def driver_overhead(gpu: Gpu) -> int:
    """The most memory that may go unexplained on a GPU with nobody on it."""
    unreported_reserve = (gpu.memory_total or 0) // 50 if gpu.memory_reserved is None else 0
    return 256 * MIB + unreported_reserve


def memory_used_by(claim_id: str, gpu: Gpu, owners: Mapping[int, Owner]) -> int | None:
    """What a claim's processes hold on a GPU; None where the driver's answers do not show it."""
    if gpu.processes is None:
        return None
    own = [each for each in gpu.processes if claim_id in owners.get(each.pid, Owner()).claims]
    if own:
        sizes = [each.memory for each in own]
        return None if None in sizes else sum(filter(None, sizes))
    strays = any(each.pid not in owners and not each.graphics for each in gpu.processes)
    return None if strays or unexplained_memory(gpu, owners) > driver_overhead(gpu) else 0
