"""The memory that this process still has on a GPU when its claim ends."""

import gc
import os

from gpuselect._claims.claimant import Grant
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.caches import return_idle_memory
from gpuselect._pinning.warning import warn_caller
from gpuselect._units import GIB, format_size

# Well above a CUDA context with its libraries, which stays for as long as the process does.
_MUCH = 2 * GIB


def free_leftovers(grant: Grant, meter: PeakMeter) -> None:
    """Empty the frameworks' caches before the next job comes, and warn if much stays behind.

    The meter's latest sample must be fresh.
    """
    if grant.outer or not grant.machine.backend.is_real:
        return
    for gpu in grant.gpus:
        return_idle_memory(gpu)
        if _is_held_by_another_claim(gpu) or not _holds_much(meter, gpu):
            continue
        # Tensors in reference cycles, as in most models, are freed only by a collection.
        gc.collect()
        return_idle_memory(gpu)
        if _holds_much(meter, gpu):
            warn_caller(
                f"this process still holds {format_size(meter.used[gpu.uuid])} on GPU "
                f"{short_name(gpu)} as its claim ends, and the next job there may run out of "
                "memory; delete your tensors before the claim ends, or end the process"
            )


def _holds_much(meter: PeakMeter, gpu: Gpu) -> bool:
    """The GPU is read again only if the last sample showed much, which is rare."""
    return (
        meter.used.get(gpu.uuid, 0) > _MUCH
        and meter.finish()
        and meter.used.get(gpu.uuid, 0) > _MUCH
    )


def _is_held_by_another_claim(gpu: Gpu) -> bool:
    live = (held for held in list(registry.active) if held.pid == os.getpid())
    return any(gpu.uuid in held.grant.record.gpus for held in live)
