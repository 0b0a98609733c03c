"""The CUDA driver's checkpoint calls."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from threading import Thread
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


class Checkpointer:
    """The steps are lock, checkpoint, restore and unlock, and any process may take each of them.

    A step that the driver refuses raises CudaError. The work is done by a thread of the driver
    inside the target process, so every call but `driver_thread` hangs while that thread is stopped.
    This starts CUDA in the calling process, but makes no context and so takes no GPU memory.
    """

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        # cuda-bindings 13.0.1 can checkpoint a process, but lacks the call that brings it back.
        if not hasattr(cuda.driver(), "cuCheckpointProcessRestore"):
            raise CudaError(
                "this version of cuda-bindings cannot restore a job",
                "upgrade it with `pip install -U cuda-bindings`",
            )
        # Without persistence mode, a restore needs its caller to have the job's GPUs open.
        os.environ[MASK] = ",".join(gpu.uuid for gpu in gpus)
        cuda.call("cuInit", 0)

    def driver_thread(self, pid: int) -> int | None:
        """The ID of that thread, or None if the driver does not tell."""
        try:
            return int(cuda.call("cuCheckpointProcessGetRestoreThreadId", pid))
        except CudaError:
            return None

    def state(self, pid: int) -> ProcessState | None:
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

    def lock(self, pid: int, timeout: float) -> None:
        options = cuda.driver().CUcheckpointLockArgs()
        options.timeoutMs = int(1000 * timeout)
        cuda.call("cuCheckpointProcessLock", pid, options)

    def checkpoint(self, pid: int) -> None:
        cuda.call("cuCheckpointProcessCheckpoint", pid, None)

    def restore(self, pid: int) -> None:
        """Without room on the GPU this fails, and the process can then never be restored."""
        cuda.call("cuCheckpointProcessRestore", pid, None)

    def unlock(self, pid: int) -> None:
        cuda.call("cuCheckpointProcessUnlock", pid, None)


# Moving one process's GPU memory out and back, with its threads kept from the paused GPU.

_T = TypeVar("_T")

# How long the job's work on the GPU, such as one long kernel, may take to reach its end.
LOCK_TIMEOUT = 10.0
# If the job uses no processor time for this long during a step, the driver is probably waiting for
# one of the threads that are held, so they are let go.
_LONGEST_STANDSTILL = 3.0
_WATCH_PERIOD = 0.1


class Transfer:
    """The driver's steps for one process. Each raises CudaError if the driver refuses."""

    def __init__(self, driver: Checkpointer, process: Process, keeps_running: bool) -> None:
        self._driver = driver
        self._process = process
        # A notebook's kernel is never stopped, because it must receive the next cell.
        self._keeps_running = keeps_running
        self._hold: ThreadHold | None = None

    def move_out(self, when_locked: Callable[[], None]) -> None:
        """Leaves the process stopped. If this raises, `move_back` undoes what was done."""
        pid = self._process.pid
        # The lock waits for the threads to leave their CUDA calls, so they still run here.
        self._ask(lambda: self._driver.lock(pid, LOCK_TIMEOUT))
        when_locked()
        with self._threads_held():
            self._ask(lambda: self._driver.checkpoint(pid))
            self._stop()

    def move_back(
        self, has_room: Callable[[], bool], is_on_gpu: Callable[[], bool]
    ) -> ProcessState:
        """Undo whichever steps have been taken, and return the state that the process is left in.

        That is "running", or "checkpointed" without room, or "failed". `has_room` is asked at the
        last moment, to leave other programs the least time to take that room.
        """
        pid = self._process.pid
        state: ProcessState | None = None
        with self._threads_held():
            send_signal(self._process, signal.SIGCONT)
            try:
                state = self._state(is_on_gpu)
                if state == "checkpointed" and has_room():
                    state = self._restore()
                if state == "locked":
                    self._ask(lambda: self._driver.unlock(pid))
                    state = "running"
            finally:
                # After an error too, the threads must not run on without their GPU.
                if state != "running":
                    self._stop()
        return state

    def _restore(self) -> ProcessState:
        try:
            self._ask(lambda: self._driver.restore(self._process.pid))
        except CudaError:
            # Whatever the driver now says of the process, a second restore fails too.
            return "failed"
        return "locked"

    def _stop(self) -> None:
        if not self._keeps_running:
            stop_processes(lambda: [self._process])

    def _state(self, is_on_gpu: Callable[[], bool]) -> ProcessState:
        pid = self._process.pid
        if state := self._ask(lambda: self._driver.state(pid)):
            return state
        # The driver does not tell. But only a locked process can be unlocked, and of the other
        # two states, only a running one is listed on its GPU.
        with contextlib.suppress(CudaError):
            self._ask(lambda: self._driver.unlock(pid))
            return "running"
        return "running" if is_on_gpu() else "checkpointed"

    @contextlib.contextmanager
    def _threads_held(self) -> Iterator[None]:
        pid = self._process.pid
        thread = None if self._keeps_running else self._driver.driver_thread(pid)
        self._hold = ThreadHold(pid, thread) if thread else None
        try:
            yield
        finally:
            self._release_threads()

    def _release_threads(self) -> None:
        if self._hold:
            self._hold.release()
            self._hold = None

    def _ask(self, call: Callable[[], _T]) -> _T:
        """Make a call to the driver, and remove whatever would make it hang."""
        answer: Future[_T] = Future()

        def ask() -> None:
            try:
                answer.set_result(call())
            except Exception as error:
                answer.set_exception(error)

        Thread(target=ask, daemon=True).start()
        pid = self._process.pid
        ticks, last_progress = cpu_ticks(pid), time.monotonic()
        while not wait([answer], _WATCH_PERIOD).done:
            if not proc.is_running(self._process) or thread_state(pid, pid) == "Z":
                # Its dead threads remain until their tracer lets them go.
                self._release_threads()
            if not proc.is_running(self._process):
                raise CudaError(f"process {pid} has ended", "start the job again")
            if has_stopped_thread(pid):
                # Someone has stopped the job, as with Ctrl-Z, and the driver would wait for ever.
                send_signal(self._process, signal.SIGCONT)
            if ticks != (ticks := cpu_ticks(pid)):
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > _LONGEST_STANDSTILL:
                self._release_threads()
        return answer.result()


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


class ThreadHold:
    """Holds every thread of a process but one, as far as the system allows ptrace.

    The kernel lets a tracer's threads go when the tracer ends. So the tracer is a thread that does
    nothing else, and no kill or error can leave the job held.
    """

    def __init__(self, pid: int, except_thread: int) -> None:
        self._is_over = threading.Event()
        is_held = threading.Event()

        def trace() -> None:
            try:
                _seize(pid, except_thread)
            finally:
                is_held.set()
            self._is_over.wait()

        self._tracer = threading.Thread(target=trace, daemon=True)
        self._tracer.start()
        is_held.wait()

    def release(self) -> None:
        self._is_over.set()
        # Thread.join returns a moment before the kernel has ended the thread.
        while self._tracer.native_id in proc.threads("self"):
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
