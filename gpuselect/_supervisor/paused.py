"""Letting a paused job use its grace time when it is cancelled."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from gpuselect._claims.planning import Site
from gpuselect._errors import GpuSelectError
from gpuselect._pausing.job import open_job
from gpuselect._pausing.resume import resume
from gpuselect._pausing.takeover import take_over
from gpuselect._records import ClaimRecord, PauseNote
from gpuselect._supervisor.ending import CANCEL_GRACE, has_program


@contextlib.contextmanager
def ready_to_end(
    jobs: Sequence[ClaimRecord], claims: Sequence[ClaimRecord], site: Site
) -> Iterator[None]:
    """In this block nobody pauses these jobs, or stops them again.

    One that may want to save its work first gets its GPUs back, if they are free.
    """
    ids = {job.id for job in jobs}
    outer = {each for job in jobs for each in job.outer}
    with contextlib.ExitStack() as stack:
        for claim in claims:
            note = claim.pause or PauseNote()
            if (note.keeper and claim.id in ids) or (note.step and claim.id in ids | outer):
                with contextlib.suppress(GpuSelectError, OSError):
                    job = stack.enter_context(open_job(claim, site))
                    stack.enter_context(take_over(job, CANCEL_GRACE))
                    is_own = claim.id in ids and claim.uid == os.geteuid()
                    if is_own and job.note.step and has_program(job.processes()):
                        resume(job, timeout=0, tell=lambda _: None)
        yield
