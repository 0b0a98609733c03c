"""Who is calling: a thread, or an asyncio task in it. Each is a separate claimant."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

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
