"""One worker of a GpuProcessPool: its process, and the messages to and from it.

ProcessPoolExecutor is not used, because one worker's death breaks the whole of it, and because it
refuses the tasks that are still queued when the script ends.
"""

import contextlib
import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

from gpuselect._errors import GpuSelectError, UsageError
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._pinning.process import let_go
from gpuselect._workers.pool_claim import Assignment

_T = TypeVar("_T")
_NAME = "gpuselect-worker"
_STOP = b""
# A child that a worker has forked keeps the pipe open, so the pipe may not show the worker's
# death. The process itself is therefore checked this often.
_PULSE = 0.5

# In a spawned worker: its claim, and whether it is still importing the user's script.
_early: PinnedClaim | None = None
_importing_script = False


class WorkerProcess:
    """Starts a process for its first task, and a new one whenever the last has ended."""

    def __init__(
        self,
        assignment: Assignment,
        initialize: Callable[[], object],
        context: Any,
        most_tasks: int | None,
    ) -> None:
        self._assignment = assignment
        self._initialize = initialize
        self._context = context
        self._most_tasks = most_tasks
        # Copied now, since another claim may change the mask and limits before a worker starts.
        self._environment = {**os.environ, **assignment.to_server}
        self._process: multiprocessing.Process | None = None
        self._tasks = 0

    def run(self, task: Callable[[], _T]) -> _T:
        message = _pack(task)
        if self._process is None or not self._process.is_alive():
            self._stop()
            self._start()
        self._tasks += 1
        try:
            self._send(message)
            result: _T = self._receive("while it ran this task; a new worker takes its place")
            return result
        except Exception as error:
            if self._assignment.to_server and self._has_lost_context(error):
                self._stop()
            raise
        finally:
            if self._tasks == self._most_tasks:
                self._stop()

    def _has_lost_context(self, error: Exception) -> bool:
        """After a fault of its MPS server, every later task of this process would fail too."""
        from gpuselect._supervisor.mps.faults import shows_shared_fault

        return shows_shared_fault(str(error))

    def dismiss(self) -> None:
        if self._process:
            self._send(_STOP)

    def wait(self) -> int | None:
        """Wait for the process to end, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.join()
        self._pipe.close()
        return process.exitcode

    def _stop(self) -> int | None:
        self.dismiss()
        return self.wait()

    def _start(self) -> None:
        self._pipe, theirs = self._context.Pipe()
        process = self._context.Process(
            target=_serve,
            args=(theirs, self._assignment, self._environment, self._initialize),
            name=_EarlySeating(self._assignment, self._environment),
        )
        with theirs:
            process.start()
        self._process, self._tasks = process, 0
        try:
            self._receive("as it started; see its stderr")
        except BaseException:
            self._stop()
            raise

    def _send(self, message: bytes) -> None:
        # If the worker has died, `_receive` will report that.
        with contextlib.suppress(OSError):
            self._pipe.send_bytes(message)

    def _receive(self, when: str) -> Any:
        try:
            while not self._pipe.poll(_PULSE):
                if not (self._process and self._process.is_alive()) and not self._pipe.poll():
                    raise EOFError
            message = self._pipe.recv_bytes()
        except (EOFError, OSError):
            code = self._stop()
            fate = f"was killed by signal {-code}" if code and code < 0 else f"exited with {code}"
            gpu = ",".join(self._assignment.request.only or ())
            raise BrokenProcessPool(f"the worker on GPU {gpu} {fate} {when}") from None
        value, trace = pickle.loads(message)
        if trace is not None:
            raise value from WorkerError(trace)
        return value


class WorkerError(Exception):
    """Carries a worker's traceback, which cannot be pickled with its error."""


class _EarlySeating(str):
    """A process name that claims the worker's GPU as a side effect of being unpickled.

    A spawned process imports the user's script before it runs its target, and the script may
    start CUDA, after which the mask has no effect. The process's name is the only object of ours
    that it unpickles before that import.
    """

    _arguments: tuple[Assignment, dict[str, str]]

    def __new__(cls, assignment: Assignment, environment: dict[str, str]) -> "_EarlySeating":
        name = super().__new__(cls, _NAME)
        name._arguments = (assignment, environment)
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return _seat_early, self._arguments


def _seat_early(assignment: Assignment, environment: dict[str, str]) -> str:
    global _early, _importing_script
    if not _importing_script:
        _importing_script = True
        # On failure `_serve` tries again, since it has a pipe through which to report the error.
        with contextlib.suppress(GpuSelectError):
            _early = _seat(assignment, environment)
    return _NAME


def _seat(assignment: Assignment, environment: dict[str, str]) -> PinnedClaim:
    os.environ.clear()
    os.environ.update(environment)
    return assignment.take()


def refuse_unguarded_script() -> None:
    if _importing_script:
        raise UsageError(
            "each worker imports your script, and would make a pool of its own",
            'put the pool under `if __name__ == "__main__":`',
        )


def _serve(
    pipe: Connection,
    assignment: Assignment,
    environment: dict[str, str],
    initialize: Callable[[], object],
) -> None:
    global _early, _importing_script
    held, _early, _importing_script = _early, None, False
    threading.Thread(target=_exit_with_parent, name="gpuselect-orphan", daemon=True).start()

    def start() -> None:
        nonlocal held
        held = held or _seat(assignment, environment)
        initialize()

    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        pipe.send_bytes(_outcome(start))
        while (message := pipe.recv_bytes()) != _STOP:
            pipe.send_bytes(_outcome(lambda: pickle.loads(message)()))
        # The pool's claim covers the GPU until this process has ended.
        if held:
            let_go(held)


def _outcome(task: Callable[[], object]) -> bytes:
    try:
        return _pack((task(), None))
    except BaseException as error:
        trace = "\n" + traceback.format_exc().rstrip()
        try:
            message = _pack((error, trace))
            pickle.loads(message)
        except Exception:
            return _pack((RuntimeError(repr(error)), trace))
        return message


def _pack(value: object) -> bytes:
    # `dumps` gives a memoryview, and Python 3.12 prints an error if one of those is garbage-
    # collected as part of a traceback. So make a copy.
    return bytes(ForkingPickler.dumps(value))


def _exit_with_parent() -> None:
    """A worker whose pool was killed must not go on holding its GPU."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
