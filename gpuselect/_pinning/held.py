"""The claims that this process holds, and which of them is the calling thread's."""

import functools
import os
import threading
from collections.abc import Callable

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.peak import PeakMeter
from gpuselect._claims.planning import preview
from gpuselect._config import CLAIM_VARIABLE, load_settings
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._devices.nvidia.mask import MASK
from gpuselect._errors import UsageError
from gpuselect._pinning.pin import as_claimed, ordinals_in
from gpuselect._records import PythonCode
from gpuselect._scheduling.request import Request


class Held:
    """One claim of this process, and what it changed."""

    def __init__(self, grant: Grant) -> None:
        self.grant = grant
        self.gpus: tuple[ClaimedGpu, ...] = ()
        self.pid = os.getpid()
        self.thread = threading.current_thread()
        self.meter = PeakMeter(grant.record, grant.gpus, grant.machine.backend)
        self.enforced = False
        self.previous_variables: dict[str, str | None] = {}
        self.undo: list[Callable[[], object]] = []


# In the order of their making. The lock also keeps a thread from starting CUDA under a mask that
# the main thread is about to change.
active: list[Held] = []
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def innermost() -> Held | None:
    """The calling thread's latest claim, or else the main thread's."""
    claims = active[::-1]
    for thread in (threading.current_thread(), threading.main_thread()):
        for held in claims:
            if held.thread is thread:
                return held
    return None


def held_gpus() -> tuple[ClaimedGpu, ...]:
    if held := innermost():
        return held.gpus
    claim_id = os.environ.get(CLAIM_VARIABLE)
    return _inherited_gpus(claim_id, os.environ.get(MASK)) if claim_id else ()


def current_gpu() -> ClaimedGpu | None:
    """The caller's claimed GPU (the first of several), or None if it has none."""
    return next(iter(held_gpus()), None)


@functools.cache
def _inherited_gpus(_claim_id: str, _mask: str | None) -> tuple[ClaimedGpu, ...]:
    """The GPUs that `run`, the hook or a parent process claimed for this one."""
    claimant = Claimant(PythonCode, _processes.this_process(), os.environ)
    match = preview(Request(), claimant, load_settings()).match
    outer, ordinals = match.outer, ordinals_in(match.fence)
    gpus = {gpu.uuid: gpu for gpu in match.machine.gpus}
    return tuple(
        as_claimed(gpus[uuid], ordinals[uuid], outer.budget(uuid))
        for uuid in (outer.gpus if outer else ())
        if outer and uuid in ordinals
    )


def on_release(gpu: ClaimedGpu, callback: Callable[[], object]) -> None:
    """Run the callback when the claim on this GPU ends, if that is before the process does."""
    with lock:
        holders = [held for held in reversed(active) if any(each is gpu for each in held.gpus)]
        if holders:
            holders[0].undo.append(callback)
        elif not any(each is gpu for each in held_gpus()):
            raise UsageError(
                "that GPU is not claimed; use it inside `with claim_best_gpu() as gpu:`"
            )
