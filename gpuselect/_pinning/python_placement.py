"""Placement for a claim that is made in Python, until that claim ends."""

import sys
import threading

from gpuselect._messages import say_once
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._records import Seat
from gpuselect._scheduling.request import Request
from gpuselect._settings import Settings


def attach(held: PinnedClaim, request: Request, _: Settings, seat: Seat | None) -> None:
    """The main thread's claim places the whole process, and another thread's only that thread."""
    is_main = threading.current_thread() is threading.main_thread()
    placement = placement_of(held.grant, request, seat)
    held.undo.append(bind_caller(placement, all_threads=is_main))
    if not placement.variables:
        return
    if not is_main:
        say_once(
            "bind_nic changes nothing here, as all threads share one MPI; claim in the main thread"
        )
    elif _has_mpi_started():
        say_once(
            "bind_nic changes nothing, as MPI has started and chosen its network cards; claim "
            "before importing mpi4py.MPI, or start the job with `gpuselect mpirun --bind-nic`"
        )
    else:
        with registry.lock:
            held.set_variables({**placement.variables})


def _has_mpi_started() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and bool(mpi.Is_initialized())
