"""Keeping a paused job stopped, although `fg`, `bg` or `kill -CONT` continues it."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from gpuselect import _processes
from gpuselect._pausing import stopping
from gpuselect._pausing.job import Job
from gpuselect._records import Process
from gpuselect._store import pausing

POLL_PERIOD = 0.1


@contextlib.contextmanager
def guarded(job: Job, when_ended: Callable[[], None]) -> Iterator[None]:
    """Guard the job during a wait for its GPUs. `when_ended` is called if the job ends."""
    is_over = threading.Event()

    def guard() -> None:
        processes, stopped = job.processes(), job.stoppable_processes()
        while not is_over.wait(POLL_PERIOD):
            has_record = pausing.has_record(job.folder, job.claim)
            if not has_record or not any(map(_processes.is_running, processes)):
                when_ended()
                return
            if needs_attention(stopped):
                stopped = stop_again(job)

    thread = threading.Thread(target=guard, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def needs_attention(stopped: list[Process]) -> bool:
    """Whether one of these has been continued, has ended, or has been told to end."""
    return any(
        not _processes.is_stopped(each) or stopping.has_fatal_signal(each.pid) for each in stopped
    )


def stop_again(job: Job) -> list[Process]:
    """Stop the job's processes, but let those end that have been told to. Returns them all."""
    processes = job.stoppable_processes()
    if ending := [each for each in processes if stopping.has_fatal_signal(each.pid)]:
        stopping.carry_on(ending)
    else:
        job.stop()
    return processes
