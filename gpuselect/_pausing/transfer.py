"""Moving one process's GPU memory out and back, with its threads kept from the paused GPU.

The CUDA driver's steps are lock, checkpoint, restore and unlock, and any process may take each of
them. The work is done by a thread of the driver inside the target process, so every call but the
one that names that thread hangs while that thread is stopped.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Literal, TypeVar

from gpuselect._base import proc
from gpuselect._base.errors import CudaError
from gpuselect._base.proc import send_signal
from gpuselect._base.records import Process
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia import cuda
from gpuselect._devices.nvidia.cuda import MASK

# A locked process keeps its GPU memory, and its calls to the GPU block. "failed" is for good.
ProcessState = Literal["running", "locked", "checkpointed", "failed"]
_STATES: dict[int, ProcessState] = {0: "running", 1: "locked", 2: "checkpointed", 3: "failed"}

_T = TypeVar("_T")

# How long the job's work on the GPU, such as one long kernel, may take to reach its end.
LOCK_TIMEOUT = 10.0
# If the job uses no processor time for this long during a step, the driver is probably waiting for
# one of the threads that are held, so they are let go.
_LONGEST_STANDSTILL = 3.0
_WATCH_PERIOD = 0.1


def start_cuda(gpus: Sequence[Gpu]) -> None:
    """A `Transfer` needs this first. It makes no context, and so takes no GPU memory."""
    # cuda-bindings 13.0.1 can checkpoint a process, but lacks the call that brings it back.
    if not hasattr(cuda.driver(), "cuCheckpointProcessRestore"):
        raise CudaError(
            "this version of cuda-bindings cannot restore a job",
            "upgrade it with `pip install -U cuda-bindings`",
        )
    # Without persistence mode, a restore needs its caller to have the job's GPUs open.
    os.environ[MASK] = ",".join(gpu.uuid for gpu in gpus)
    cuda.call("cuInit", 0)


class Transfer:
    """The driver's steps for one process. Each raises CudaError if the driver refuses."""

    def __init__(self, process: Process, keeps_running: bool) -> None:
        self._process = process
        # A notebook's kernel is never stopped, because it must receive the next cell.
        self._keeps_running = keeps_running
        # Closing this lets the process's threads go, if they are held.
        self._hold = contextlib.ExitStack()

    def move_out(self, when_locked: Callable[[], None]) -> None:
        """Leaves the process stopped. If this raises, `move_back` undoes what was done."""
        options = cuda.driver().CUcheckpointLockArgs()
        options.timeoutMs = int(1000 * LOCK_TIMEOUT)
        # The lock waits for the threads to leave their CUDA calls, so they still run here.
        self._take_step("cuCheckpointProcessLock", options)
        when_locked()
        with self._threads_held():
            self._take_step("cuCheckpointProcessCheckpoint")
            self._stop()

    def move_back(
        self, has_room: Callable[[], bool], is_on_gpu: Callable[[], bool]
    ) -> ProcessState:
        """Undo whichever steps have been taken, and return the state that the process is left in.

        That is "running", or "checkpointed" without room, or "failed". `has_room` is asked at the
        last moment, to leave other programs the least time to take that room.
        """
        state: ProcessState | None = None
        with self._threads_held():
            send_signal(self._process, signal.SIGCONT)
            try:
                state = self._state(is_on_gpu)
                if state == "checkpointed" and has_room():
                    state = self._restore()
                if state == "locked":
                    self._take_step("cuCheckpointProcessUnlock")
                    state = "running"
            finally:
                # After an error too, the threads must not run on without their GPU.
                if state != "running":
                    self._stop()
        return state

    def _restore(self) -> ProcessState:
        """Without room on the GPU this fails, and the process can then never be restored."""
        try:
            self._take_step("cuCheckpointProcessRestore")
        except CudaError:
            # Whatever the driver now says of the process, a second restore fails too.
            return "failed"
        return "locked"

    def _stop(self) -> None:
        if not self._keeps_running:
            stop_processes(lambda: [self._process])

    def _state(self, is_on_gpu: Callable[[], bool]) -> ProcessState:
        if state := self._ask(lambda: _read_state(self._process.pid)):
            return state
        # The driver does not tell. But only a locked process can be unlocked, and of the other
        # two states, only a running one is listed on its GPU.
        with contextlib.suppress(CudaError):
            self._take_step("cuCheckpointProcessUnlock")
            return "running"
        return "running" if is_on_gpu() else "checkpointed"

    @contextlib.contextmanager
    def _threads_held(self) -> Iterator[None]:
        pid = self._process.pid
        with self._hold:
            if not self._keeps_running and (thread := _driver_thread(pid)):
                self._hold.enter_context(_holding_threads(pid, except_thread=thread))
            yield

    def _take_step(self, function: str, options: object = None) -> None:
        self._ask(lambda: cuda.call(function, self._process.pid, options))

    def _ask(self, call: Callable[[], _T]) -> _T:
        """Make a call to the driver, and remove whatever would make it hang."""
        answer: Future[_T] = Future()

        def ask() -> None:
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        pid = self._process.pid
        ticks, last_progress = cpu_ticks(pid), time.monotonic()
        while not wait([answer], _WATCH_PERIOD).done:
            if not proc.is_running(self._process) or thread_state(pid, pid) == "Z":
                # Its dead threads remain until their tracer lets them go.
                self._hold.close()
            if not proc.is_running(self._process):
                raise CudaError(f"process {pid} has ended", "start the job again")
            if has_stopped_thread(pid):
                # Someone has stopped the job, as with Ctrl-Z, and the driver would wait for ever.
                send_signal(self._process, signal.SIGCONT)
            if ticks != (ticks := cpu_ticks(pid)):
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > _LONGEST_STANDSTILL:
                self._hold.close()
        return answer.result()


def _driver_thread(pid: int) -> int | None:
    """The ID of the driver's thread in this process, or None if the driver does not tell."""
    with contextlib.suppress(CudaError):
        return int(cuda.call("cuCheckpointProcessGetRestoreThreadId", pid))
    return None


def _read_state(pid: int) -> ProcessState | None:
    """None if the driver does not tell.

    It waits for a step that is under way, even if the process that began it has died.
    """
    try:
        # Driver 580 answers once a step is over. Later ones have states for a step under way.
        while (state := int(cuda.call("cuCheckpointProcessGetState", pid))) not in _STATES:
            time.sleep(0.05)
    except CudaError as error:
        if error.name in ("CUDA_ERROR_NOT_FOUND", "CUDA_ERROR_NOT_SUPPORTED"):
            return None
        raise
    return _STATES[state]


# Keeping a job's CPU threads still while its GPU memory is away.
#
# Most CUDA calls block in a paused process, but some fail, and the job would crash. So a paused job
# is stopped with SIGSTOP. The driver cannot work in a stopped process, however, so while memory
# moves, every thread but the driver's is held with ptrace instead.

_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
# The states of a thread that runs no code: stopped, held by a tracer, or dead.
_STILL = frozenset("TtZX")
# A thread that waits for a disk stops only afterwards, but it runs none of the job's code before.
_PATIENCE = 0.5


def stop_processes(find: Callable[[], Iterable[Process]]) -> None:
    """Stop every process that `find` returns, and the children that they start meanwhile."""
    stopped: set[Process] = set()
    while running := [process for process in find() if process not in stopped]:
        stopped.update(running)
        pids = [process.pid for process in running if send_signal(process, signal.SIGSTOP)]
        _wait_until_still([(pid, thread) for pid in pids for thread in proc.threads(pid)])


def carry_on(processes: list[Process]) -> None:
    # Children come first, so that a shell inside the job never finds its child stopped.
    for process in reversed(processes):
        send_signal(process, signal.SIGCONT)


@contextlib.contextmanager
def _holding_threads(pid: int, except_thread: int) -> Iterator[None]:
    """Holds every thread of a process but one, as far as the system allows ptrace.

    The kernel lets a tracer's threads go when the tracer ends. So the tracer is a thread that does
    nothing else, and no kill or error can leave the job held.
    """
    is_held, is_over = threading.Event(), threading.Event()

    def trace() -> None:
        try:
            _seize(pid, except_thread)
        finally:
            is_held.set()
        is_over.wait()

    tracer = threading.Thread(target=trace, daemon=True)
    tracer.start()
    is_held.wait()
    try:
        yield
    finally:
        is_over.set()
        # Thread.join returns a moment before the kernel has ended the thread.
        while tracer.native_id in proc.threads("self"):
            time.sleep(0.001)


def _seize(pid: int, except_thread: int) -> None:
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    tried = {except_thread}
    while threads := set(proc.threads(pid)) - tried:
        tried |= threads
        held = [
            (pid, thread)
            for thread in threads
            if ptrace(_PTRACE_SEIZE, thread, 0, 0) == ptrace(_PTRACE_INTERRUPT, thread, 0, 0) == 0
        ]
        if not held:
            return
        _wait_until_still(held)


def _wait_until_still(threads: list[tuple[int, int]]) -> None:
    deadline = time.monotonic() + _PATIENCE
    for pid, thread in threads:
        while thread_state(pid, thread) not in _STILL and time.monotonic() < deadline:
            time.sleep(0.001)


def thread_state(pid: int, thread: int) -> str:
    """The letter that `ps` shows."""
    found = proc.stat(f"{pid}/task/{thread}")
    return found.state if found else "X"


def has_stopped_thread(pid: int) -> bool:
    return any(thread_state(pid, thread) == "T" for thread in proc.threads(pid))


def cpu_ticks(pid: int) -> int:
    found = proc.stat(pid)
    return found.user_ticks + found.system_ticks if found else 0


def has_fatal_signal(pid: int) -> bool:
    """Whether a signal that asks a stopped process to end is waiting for it to be continued."""
    return any(
        proc.has_signal(pid, each, "ShdPnd")
        # A handler might need the GPU, so its signal has to wait for the resume.
        and not proc.has_signal(pid, each, "SigCgt", "SigIgn", "SigBlk")
        for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    )
