"""The memory that this process still has on a GPU when its claim ends."""

import contextlib
import gc
import os
import threading

from gpuselect._claims.claimant import Grant
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._messages import warning_for_caller
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.caches import return_idle_memory
from gpuselect._units import GIB, format_size

# Well above a CUDA context with its libraries, which stays for as long as the process does.
_MUCH = 2 * GIB
_SECONDS_TO_END = 2.0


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
            _warn_unless_ending(meter, gpu)


def _warn_unless_ending(meter: PeakMeter, gpu: Gpu) -> None:
    """Most scripts end soon after their claim, and that frees the memory."""
    warn = warning_for_caller()

    def check() -> None:
        is_ending = not any(each.is_alive() and not each.daemon for each in threading.enumerate())
        if not is_ending and not _is_held_by_another_claim(gpu) and _holds_much(meter, gpu):
            warn(
                f"this process still holds {format_size(meter.used[gpu.uuid])} on GPU "
                f"{short_name(gpu)} after its claim has ended, and the next job there may run out "
                "of memory; delete your tensors before the claim ends, or end the process"
            )

    timer = threading.Timer(_SECONDS_TO_END, check)
    timer.daemon = True
    # From 3.12, Python starts no thread as it exits.
    with contextlib.suppress(RuntimeError):
        timer.start()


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
