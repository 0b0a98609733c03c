"""Making a claim of this Python process preemptible: always, or while its notebook is idle."""

import ast
import asyncio
import atexit
import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

from gpuselect._base.config import MACHINE_VARIABLE
from gpuselect._base.errors import UsageError
from gpuselect._base.helpers import python_command
from gpuselect._base.interrupts import interruptible, raise_held_off_interrupt, uninterrupted
from gpuselect._base.messages import say, write_stderr
from gpuselect._base.proc import send_signal
from gpuselect._base.settings import Settings
from gpuselect._claims.site import Site
from gpuselect._claims.wording import cannot_be_paused
from gpuselect._pausing.job import BusyError, JobEndedError, PausableJob, open_job, raise_busy
from gpuselect._pinning.pinned_claims import PinnedClaim, active, on_main_thread
from gpuselect._scheduling.request import Request
from gpuselect._store import names
from gpuselect._store.waiters import ring_doorbell
from gpuselect._supervisor.attaching import attach
from gpuselect._supervisor.start import let_hold_threads


def make_preemptible(held: PinnedClaim, request: Request, settings: Settings, _: object) -> None:
    """Start the claim's supervisor, which is ended before the claim is released."""
    grant = held.grant
    claim, outer = grant.record, grant.outer
    if outer and outer.process == claim.process:
        # It is paused together with its outer claim, as when a notebook's cell is run again.
        if not (outer.pause and outer.pause.keeper):
            say(
                cannot_be_paused(
                    f"this process already holds claim {outer.id}, which is not preemptible"
                )
            )
        return
    with contextlib.ExitStack() as undo:
        job = undo.enter_context(open_job(claim, Site(settings, grant.machine.backend)))
        undo.callback(_end_supervisor, job)
        attach(job.folder, claim, job.backend, "pausing")
        job.refresh()
        if job.note.keeper:
            let_hold_threads(job.note.keeper.pid)
        if job.note.keeper and request.pause_idle is not None and not request.preemptible:
            watch = IdleWatch(job, request.pause_idle)
            watch.start()
            undo.callback(watch.stop)
        held.undo.append(undo.pop_all().close)


def _end_supervisor(job: PausableJob) -> None:
    # If a pause has just begun, this waits until the job has been resumed.
    with contextlib.suppress(JobEndedError, OSError), job.control():
        if job.note.keeper:
            send_signal(job.note.keeper, signal.SIGKILL)


# `pause_idle`: letting an idle IPython kernel be paused, and resuming it for its next cell.
#
# The supervisor does the pausing, and `gpuselect resume` the resuming. The kernel itself makes no
# call to the driver, because in a paused process that would block.

_SHORTEST_RECHECK = 1.0
_CHECK_PATIENCE = 10.0
_EXIT_PATIENCE = 5


def find_shell() -> Any:
    ipython = sys.modules.get("IPython")
    if shell := ipython and ipython.get_ipython():
        return shell
    raise UsageError(
        "pause_idle works only in IPython and Jupyter", "elsewhere use preemptible=True"
    )


class IdleWatch:
    def __init__(self, job: PausableJob, idle_time: float) -> None:
        self._job = job
        self._idle_time = idle_time
        self._shell = find_shell()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        # From the moment that the keeper is allowed to pause, until the GPU is known to be back.
        self._may_be_paused = False
        self._collected_garbage = gc.isenabled()
        self._guards = contextlib.ExitStack()

    def start(self) -> None:
        # Unlike pre_run_cell, these events also surround silent cells and the callbacks of widgets.
        self._shell.events.register("pre_execute", self._before_cell)
        self._shell.events.register("post_execute", self._after_cell)
        self._shell.ast_transformers.append(self)
        # Each of these runs the user's code outside any cell, and so may call CUDA.
        self._guard(self._shell, "object_inspect_mime", _no_tooltip)
        self._guard(self._shell, "user_expressions", _no_expressions)
        self._guard(self._shell.Completer, "complete", lambda text=None, *_, **__: (text, []))
        self._guard(self._shell.Completer, "completions", lambda *_, **__: iter(()))
        atexit.register(self._limit_exit)

    def stop(self) -> None:
        self._before_cell()
        with contextlib.suppress(ValueError):
            self._shell.events.unregister("pre_execute", self._before_cell)
            self._shell.events.unregister("post_execute", self._after_cell)
            self._shell.ast_transformers.remove(self)
        self._guards.close()
        atexit.unregister(self._limit_exit)

    # Becoming idle

    def _after_cell(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop = asyncio.get_running_loop()
        with self._lock:
            self._start_timer(self._idle_time)

    def _start_timer(self, seconds: float) -> None:
        self._cancel_timer()
        self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._allow_pausing)
        self._timer.daemon = True
        self._timer.start()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _allow_pausing(self) -> None:
        with self._lock, contextlib.suppress(JobEndedError):
            if self._timer is not threading.current_thread():
                return
            if self._runs_users_code():
                self._start_timer(max(self._idle_time, _SHORTEST_RECHECK))
                return
            if not self._may_be_paused:
                self._may_be_paused = True
                # Collecting a tensor can call CUDA, which would freeze a paused kernel.
                self._collected_garbage = gc.isenabled()
                gc.disable()
                for held in list(active):
                    held.meter.suspend()
            try:
                with self._job.control(raise_busy):
                    self._job.write(is_in_use=False)
                ring_doorbell(self._job.folder, self._job.claim.id + names.DOORBELL)
            except BusyError:
                self._start_timer(_SHORTEST_RECHECK)

    def _runs_users_code(self) -> bool:
        return any(frame.f_globals is self._shell.user_global_ns for frame in _frames(self._loop))

    # Waking up

    def _before_cell(self) -> None:
        with self._lock:
            self._cancel_timer()
        if self._may_be_paused and os.getpid() == self._pid:
            with contextlib.suppress(KeyboardInterrupt), _ctrl_c_raises(), uninterrupted():
                self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(JobEndedError):
            if self._forbid_pausing():
                say("this notebook was paused while it was idle, and first needs its GPU back")
                self._resume()
                self._job.refresh()
                # After a failed restore, cells may at least save what is not on the GPU.
                if self._job.note.step not in (None, "failed"):
                    return
        self._may_be_paused = False
        for held in list(active):
            held.meter.carry_on()
        if self._collected_garbage:
            gc.enable()

    def _forbid_pausing(self) -> bool:
        """Returns whether it is paused already. A pause that is under way is first finished."""
        with self._job.control(while_busy=raise_held_off_interrupt):
            self._job.write(is_in_use=True)
            return self._job.note.step is not None

    def _resume(self) -> None:
        job, backend = self._job, self._job.backend
        arguments = ["resume", job.claim.id, "--backend", backend.name]
        claims = {"GPUSELECT_DIR": job.settings.dir, MACHINE_VARIABLE: backend.description or ""}
        command = subprocess.Popen(
            python_command("gpuselect._cli.main", arguments),
            env=os.environ | claims,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            # Ctrl-C must not reach it by itself.
            start_new_session=True,
        )
        try:
            with interruptible():
                for line in command.stderr or ():
                    write_stderr(line)
        finally:
            # It leaves the queue at once, but finishes a restore that has begun.
            command.send_signal(signal.SIGINT)
            write_stderr(command.communicate()[1])

    def visit(self, tree: ast.AST) -> ast.AST:
        """Refuse the cell. IPython would run it whatever `pre_execute` had raised."""
        if self._may_be_paused:
            from IPython.core.error import InputRejected

            raise InputRejected(
                "the cell was not run, because the notebook is still paused; "
                "run it again to wait for the GPU"
            )
        return tree

    # What else would hang on a paused GPU

    def _guard(self, owner: Any, name: str, when_paused: Callable[..., Any]) -> None:
        """Until `stop`, call `when_paused` in place of this method while the kernel is paused."""
        method = getattr(owner, name)

        def guarded(*arguments: Any, **keywords: Any) -> Any:
            if not self._may_be_paused:
                return method(*arguments, **keywords)
            with contextlib.suppress(BusyError), self._control_unless_pausing():
                if not self._job.note.step:
                    result = method(*arguments, **keywords)
                    # A generator would do its work only after a pause has become possible again.
                    return iter(list(result)) if isinstance(result, Iterator) else result
            return when_paused(*arguments, **keywords)

        def restore() -> None:
            if getattr(owner, name) is guarded:
                setattr(owner, name, method)

        setattr(owner, name, guarded)
        self._guards.callback(restore)

    def _control_unless_pausing(self) -> contextlib.AbstractContextManager[None]:
        """The keeper also has control each time that it checks the job, and that is waited for."""
        deadline = time.monotonic() + _CHECK_PATIENCE

        def while_busy() -> None:
            self._job.refresh()
            if self._job.note.step or time.monotonic() > deadline:
                raise BusyError

        return self._job.control(while_busy)

    def _limit_exit(self) -> None:
        # Libraries call CUDA as they shut down. The signal ends the process if that blocks.
        if self._may_be_paused and os.getpid() == self._pid:
            signal.alarm(_EXIT_PATIENCE)


def _no_tooltip(name: str, *_: Any, **__: Any) -> NoReturn:
    """Jupyter takes KeyError to mean that there is none."""
    raise KeyError(name)


def _no_expressions(expressions: dict[str, str]) -> dict[str, Any]:
    error = {"ename": "RuntimeError", "evalue": "the notebook is paused", "traceback": []}
    return {name: {"status": "error", **error} for name in expressions}


def _frames(loop: asyncio.AbstractEventLoop | None) -> Iterator[FrameType]:
    """The unfinished calls of every thread, and of every task of this loop."""
    for innermost in sys._current_frames().values():
        yield from (frame for frame, _ in traceback.walk_stack(innermost))
    for task in asyncio.all_tasks(loop) if loop else ():
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            yield frame
            awaited = awaited.cr_await


@contextlib.contextmanager
def _ctrl_c_raises() -> Iterator[None]:
    """For a cell with `await`, the kernel's own handler would only act once the cell has begun."""
    if not on_main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
