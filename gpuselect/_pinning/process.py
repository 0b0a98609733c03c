"""Claiming for this process, and pinning it or the calling thread."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Mapping

from gpuselect._claims import fence
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._config import Settings
from gpuselect._devices.gpu import ClaimedGpu, Gpu, Machine, name_gpus
from gpuselect._pinning import held as registry
from gpuselect._pinning import pin
from gpuselect._pinning.held import Held
from gpuselect._pinning.limits.calls import apply_limits
from gpuselect._pinning.python_placement import place_caller
from gpuselect._scheduling.rank_map import Seat
from gpuselect._scheduling.request import Request
from gpuselect._store import history

_SAMPLING_PERIOD = 1.0


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def gpus_in_sight(machine: Machine, through_cuda: bool) -> list[Gpu] | None:
    """What CUDA shows this process, or None if it has not started. `through_cuda` starts it."""
    with registry.lock:
        return machine.backend.runtime_gpus(machine, start=through_cuda)


def from_this_thread(claimant: Claimant) -> Claimant:
    main = on_main_thread()
    outer = registry.innermost()
    return claimant._replace(
        runtime_gpus=functools.partial(gpus_in_sight, through_cuda=not main),
        thread=None if main else threading.get_native_id(),
        inside=claimant.inside or (outer.grant.record.id if outer else None),
    )


def hold(
    request: Request, claimant: Claimant, settings: Settings, seat: Seat | None = None
) -> Held:
    """Claim and pin. `seat` is a pool worker's place."""
    claimant = from_this_thread(claimant)
    while True:
        held = Held(acquire(request, claimant, settings))
        try:
            with registry.lock:
                registry.active.append(held)
                pinned = _pin(held, request, claimant)
            if pinned:
                place_caller(held, request, seat)
                held.meter.start(_SAMPLING_PERIOD)
                if request.preemptible or request.pause_idle is not None:
                    from gpuselect._pausing.python_claim import allow_pausing

                    held.undo.append(allow_pausing(held.grant, request, settings))
                return held
        except BaseException:
            let_go(held)
            raise
        let_go(held)


def let_go(held: Held) -> None:
    """Undo the pinning and end the claim. In a forked child, that is the parent's to do."""
    with registry.lock:
        if held.pid != os.getpid():
            return
        held.pid = 0
    with contextlib.ExitStack() as steps:
        # In reverse order, and each whatever the others raise.
        steps.callback(held.grant.lease.release)
        steps.callback(_log, held)
        steps.callback(_unpin, held)
        for undo in held.undo:
            steps.callback(undo)
        held.meter.stop()
        held.meter.sample()


@atexit.register
def _log_unreleased_claims() -> None:
    """They end with the process and its forked children, but only this process knows their peak."""
    for held in registry.active:
        if held.pid == os.getpid():
            held.meter.stop()
            held.meter.sample()
            _log(held)


def _log(held: Held) -> None:
    # A claim that was sampled only as it ended shows nothing of its peak by holding nothing.
    history.append(held.grant.lease.folder, held.grant.record, time.time(), held.meter.peak or None)


def _pin(held: Held, request: Request, claimant: Claimant) -> bool:
    """False if another thread has meanwhile started CUDA without the claimed GPUs."""
    grant = held.grant
    backend = grant.machine.backend
    seen = backend.runtime_gpus(grant.machine)
    started = seen is not None
    narrows = on_main_thread() and not started
    shown = pin.gpus_to_show(grant, claimant) if narrows else grant.fence
    ordinals = pin.ordinals_in(shown)
    if seen is not None:
        ordinals = pin.ordinals_in(seen)
        if any(gpu.uuid not in ordinals for gpu in grant.gpus):
            return False
        if on_main_thread() and len(seen) > len(pin.gpus_to_show(grant, claimant)):
            _warn_too_late(grant, ordinals)
    held.gpus = pin.claimed_gpus(grant, ordinals)

    if on_main_thread():
        variables = pin.pin_variables(grant, request, claimant)
        kept = () if narrows else (*backend.mask_names, fence.VARIABLE)
        _set_variables(held, {name: variables[name] for name in variables if name not in kept})
    ordinal = held.gpus[0].ordinal
    if ordinal is not None and (started or ordinal > 0):
        restore = backend.make_current(ordinal)
        held.undo.append(functools.partial(_restore_context, held.thread, restore))
    held.enforced = pin.is_enforced(grant, request)
    apply_limits(_budgets())
    return True


def _warn_too_late(grant: Grant, ordinals: Mapping[str, int]) -> None:
    if grant.outer and set(grant.outer.gpus) >= {gpu.uuid for gpu in grant.fence}:
        return
    warnings.warn(
        f"CUDA had started before GPU {name_gpus(grant.gpus)} was claimed, so the others cannot "
        f'be hidden and "cuda:0" may be someone else\'s. Use gpu.torch_device '
        f'("cuda:{ordinals[grant.gpus[0].uuid]}"), or claim sooner: before '
        "torch.cuda.is_available() or any other use of CUDA",
        RuntimeWarning,
        stacklevel=_frames_to_the_caller(),
    )


def _frames_to_the_caller() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("gpuselect."):
        frame, level = frame.f_back, level + 1
    return level


def _restore_context(thread: threading.Thread, restore: Callable[[], None]) -> None:
    if thread is threading.current_thread():
        restore()


def _set_variables(held: Held, variables: Mapping[str, str]) -> None:
    held.previous_variables = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)


def _unpin(held: Held) -> None:
    with registry.lock:
        if held not in registry.active:
            return
        later = registry.active[registry.active.index(held) + 1 :]
        registry.active.remove(held)
        held.grant.machine.backend.note_mask()
        for name, value in held.previous_variables.items():
            # Released out of order: the claim that came next restores it in turn.
            if heir := next((each for each in later if name in each.previous_variables), None):
                heir.previous_variables[name] = value
            elif value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        apply_limits(_budgets())


def _budgets() -> list[ClaimedGpu]:
    """A framework has one limit for each GPU: the sum of this process's innermost budgets on it."""
    enforced = [held for held in registry.active if held.enforced]
    totals: dict[str, ClaimedGpu] = {}
    for held in enforced:
        inner = [
            each.grant.record
            for each in enforced
            if held.grant.record.id in each.grant.record.outer
        ]
        for gpu in held.gpus:
            if not any(gpu.uuid in record.gpus for record in inner):
                before = totals[gpu.uuid].memory_budget or 0 if gpu.uuid in totals else 0
                totals[gpu.uuid] = dataclasses.replace(
                    gpu, memory_budget=before + (gpu.memory_budget or 0)
                )
    return list(totals.values())
