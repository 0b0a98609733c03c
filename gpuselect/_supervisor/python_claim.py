"""Making a claim of this Python process preemptible: always, or while its notebook is idle."""

import contextlib
import signal

from gpuselect._claims import unsupervised
from gpuselect._claims.planning import Site
from gpuselect._claims.wording import cannot_be_paused
from gpuselect._messages import say
from gpuselect._pausing.errors import JobEndedError
from gpuselect._pausing.job import Job, open_job
from gpuselect._pausing.notebook import IdleWatch
from gpuselect._pinning.pinned_claims import PinnedClaim, active
from gpuselect._processes import send_signal
from gpuselect._scheduling.request import Request
from gpuselect._settings import Settings
from gpuselect._supervisor import start


def attach(held: PinnedClaim, request: Request, settings: Settings, _: object) -> None:
    """Start the claim's supervisor, which is ended before the claim is released."""
    grant = held.grant
    claim, outer = grant.record, grant.outer
    if outer and outer.process == claim.process:
        # It is paused together with its outer claim, as when a notebook's cell is run again.
        if not (outer.pause and outer.pause.keeper):
            say(
                cannot_be_paused(
                    f"this process already holds claim {outer.id}, which is not preemptible"
                )
            )
        return
    with contextlib.ExitStack() as undo:
        job = undo.enter_context(open_job(claim, Site(settings, grant.machine.backend)))
        undo.callback(_end_supervisor, job)
        unsupervised.attach(job.folder, claim, job.backend, "pausing")
        job.refresh()
        if job.note.keeper:
            start.let_hold_threads(job.note.keeper.pid)
        if job.note.keeper and request.pause_idle is not None and not request.preemptible:
            watch = IdleWatch(job, request.pause_idle, lambda: [each.meter for each in active])
            watch.start()
            undo.callback(watch.stop)
        held.undo.append(undo.pop_all().close)


def _end_supervisor(job: Job) -> None:
    # If a pause has just begun, this waits until the job has been resumed.
    with contextlib.suppress(JobEndedError, OSError), job.control():
        if job.note.keeper:
            send_signal(job.note.keeper, signal.SIGKILL)
