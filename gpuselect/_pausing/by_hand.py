"""What `gpuselect pause` and `gpuselect resume` have in common."""

import contextlib
import os
import time
from collections.abc import Iterator

from gpuselect._claims.lookup import find_by_id
from gpuselect._claims.planning import read_waiters, visit
from gpuselect._claims.wording import name_holder
from gpuselect._devices.backend import Backend
from gpuselect._errors import GpuBusyError, UsageError
from gpuselect._messages import say_once
from gpuselect._pausing.job import Job
from gpuselect._records import ClaimRecord
from gpuselect._settings import Settings
from gpuselect._store.scan import scan
from gpuselect._store.waiters import withdraw

# The keeper has control for a moment at each of its looks, which is not worth a message.
_SILENT_WAIT = 1.0


def find_own_claim(typed: str, action: str, backend: Backend, settings: Settings) -> ClaimRecord:
    with visit(backend, settings) as (folder, contents):
        waiters = read_waiters(folder, contents)
        found = find_by_id(typed, [*contents.claims, *contents.paused, *waiters])
    if found is None:
        raise UsageError(f"there is no claim {typed!r}; it may have ended, see `gpuselect status`")
    if found.uid != os.geteuid():
        raise UsageError(f"{found.id} belongs to {name_holder(found)}; only they can {action} it")
    if not isinstance(found, ClaimRecord):
        raise UsageError(
            f"{found.id} is a waiting request, and has not started; "
            f"to withdraw it, use `gpuselect cancel {found.id}`"
        )
    return found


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
            busy = f"another process is pausing or resuming claim {job.claim.id}"
            if timeout is not None and waited > timeout:
                raise GpuBusyError(f"{busy}; try again when it has finished")
            say_once(f"waiting, because {busy}")
        time.sleep(0.03)

    with job.control(while_busy):
        yield
