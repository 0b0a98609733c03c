"""Keeping a job's CPU threads still while its GPU memory is away.

Most CUDA calls block in a paused process, but some fail, and the job would crash. So a paused job
is stopped with SIGSTOP. The driver cannot work in a stopped process, however, so while memory
moves, every thread but the driver's is held with ptrace instead.
"""

import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterable

from gpuselect import _processes
from gpuselect._processes import Process, send_signal

_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
# The states of a thread that runs no code: stopped, held by a tracer, or dead.
_STILL = frozenset("TtZX")
# A thread that waits for a disk stops only afterwards, but it runs none of the job's code before.
_PATIENCE = 0.5


def stop(find: Callable[[], Iterable[Process]]) -> None:
    """Stop every process that `find` returns, and the children that they start meanwhile."""
    stopped: set[Process] = set()
    while running := [process for process in find() if process not in stopped]:
        stopped.update(running)
        pids = [process.pid for process in running if send_signal(process, signal.SIGSTOP)]
        _wait_until_still([(pid, thread) for pid in pids for thread in _processes.threads(pid)])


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
        while self._tracer.native_id in _processes.threads("self"):
            time.sleep(0.001)


def _seize(pid: int, except_thread: int) -> None:
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    tried = {except_thread}
    while threads := set(_processes.threads(pid)) - tried:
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
    found = _processes.stat(f"{pid}/task/{thread}")
    return found.state if found else "X"


def has_stopped_thread(pid: int) -> bool:
    return any(thread_state(pid, thread) == "T" for thread in _processes.threads(pid))


def cpu_ticks(pid: int) -> int:
    found = _processes.stat(pid)
    return found.user_ticks + found.system_ticks if found else 0


def has_fatal_signal(pid: int) -> bool:
    """Whether a signal that asks a stopped process to end is waiting for it to be continued."""
    return any(
        _processes.has_signal(pid, each, "ShdPnd")
        # A handler might need the GPU, so its signal has to wait for the resume.
        and not _processes.has_signal(pid, each, "SigCgt", "SigIgn", "SigBlk")
        for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    )
