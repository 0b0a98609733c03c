"""How `gpuselect pause` and `gpuselect resume` get control of a job from another process."""

import contextlib
import time
from collections.abc import Iterator

from gpuselect import _processes
from gpuselect._claims.planning import read_waiters
from gpuselect._errors import GpuBusyError
from gpuselect._messages import say_once
from gpuselect._pausing.job import Job
from gpuselect._store.scan import scan
from gpuselect._store.waiters import withdraw

# The keeper has control for a moment each time that it checks the job. That needs no message.
_SILENT_WAIT = 1.0


@contextlib.contextmanager
def take_over(job: Job, timeout: float | None = None) -> Iterator[None]:
    """Get `job.control`. A process that is waiting to resume the job leaves the queue for this."""
    began = time.monotonic()

    def while_busy() -> None:
        for waiter in read_waiters(job.folder, scan(job.folder)):
            if waiter.id == job.claim.id:
                withdraw(job.folder, waiter)
        waited = time.monotonic() - began
        if waited > _SILENT_WAIT:
            if timeout is not None and waited > timeout:
                raise GpuBusyError(_why_busy(job))
            say_once(f"waiting, because {_why_busy(job)}")
        time.sleep(0.03)

    with job.control(while_busy):
        yield


def _why_busy(job: Job) -> str:
    job.refresh()
    for process in filter(None, (job.note.worker, job.note.keeper)):
        if _processes.is_stopped(process):
            return (
                f"process {process.pid} is pausing or resuming claim {job.claim.id}, and is "
                f"stopped; continue it with `kill -CONT {process.pid}`"
            )
    return f"another process is pausing or resuming claim {job.claim.id}; let it finish"
