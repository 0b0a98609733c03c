"""Claiming for this process, pinning it or its calling thread or task, and undoing that."""

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import ModuleType

from gpuselect._claims import fence
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.job_processes import tag_process
from gpuselect._devices.gpu import Gpu, Machine, name_gpus
from gpuselect._errors import GpuBusyError
from gpuselect._interrupts import uninterrupted
from gpuselect._messages import warn_caller
from gpuselect._pinning import pin
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.pinned_claims import Caller, PinnedClaim, expects_other_claims, this_caller
from gpuselect._records import Seat
from gpuselect._scheduling.request import Request
from gpuselect._settings import Limits, Settings
from gpuselect._store import history

# Each module has `attach(held, request, settings, seat)`, and is imported only for such requests.
_FEATURES: dict[str, Callable[[Request, Limits], bool]] = {
    "_pinning.budgets": lambda request, _: request.memory is not None,
    "_pinning.python_placement": lambda request, _: request.asks_for_placement(),
    "_supervisor.python_claim": lambda request, _: (
        request.preemptible or request.pause_idle is not None
    ),
    "_supervisor.python_limits": Request.has_limits,
}


def features_of(request: Request, settings: Settings) -> list[ModuleType]:
    names = (name for name, is_wanted in _FEATURES.items() if is_wanted(request, settings.limits))
    return [import_module(f"gpuselect.{name}") for name in names]


def gpus_in_sight(machine: Machine, through_cuda: bool) -> list[Gpu] | None:
    """What CUDA shows this process, or None if it has not started. `through_cuda` starts it."""
    with registry.lock:
        return machine.backend.runtime_gpus(machine, start=through_cuda)


def from_this_thread(claimant: Claimant) -> Claimant:
    """Fill in what depends on the calling thread or task."""
    with registry.lock:
        caller, around = this_caller(), registry.enclosing()
        environment = claimant.environment
        if caller.task or any(held.caller.task for held in registry.active):
            # Other tasks' masks are no fence for this caller, neither now nor while it waits.
            others = [held for held in registry.active if held.caller.task and held not in around]
            environment = registry.environment_without(others)
    is_main = caller.is_on_main_thread
    return claimant._replace(
        environment=environment,
        runtime_gpus=functools.partial(gpus_in_sight, through_cuda=not is_main),
        thread=None if is_main else threading.get_native_id(),
        in_task=caller.task is not None,
        inside=claimant.inside or (around[-1].grant.record.id if around else None),
    )


def hold(
    request: Request, claimant: Claimant, settings: Settings, seat: Seat | None = None
) -> PinnedClaim:
    """Claim and pin. `seat` is a pool worker's place.

    To be safe from Ctrl-C, call it and store its result inside `uninterrupted()`.
    """
    # They are imported before the wait, during which an upgrade could replace them.
    features_of(request, settings)
    while True:
        asker = from_this_thread(claimant)
        grant = acquire_blocking(request, asker, settings)
        if held := adopt(grant, request, asker, settings, seat):
            return held


def acquire_blocking(request: Request, claimant: Claimant, settings: Settings) -> Grant:
    """A wait blocks the event loop, so other tasks could never release what it waits for."""
    others = registry.of_other_tasks(this_caller(), registry.enclosing())
    has_timeout = request.timeout is not None and math.isfinite(request.timeout)
    if has_timeout or not any(held.caller.is_running_task for held in others):
        return acquire(request, claimant, settings)
    try:
        return acquire(request._replace(timeout=0), claimant, settings)
    except GpuBusyError as error:
        raise GpuBusyError(
            "no GPU is free now, and waiting here would block the other asyncio tasks that hold "
            "GPUs; use `async with`, which lets them run while it waits"
        ) from error


def adopt(
    grant: Grant,
    request: Request,
    claimant: Claimant,
    settings: Settings,
    seat: Seat | None = None,
    others_wait: bool = False,
) -> PinnedClaim | None:
    """Pin the caller to a grant. `others_wait` tells that other tasks are claiming too.

    If another thread has meanwhile started CUDA without these GPUs, they are released again and
    the result is None.
    """
    held = PinnedClaim(grant, this_caller())
    try:
        with uninterrupted():
            with registry.lock:
                registry.register(held)
                is_pinned = _pin(held, request, claimant, others_wait)
            if not is_pinned:
                let_go(held)
                return None
            for feature in features_of(request, settings):
                feature.attach(held, request, settings, seat)
            held.meter.start(folder=grant.files.folder)
        return held
    except BaseException:
        let_go(held)
        raise


def _pin(held: PinnedClaim, request: Request, claimant: Claimant, others_wait: bool) -> bool:
    grant, backend = held.grant, held.grant.machine.backend
    # CUDA reads the mask once, as it starts. After that, `seen` is all that the process can use.
    seen = backend.runtime_gpus(grant.machine)
    if seen is not None and not {gpu.uuid for gpu in seen}.issuperset(grant.record.gpus):
        return False
    own_mask = pin.gpus_to_show(grant, claimant)
    shown = grant.fence
    # The environment belongs to the whole process, so only the main thread changes it.
    if held.caller.is_on_main_thread and (others_wait or shares_thread(held.caller)):
        if seen is None and backend.has_ordinals:
            shown = _mask_for_several_tasks(grant)
            held.set_variables(
                {**backend.mask_variables(shown, grant.machine, request.ids, os.environ)}
            )
    elif held.caller.is_on_main_thread:
        shown = own_mask
        held.undo.append(tag_process(os.getpid(), grant.record))
        variables = pin.stale_variables(grant, claimant)
        variables |= pin.pin_variables(grant, request, claimant)
        too_late = () if seen is None else (*backend.mask_names, fence.VARIABLE)
        held.set_variables({name: variables[name] for name in variables if name not in too_late})
        if seen is not None and len(seen) > len(own_mask):
            _warn_too_late(grant, pin.ordinals_in(seen))

    held.gpus = pin.claimed_gpus(grant, pin.ordinals_in(shown if seen is None else seen))
    ordinal = held.gpus[0].ordinal
    # Before CUDA starts, device 0 is the default anyway, and choosing it would start CUDA.
    if ordinal is not None and (seen is not None or ordinal > 0):
        held.restore_device = backend.make_current(ordinal)
    return True


def shares_thread(caller: Caller) -> bool:
    """Whether other asyncio tasks hold claims, or are likely to."""
    if registry.of_other_tasks(caller, registry.enclosing()):
        return True
    return caller.task is not None and expects_other_claims(caller.task)


def _mask_for_several_tasks(grant: Grant) -> list[Gpu]:
    """All the GPUs that any task may claim, since one mask has to serve them all.

    Those of earlier claims keep their ordinals. The first claim's come first, so that "cuda:0" is
    its own GPU, as it would be if no other task came.
    """
    is_first = not any(held.previous_variables for held in registry.active)
    machine = grant.machine
    leading = grant.gpus if is_first else machine.backend.visible_gpus(machine, os.environ)
    return list({gpu.uuid: gpu for gpu in (*leading, *grant.fence)}.values())


def _warn_too_late(grant: Grant, ordinals: Mapping[str, int]) -> None:
    if grant.outer and set(grant.outer.gpus) >= {gpu.uuid for gpu in grant.fence}:
        return
    warn_caller(
        f"CUDA had started before GPU {name_gpus(grant.gpus)} was claimed, so the others cannot "
        f'be hidden and "cuda:0" may be someone else\'s. Use gpu.torch_device '
        f'("cuda:{ordinals[grant.gpus[0].uuid]}"), or claim sooner: before '
        "torch.cuda.is_available() or any other use of CUDA"
    )


def let_go(held: PinnedClaim) -> None:
    """Undo the pinning and end the claim. In a forked child, that is the parent's to do."""
    with uninterrupted(), contextlib.ExitStack() as steps:
        with registry.lock:
            if held.pid != os.getpid():
                return
            held.pid = 0
        # These run in reverse order, and each runs even if another raises.
        steps.callback(held.grant.files.release)
        steps.callback(_add_to_history, held)
        steps.callback(_unpin, held)
        if held.meter.finish() and held.gpus:
            steps.callback(_free_leftovers, held)
        for undo in held.undo:
            steps.callback(undo)


def _free_leftovers(held: PinnedClaim) -> None:
    if held.meter.latest or sys.modules.get("torch") or sys.modules.get("cupy"):
        # After an upgrade, the module may no longer fit this process.
        with contextlib.suppress(ImportError):
            from gpuselect._pinning.leftovers import free_leftovers

            free_leftovers(held.grant, held.meter)


@atexit.register
def _record_unreleased_claims() -> None:
    """They end with the process and its forked children, but only this process knows their peak."""
    for held in registry.active:
        if held.pid == os.getpid():
            held.meter.finish()
            _add_to_history(held)


def _add_to_history(held: PinnedClaim) -> None:
    # A peak of zero may only mean that the claim ended before its first sample.
    grant, meter = held.grant, held.meter
    history.note_end(grant.files.folder, grant.record, meter.peak or None, meter.idle_seconds)


def _unpin(held: PinnedClaim) -> None:
    with registry.lock:
        if held not in registry.active:
            return
        later = registry.active[registry.active.index(held) + 1 :]
        registry.active.remove(held)
        held.grant.machine.backend.note_mask()
        _restore_variables(held, later)
        for step in held.after_unpinning:
            step()
        _restore_device(held, later)


def _restore_variables(held: PinnedClaim, later: Sequence[PinnedClaim]) -> None:
    """Claims may end in any order. What a later claim has changed since is its to restore."""
    for name, value in held.previous_variables.items():
        if successor := next((each for each in later if name in each.previous_variables), None):
            successor.previous_variables[name] = value
        elif name == "PYTHONPATH":
            from gpuselect._pinning.limits.variables import restore_search_path

            restore_search_path(value)
        else:
            registry.change_environment({name: value})


def _restore_device(held: PinnedClaim, later: Sequence[PinnedClaim]) -> None:
    thread = held.caller.thread
    if held.restore_device is None:
        return
    successors = [each for each in later if each.caller.thread is thread and each.restore_device]
    if successors:
        successors[0].restore_device = held.restore_device
    elif thread is threading.current_thread():
        held.restore_device()
