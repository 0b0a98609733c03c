"""Whose memory is on the GPUs: the driver's processes, matched to claims."""

import os
from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._devices.gpu import Gpu
from gpuselect._records import ClaimRecord, Process
from gpuselect._scheduling.snapshot import Owner


def find_owners(
    gpus: Sequence[Gpu], claims: Sequence[ClaimRecord], described: bool
) -> dict[int, Owner]:
    """By PID. A process that is not known to be running is left out."""
    if described:
        return {process.pid: Owner() for gpu in gpus for process in gpu.processes or ()}
    owners: dict[int, Owner] = {}
    for gpu in gpus:
        lineages = {each.pid: list(_processes.lineage(each.pid)) for each in gpu.processes or ()}
        # In a container, one PID that does not exist here shows that they are all the host's PIDs.
        if not all(lineages.values()) and not _processes.in_host_namespace():
            continue
        for pid, lineage in lineages.items():
            if lineage and pid not in owners and _processes.find(pid):
                uid = _processes.owner(pid)
                owners[pid] = Owner(lineage[0], _claims_of(lineage, uid, claims), uid)
    return owners


def _claims_of(
    lineage: list[Process], uid: int | None, claims: Sequence[ClaimRecord]
) -> frozenset[str]:
    held = [claim for claim in claims if claim.process in lineage]
    if claims and not held and uid is not None and os.geteuid() in (0, uid):
        # An orphan, or a job in a reservation, is tied to its claim only by its environment.
        named = _processes.environment(lineage[0].pid).get(CLAIM_VARIABLE)
        held = [claim for claim in claims if claim.id == named and claim.uid in (uid, None)]
    return frozenset(each for claim in held for each in (claim.id, *claim.outer))
