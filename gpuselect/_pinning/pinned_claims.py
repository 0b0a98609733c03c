"""The claims that this process holds, and which of them is the caller's."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.outer import find_outer
from gpuselect._claims.peak import PeakMeter
from gpuselect._claims.planning import visit
from gpuselect._config import CLAIM_VARIABLE, load_usable_settings
from gpuselect._devices.backend import all_backends, find_backend
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._errors import UsageError
from gpuselect._pinning.callers import Caller, this_caller
from gpuselect._pinning.pin import as_claimed, ordinals_in
from gpuselect._records import PythonCode


class PinnedClaim:
    """One claim of this process, and what it changed."""

    def __init__(self, grant: Grant, caller: Caller) -> None:
        self.caller = caller
        self.grant = grant
        self.gpus: tuple[ClaimedGpu, ...] = ()
        self.pid = os.getpid()
        self.meter = PeakMeter(grant.record, grant.gpus, grant.machine.backend)
        self.enforced = False
        self.previous_variables: dict[str, str | None] = {}
        # Makes the device that was current before this claim current again.
        self.restore_device: Callable[[], None] | None = None
        self.undo: list[Callable[[], object]] = []


# Oldest first. The lock also keeps a thread from starting CUDA under a mask that the main thread
# is about to change.
active: list[PinnedClaim] = []
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


# A new task starts with a copy of its parent's context, and so lies inside its parent's claims.
_made_in_this_context: ContextVar[tuple[PinnedClaim, ...]] = ContextVar(
    "gpuselect_claims", default=()
)


def register(held: PinnedClaim) -> None:
    active.append(held)
    earlier = (each for each in _made_in_this_context.get() if each in active)
    _made_in_this_context.set((*earlier, held))


def enclosing() -> list[PinnedClaim]:
    """The claims that the caller lies inside, oldest first."""
    caller, claims, in_context = this_caller(), list(active), _made_in_this_context.get()

    def covers_its_thread(held: PinnedClaim) -> bool:
        # A claim that outlives its task passes to the thread, but not to the other tasks there.
        return held.caller.task is None or not (held.caller.is_running_task or caller.task)

    own = [
        held
        for held in claims
        if held in in_context or (held.caller.thread is caller.thread and covers_its_thread(held))
    ]
    if own or caller.is_on_main_thread:
        return own
    # Other threads lie inside the main thread's claims, unless it is unclear which task's.
    main = [held for held in claims if held.caller.is_on_main_thread]
    has_one_task = len({held.caller.task for held in main} - {None}) <= 1
    return [held for held in main if has_one_task or held.caller.task is None]


def of_other_tasks(caller: Caller, around: Sequence[PinnedClaim]) -> list[PinnedClaim]:
    """The claims that other tasks of the caller's thread hold. `around` is its `enclosing()`."""
    in_thread = (held for held in list(active) if held.caller.thread is caller.thread)
    return [held for held in in_thread if held.caller.task and held not in around]


def innermost() -> PinnedClaim | None:
    if around := enclosing():
        return around[-1]
    # A task that has set a GPU up for the rest of the program may have ended since.
    left = (held for held in of_other_tasks(this_caller(), ()) if not held.caller.is_running_task)
    return next(reversed(list(left)), None)


def environment_without(claims: Sequence[PinnedClaim]) -> dict[str, str]:
    """A copy of the environment as it would be if these claims had not changed it."""
    environment: dict[str, str | None] = dict(os.environ)
    for held in reversed(claims):
        environment |= held.previous_variables
    return {name: value for name, value in environment.items() if value is not None}


def held_gpus() -> tuple[ClaimedGpu, ...]:
    if held := innermost():
        return held.gpus
    # Any claims that this process holds are other threads' or tasks'.
    claim_id = (environment_without(list(active)) if active else os.environ).get(CLAIM_VARIABLE)
    if not claim_id:
        return ()
    masks = tuple(os.environ.get(name) for each in all_backends() for name in each.mask_names)
    return _inherited_gpus(claim_id, masks)


def current_gpu() -> ClaimedGpu | None:
    """The caller's claimed GPU (the first of several), or None if it has none."""
    return next(iter(held_gpus()), None)


@functools.cache
def _inherited_gpus(_claim_id: str, _masks: tuple[str | None, ...]) -> tuple[ClaimedGpu, ...]:
    """The GPUs that `run`, the hook or a parent process claimed for this one.

    The arguments are only the key under which the answer is cached.
    """
    settings = load_usable_settings()
    claimant = Claimant(PythonCode, _processes.this_process(), os.environ)
    # The claim may be of another back end than the default. It has then set that one's mask.
    masked = (each.name for each in all_backends() if each.mask_names[0] in os.environ)
    for name in (None, *masked):
        backend = find_backend(name, settings.machine)
        with visit(backend, settings) as (_, contents):
            if outer := find_outer(claimant, None, contents.claims):
                machine = backend.read()
                seen = backend.visible_gpus(machine, os.environ)
                gpus, ordinals = {gpu.uuid: gpu for gpu in seen}, ordinals_in(seen)
                if found := [uuid for uuid in outer.gpus if uuid in gpus]:
                    return tuple(
                        as_claimed(gpus[uuid], ordinals.get(uuid), outer.budget(uuid))
                        for uuid in found
                    )
    return ()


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
