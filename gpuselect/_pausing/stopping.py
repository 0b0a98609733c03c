"""Keeping a job's CPU threads still while its GPU memory is away.

Most CUDA calls block in a paused process, but some fail, and the job would crash. So a paused job
is stopped with SIGSTOP. The driver cannot work in a stopped process, however, so while memory
moves, every thread but the driver's is held with ptrace instead.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable

from gpuselect import _processes
from gpuselect._claims.job_processes import send_signal
from gpuselect._processes import Process

_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
_PR_SET_PTRACER = 0x59616D61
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
        _wait_until_still([(pid, thread) for pid in pids for thread in _threads(pid)])


def carry_on(processes: list[Process]) -> None:
    # Children come first, so that a shell inside the job never finds its child stopped.
    for process in reversed(processes):
        send_signal(process, signal.SIGCONT)


def let_hold_threads(pid: int) -> None:
    """Allow this process to hold the caller's threads where Yama restricts ptrace, as on Ubuntu."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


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
        while os.path.exists(f"/proc/self/task/{self._tracer.native_id}"):
            time.sleep(0.001)


def _seize(pid: int, except_thread: int) -> None:
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    tried = {except_thread}
    while threads := _threads(pid) - tried:
        tried |= threads
        held = [
            (pid, thread)
            for thread in threads
            if ptrace(_PTRACE_SEIZE, thread, 0, 0) == ptrace(_PTRACE_INTERRUPT, thread, 0, 0) == 0
        ]
        if not held:
            return
        _wait_until_still(held)


def thread_names(pid: int) -> list[str]:
    return list(filter(None, map(_processes.program_name, _threads(pid))))


def _threads(pid: int) -> set[int]:
    with contextlib.suppress(OSError):
        return set(map(int, os.listdir(f"/proc/{pid}/task")))
    return set()


def _wait_until_still(threads: list[tuple[int, int]]) -> None:
    deadline = time.monotonic() + _PATIENCE
    for pid, thread in threads:
        while thread_state(pid, thread) not in _STILL and time.monotonic() < deadline:
            time.sleep(0.001)


def thread_state(pid: int, thread: int) -> str:
    """The letter that `ps` shows."""
    return (_stat(f"{pid}/task/{thread}") or ["X"])[0]


def has_stopped_thread(pid: int) -> bool:
    return any(thread_state(pid, thread) == "T" for thread in _threads(pid))


def cpu_ticks(pid: int) -> int:
    return sum(map(int, _stat(str(pid))[11:13]))


def _stat(path: str) -> list[str]:
    with contextlib.suppress(OSError), open(f"/proc/{path}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].decode().split()
    return []


def has_fatal_signal(pid: int) -> bool:
    """Whether a signal that asks a stopped process to end is waiting for it to be continued."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as file:
        lines = dict(line.split(b":", 1) for line in file)
        # A handler might need the GPU, so its signal has to wait for the resume.
        handled = int(lines[b"SigCgt"], 16) | int(lines[b"SigIgn"], 16) | int(lines[b"SigBlk"], 16)
        fatal = int(lines[b"ShdPnd"], 16) & ~handled
        return any(
            fatal >> (each - 1) & 1 for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        )
    return False
