"""The claims that this process holds, and which of them is the calling thread's or task's."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuselect._base import features, proc
from gpuselect._base.config import CLAIM_VARIABLE, load_usable_settings
from gpuselect._base.errors import UsageError
from gpuselect._base.records import PythonCode
from gpuselect._claims.claimant import Claimant, Grant, find_outer
from gpuselect._claims.fence import changed, values_in
from gpuselect._claims.peak import PeakMeter
from gpuselect._claims.site import Site
from gpuselect._devices.backend import all_backends, find_backend
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._pinning.variables import as_claimed, ordinals_in

if TYPE_CHECKING:
    from asyncio import Task

# These run each cell in a task, but to their users all cells are one program.
_NOTEBOOK_PACKAGES = ("ipykernel", "IPython")
_ignores_tasks = ContextVar("gpuselect_ignores_tasks", default=False)


class Caller(NamedTuple):
    thread: threading.Thread
    task: "Task[Any] | None" = None

    @property
    def is_on_main_thread(self) -> bool:
        return self.thread is threading.main_thread()

    @property
    def is_running_task(self) -> bool:
        return self.task is not None and not self.task.done()


def this_caller() -> Caller:
    return Caller(threading.current_thread(), _current_task())


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def as_whole_thread() -> Iterator[None]:
    """Claims made in this block belong to the thread, even if a task makes them."""
    token = _ignores_tasks.set(True)
    try:
        yield
    finally:
        _ignores_tasks.reset(token)


def expects_other_claims(task: "Task[Any]") -> bool:
    """Whether other tasks were started together with this one, and so may claim GPUs too.

    Those are the tasks that run the same function, and the program's own that have yet to begin.
    """
    own_code = getattr(task.get_coro(), "cr_code", None)
    others = sys.modules["asyncio"].all_tasks(task.get_loop()) - {task}
    return any(
        each.cr_code is own_code
        or (inspect.getcoroutinestate(each) == inspect.CORO_CREATED and _package(each) != "asyncio")
        for each in filter(inspect.iscoroutine, (other.get_coro() for other in others))
    )


def expects_late_claims(caller: Caller) -> bool:
    """Whether another task's function gives `allow_late`, and so needs the other GPUs in sight."""
    task = caller.task
    others = sys.modules["asyncio"].all_tasks(task.get_loop()) - {task} if task else ()
    codes = (getattr(other.get_coro(), "cr_code", None) for other in others)
    # The keywords of each call in a function are kept as a tuple among its constants.
    constants = (each for code in codes if code for each in code.co_consts)
    return any(isinstance(each, tuple) and "allow_late" in each for each in constants)


def _package(coroutine: object) -> str:
    frame = getattr(coroutine, "cr_frame", None)
    return str(frame.f_globals.get("__name__", "")).partition(".")[0] if frame else ""


def _current_task() -> "Task[Any] | None":
    # Importing asyncio is slow, and a program that has not done so runs no tasks.
    find = getattr(sys.modules.get("asyncio"), "current_task", None)
    try:
        task: Task[Any] | None = find() if find else None
    except RuntimeError:
        # No loop runs in this thread.
        return None
    if task is None or _ignores_tasks.get():
        return None
    return None if _package(task.get_coro()) in _NOTEBOOK_PACKAGES else task


class PinnedClaim:
    """One claim of this process, and what it changed."""

    def __init__(self, grant: Grant, caller: Caller) -> None:
        self.caller = caller
        self.grant = grant
        self.gpus: tuple[ClaimedGpu, ...] = ()
        self.pid = os.getpid()
        self.meter = PeakMeter(grant.record, grant.gpus, grant.machine.backend)
        self.enforced = False
        # Thousands of tests' claims would push the user's jobs out of the history.
        self.is_logged = True
        # Whether it has narrowed the mask to its own GPUs, although other tasks may claim too.
        self.hides_from_tasks = False
        self.previous_variables: dict[str, str | None] = {}
        # Makes the device that was current before this claim current again.
        self.restore_device: Callable[[], None] | None = None
        # What features have to do as the claim ends: before it is unpinned, and after.
        self.undo: list[Callable[[], object]] = []
        self.after_unpinning: list[Callable[[], object]] = []

    def set_variables(self, variables: Mapping[str, str | None]) -> None:
        """Change the environment until the claim ends. Call it with `lock`."""
        self.previous_variables = values_in(os.environ, variables) | self.previous_variables
        change_environment(variables)


def change_environment(variables: Mapping[str, str | None]) -> None:
    has_fork_server = "multiprocessing.forkserver" in sys.modules
    if has_fork_server and values_in(os.environ, variables) != variables:
        # After an upgrade, the module may no longer fit this process.
        with contextlib.suppress(ImportError):
            features.protection.retire_fork_server()
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


# Oldest first. The lock also keeps a thread from starting CUDA under a mask that the main thread
# is about to change.
active: list[PinnedClaim] = []
lock = threading.RLock()
# By the ID of its claim, the thread that made each pool that has not been shut down.
open_pools: dict[str, threading.Thread] = {}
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
    undoing = (held.previous_variables for held in reversed(claims))
    return functools.reduce(changed, undoing, dict(os.environ))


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
    claimant = Claimant(PythonCode, proc.this_process(), os.environ)
    # The claim may be of another back end than the default. It has then set that one's mask.
    masked = (each.name for each in all_backends() if each.mask_names[0] in os.environ)
    for name in (None, *masked):
        backend = find_backend(name, settings.machine)
        with Site(settings, backend).visit() as (_, contents):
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
                "that GPU is not claimed", "use it inside `with claim_best_gpu() as gpu:`"
            )
