"""Who is calling: a thread, or an asyncio task in it. Each is a separate claimant."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from asyncio import Task

# These run each cell in a task, but to their users all cells are one program.
_NOTEBOOK_PACKAGES = ("ipykernel", "IPython")
_CLAIM_FUNCTIONS = {"claim_best_gpu", "claim_gpus", "claim_rank_gpu"}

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
    """Whether another task is likely to claim a GPU too.

    It is if it runs the same function, or has yet to start a function that names a claim.
    """
    import inspect

    own_code = getattr(task.get_coro(), "cr_code", None)
    for other in sys.modules["asyncio"].all_tasks(task.get_loop()) - {task}:
        coroutine = other.get_coro()
        if not inspect.iscoroutine(coroutine):
            continue
        is_new = inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED
        names = coroutine.cr_code.co_names if is_new else ()
        if coroutine.cr_code is own_code or not _CLAIM_FUNCTIONS.isdisjoint(names):
            return True
    return False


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
    frame = getattr(task.get_coro(), "cr_frame", None)
    package = frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""
    return None if package in _NOTEBOOK_PACKAGES else task
