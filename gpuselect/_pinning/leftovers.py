"""The memory that this process still has on a GPU when its claim ends."""

import contextlib
import gc
import os
import sys
from collections.abc import Sequence

from gpuselect._claims.claimant import Grant
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import GpuSelectError
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.caches import read_caches, return_idle_memory
from gpuselect._scheduling.load import BARE_CONTEXT
from gpuselect._store import names
from gpuselect._store.claim_files import keep_as_former
from gpuselect._units import GIB, MIB

# The kernels and libraries that a program has loaded can take a context past the usual size.
_LARGEST_CONTEXT = 2 * GIB
# cuBLAS keeps its workspace for good.
_WORKSPACE = 256 * MIB
# By PID and GPUs, the ID of the latest former claim. A loop of blocks needs only that one.
_former: dict[tuple[int, tuple[str, ...]], str] = {}


def free_leftovers(grant: Grant, meter: PeakMeter) -> None:
    """Empty the frameworks' caches before the next job comes, and protect what stays behind.

    The meter's latest sample must be fresh.
    """
    if not grant.machine.backend.is_real:
        return
    for gpu in grant.gpus:
        return_idle_memory(gpu)
    last_on = [gpu for gpu in grant.gpus if not _is_held_by_another_claim(gpu)]
    if not any(_holds_much(meter, gpu) for gpu in last_on):
        return
    # Tensors in reference cycles, as in most models, are freed only by a collection.
    gc.collect()
    for gpu in last_on:
        return_idle_memory(gpu)
    if any(_holds_much(meter, gpu) for gpu in last_on):
        folder, key = grant.files.folder, (os.getpid(), grant.record.gpus)
        keep_as_former(folder, grant.record._replace(context_size=_context_size(meter, last_on)))
        if key in _former:
            folder.remove(_former[key] + names.FORMER)
        _former[key] = grant.record.id


def _context_size(meter: PeakMeter, gpus: Sequence[Gpu]) -> int | None:
    """What the process holds beyond its frameworks' memory, which nothing but its exit can free."""
    if not (sys.modules.get("torch") or sys.modules.get("cupy")):
        return None
    with contextlib.suppress(AttributeError, RuntimeError, GpuSelectError):
        rest = (meter.used.get(g.uuid, 0) - read_caches(g, find_largest=False).held for g in gpus)
        return min(max(0, *rest) + _WORKSPACE, _LARGEST_CONTEXT)
    return None


def _holds_much(meter: PeakMeter, gpu: Gpu) -> bool:
    """The GPU is read again only if the last sample showed much."""
    return (
        meter.used.get(gpu.uuid, 0) > BARE_CONTEXT
        and meter.finish()
        and meter.used.get(gpu.uuid, 0) > BARE_CONTEXT
    )


def _is_held_by_another_claim(gpu: Gpu) -> bool:
    live = (held for held in list(registry.active) if held.pid == os.getpid())
    return any(gpu.uuid in held.grant.record.gpus for held in live)
