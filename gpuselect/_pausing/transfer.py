"""Moving one process's GPU memory out and back, with its threads kept from the paused GPU."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from threading import Thread
from typing import TypeVar

from gpuselect import _processes
from gpuselect._errors import CudaError
from gpuselect._pausing import stopping
from gpuselect._pausing.checkpoint import Checkpointer, ProcessState
from gpuselect._processes import Process, send_signal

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
        self._hold: stopping.ThreadHold | None = None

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
            stopping.stop(lambda: [self._process])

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
        self._hold = stopping.ThreadHold(pid, thread) if thread else None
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
        ticks, last_progress = stopping.cpu_ticks(pid), time.monotonic()
        while not wait([answer], _WATCH_PERIOD).done:
            if not _processes.is_running(self._process) or stopping.thread_state(pid, pid) == "Z":
                # Its dead threads remain until their tracer lets them go.
                self._release_threads()
            if not _processes.is_running(self._process):
                raise CudaError(f"process {pid} has ended", "start the job again")
            if stopping.has_stopped_thread(pid):
                # Someone has stopped the job, as with Ctrl-Z, and the driver would wait for ever.
                send_signal(self._process, signal.SIGCONT)
            if ticks != (ticks := stopping.cpu_ticks(pid)):
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > _LONGEST_STANDSTILL:
                self._release_threads()
        return answer.result()
