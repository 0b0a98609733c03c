"""Finding the claim that a child or a rank repeats. It shares that one instead of waiting."""

from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._devices.gpu import Gpu, capacity
from gpuselect._records import ClaimRecord, Member, PythonCode
from gpuselect._scheduling.request import Request
from gpuselect._units import size_in_bytes


def repeated_claim(
    request: Request,
    claimant: Claimant,
    outer: ClaimRecord | None,
    fence: Sequence[Gpu],
    claims: Sequence[ClaimRecord],
) -> ClaimRecord | None:
    """A spawned worker imports its parent's script again, and with it the parent's claim."""
    if outer:
        return outer if _asks_for_all_of(outer, request, claimant, fence) else None
    # Lightning's ranks reach their script's next claim one by one, and the parent may come last.
    for claim in claims:
        if _is_of_same_launch(claim, claimant) and _asks_for_all_of(
            claim, request, claimant, fence
        ):
            has_no_choice = claim.budgets is None and len(fence) == len(claim.gpus)
            if claimant.reruns_script or has_no_choice:
                return claim
    return None


def _asks_for_all_of(
    claim: ClaimRecord, request: Request, claimant: Claimant, fence: Sequence[Gpu]
) -> bool:
    if not isinstance(claim.holder, PythonCode | Member) or claim.process == claimant.process:
        return False
    gpus = [gpu for gpu in fence if gpu.uuid in claim.gpus]
    if not (request.gpu_count or 1) == len(gpus) == len(claim.gpus):
        return False
    memory = request.memory
    return memory is None or all(
        size_in_bytes(memory, capacity(gpu) or 0) >= (claim.budget(gpu.uuid) or float("inf"))
        for gpu in gpus
    )


def _is_of_same_launch(claim: ClaimRecord, claimant: Claimant) -> bool:
    if claim.rank is None or claim.seat is not None or claim.process is None:
        return False
    if claimant.rank:
        return claim.rank.launch == claimant.rank.launch and not claim.rank.is_same(claimant.rank)
    return claim.process.pid in _processes.children(claimant.process.pid)
