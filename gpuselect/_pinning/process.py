"""Claiming for this process, pinning it or its calling thread or task, and undoing that."""

import atexit
import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence

from gpuselect._base import features
from gpuselect._base.errors import GpuBusyError, UsageError
from gpuselect._base.interrupts import uninterrupted
from gpuselect._base.records import Seat
from gpuselect._base.settings import Settings
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.job_processes import tag_process
from gpuselect._claims.matching import must_hide_gpus
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.backend import Machine, forget_device_count, keep_device_count
from gpuselect._devices.gpu import Gpu, name_gpus
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.pinned_claims import (
    Caller,
    PinnedClaim,
    expects_late_claims,
    expects_other_claims,
    this_caller,
)
from gpuselect._pinning.variables import (
    claimed_gpus,
    gpus_to_show,
    ordinals_in,
    pin_variables,
    stale_variables,
)
from gpuselect._scheduling.request import Request
from gpuselect._store import history

_Attach = Callable[[PinnedClaim, Request, Settings, Seat | None], None]


def features_of(request: Request, settings: Settings) -> list[_Attach]:
    """What to attach to the claim once it is pinned. Only those features get imported."""
    wanted: list[_Attach] = []
    if request.memory is not None:
        wanted.append(features.budgets.enforce_in_process)
    if request.asks_for_placement():
        wanted.append(features.placement.place_in_process)
    if request.preemptible or request.pause_idle is not None:
        wanted.append(features.python_pausing.make_preemptible)
    if request.has_limits(settings.limits):
        wanted.append(features.limits.limit_python_claim)
    return wanted


def gpus_in_sight(machine: Machine, through_cuda: bool, is_task: bool = False) -> list[Gpu] | None:
    """What CUDA shows this process, or None if it has not started. `through_cuda` starts it."""
    with registry.lock:
        # Tasks that work together would hang if they took turns on the first one's GPU. So the
        # next one asks for any GPU, and is refused when it gets another.
        if is_task and any(held.hides_from_tasks for held in registry.active):
            return None
        return machine.backend.runtime.gpus(machine, start=through_cuda)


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
    pools = (each for each, thread in list(registry.open_pools.items()) if thread is caller.thread)
    return claimant._replace(
        environment=environment,
        runtime_gpus=functools.partial(
            gpus_in_sight, through_cuda=not is_main, is_task=bool(caller.task)
        ),
        thread=None if is_main else threading.get_native_id(),
        in_task=caller.task is not None,
        # Another task may shut a pool down while this one waits.
        lasting=frozenset(() if caller.task else pools),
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
            "GPUs",
            "use `async with`, which lets them run while it waits",
        ) from error


def adopt(
    grant: Grant,
    request: Request,
    claimant: Claimant,
    settings: Settings,
    seat: Seat | None = None,
    waiting: Sequence[Claimant] = (),
) -> PinnedClaim | None:
    """Pin the caller to a grant. `waiting` are the other tasks that are claiming too.

    If another thread has meanwhile started CUDA without these GPUs, they are released again and
    the result is None.
    """
    held = PinnedClaim(grant, this_caller())
    try:
        with uninterrupted():
            with registry.lock:
                registry.register(held)
                is_pinned = _pin(held, request, claimant, waiting)
            if not is_pinned:
                let_go(held)
                return None
            for attach in features_of(request, settings):
                attach(held, request, settings, seat)
            start_sampling(held.meter, grant, settings)
        return held
    except BaseException:
        let_go(held)
        raise


def start_sampling(meter: PeakMeter, grant: Grant, settings: Settings) -> None:
    def make_guard() -> "features.harm.Guard":
        return features.protection.make_guard(grant, settings)

    # A member is guarded together with its outer claim.
    can_harm = grant.record.budgets or len(grant.machine.gpus) > len(grant.gpus)
    is_guarded = can_harm and not grant.record.is_member
    meter.start(folder=grant.files.folder, make_guard=make_guard if is_guarded else None)


def _pin(
    held: PinnedClaim, request: Request, claimant: Claimant, waiting: Sequence[Claimant]
) -> bool:
    grant, backend = held.grant, held.grant.machine.backend
    must_hide = must_hide_gpus(claimant, grant.fence, grant.outer)
    other_tasks = registry.of_other_tasks(held.caller, registry.enclosing())
    # CUDA reads the mask once, as it starts. After that, `seen` is all that the process can use.
    seen = backend.runtime.gpus(grant.machine)
    is_out_of_sight = seen is not None and not {*grant.record.gpus} <= {gpu.uuid for gpu in seen}
    if must_hide or (is_out_of_sight and any(other.hides_from_tasks for other in other_tasks)):
        _refuse_to_move_device(grant, other_tasks)
    if is_out_of_sight:
        return False
    if seen is not None:
        # This comes before the mask, which from now on is right only for new processes.
        _make_current(held, seen, has_started=True)
        keep_device_count()
        backend.runtime.note_mask()
    is_one_of_several = bool(waiting) or shares_thread(held.caller)
    if is_one_of_several and must_hide and not other_tasks:
        # The other GPUs stay in sight only for a task that has promised to keep off them.
        is_promised = any(each.allow_late for each in waiting) or expects_late_claims(held.caller)
        must_hide = held.hides_from_tasks = not is_promised
    shown, is_main = grant.fence, held.caller.is_on_main_thread
    # The environment belongs to the whole process, so only the main thread changes it.
    if is_main and is_one_of_several and not held.hides_from_tasks:
        if seen is None and backend.has_ordinals:
            shown = _mask_for_several_tasks(grant, must_hide)
            masks = backend.mask_variables(shown, grant.machine, request.ids, os.environ)
            held.set_variables(masks)
    elif is_main:
        shown = gpus_to_show(grant, claimant)
        held.undo.append(tag_process(os.getpid(), grant.record))
        variables = stale_variables(grant, claimant)
        held.set_variables(variables | pin_variables(grant, request, claimant))
    if seen is None:
        forget_device_count()
        _make_current(held, shown, has_started=False)
    return True


def _make_current(held: PinnedClaim, shown: Sequence[Gpu], has_started: bool) -> None:
    held.gpus = claimed_gpus(held.grant, ordinals_in(shown))
    ordinal = held.gpus[0].ordinal
    # Before CUDA starts, device 0 is the default anyway, and choosing it would start CUDA.
    if ordinal is not None and (has_started or ordinal > 0):
        held.restore_device = held.grant.machine.backend.runtime.make_current(ordinal)


def _refuse_to_move_device(grant: Grant, other_tasks: Sequence[PinnedClaim]) -> None:
    """The tasks of a thread share its mask and its current device."""
    for other in other_tasks:
        if other.grant.record.gpus[: len(grant.gpus)] != grant.record.gpus:
            raise UsageError(
                f"another asyncio task has GPU {name_gpus(other.grant.gpus)}, and a claim of GPU "
                f"{name_gpus(grant.gpus)} would change its current device too",
                "use threads or processes, or give allow_late=True in every task and use only "
                "gpu.torch_device",
            )


def shares_thread(caller: Caller) -> bool:
    """Whether other asyncio tasks hold claims, or are likely to."""
    if registry.of_other_tasks(caller, registry.enclosing()):
        return True
    return caller.task is not None and expects_other_claims(caller.task)


def _mask_for_several_tasks(grant: Grant, must_hide: bool) -> list[Gpu]:
    """All the GPUs that any task may claim, since one mask has to serve them all.

    Those of earlier claims keep their ordinals. The first claim's come first, so that "cuda:0" is
    its own GPU, as it would be if no other task came.
    """
    machine = grant.machine
    mask = machine.backend.mask_names[0]
    is_first = not any(mask in held.previous_variables for held in registry.active)
    leading = grant.gpus if is_first else machine.backend.visible_gpus(machine, os.environ)
    further = grant.gpus if must_hide else grant.fence
    return list({gpu.uuid: gpu for gpu in (*leading, *further)}.values())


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
            features.protection.free_leftovers(held.grant, held.meter)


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
    if held.is_logged:
        history.note_end(grant.files.folder, grant.record, meter.peak or None, meter.idle_seconds)


def _unpin(held: PinnedClaim) -> None:
    with registry.lock:
        if held not in registry.active:
            return
        later = registry.active[registry.active.index(held) + 1 :]
        registry.active.remove(held)
        held.grant.machine.backend.runtime.note_mask()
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
            features.budgets.restore_search_path(value)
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
