"""Keeping a paused job stopped, although `fg`, `bg` or `kill -CONT` continues it."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from gpuselect import _processes
from gpuselect._pausing import stopping
from gpuselect._pausing.errors import BusyError, JobEndedError
from gpuselect._pausing.job import Job, raise_busy
from gpuselect._records import Process
from gpuselect._store import pausing

_POLL_PERIOD = 0.1


def guard_until_resumed(job: Job) -> None:
    """The work of the process that `gpuselect pause` leaves behind."""
    paused_since, stopped = job.note.paused_since, job.stoppable_processes()
    try:
        while paused_since is not None and job.note.paused_since == paused_since:
            time.sleep(_POLL_PERIOD)
            if stopped and not _needs_attention(stopped) and _has_record(job):
                continue
            with contextlib.suppress(BusyError), job.control(raise_busy):
                # A job that has its GPUs back may be in the middle of a restore.
                if job.note.paused_since == paused_since and job.is_set_aside:
                    stopped = _stop_again(job)
    except JobEndedError:
        # The job's remaining processes cannot exit while they are stopped.
        stopping.carry_on(stopped)


@contextlib.contextmanager
def guarded(job: Job, when_ended: Callable[[], None]) -> Iterator[None]:
    """Guard the job during a wait for its GPUs. `when_ended` is called if the job ends."""
    is_over = threading.Event()

    def guard() -> None:
        processes, stopped = job.processes(), job.stoppable_processes()
        while not is_over.wait(_POLL_PERIOD):
            if not any(map(_processes.is_running, processes)) or not _has_record(job):
                when_ended()
                return
            if _needs_attention(stopped):
                stopped = _stop_again(job)

    thread = threading.Thread(target=guard, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _has_record(job: Job) -> bool:
    return pausing.has_record(job.folder, job.claim)


def _needs_attention(stopped: list[Process]) -> bool:
    """Whether one of these has been continued, has ended, or has been told to end."""
    return any(
        not _processes.is_stopped(each) or stopping.has_fatal_signal(each.pid) for each in stopped
    )


def _stop_again(job: Job) -> list[Process]:
    """Stop the job's processes, but let those end that have been told to. Returns them all."""
    processes = job.stoppable_processes()
    if ending := [each for each in processes if stopping.has_fatal_signal(each.pid)]:
        stopping.carry_on(ending)
    else:
        job.stop()
    return processes
