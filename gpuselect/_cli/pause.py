"""Move a job's GPU memory to host memory, stop the job, and free its GPUs for others.

The job loses no work, and stays paused until `gpuselect resume`. A job that is not known to come
back is left running, and the reason is given.

examples:
  gpuselect pause 3fa91c07
  gpuselect resume 3fa91c07
"""

import argparse
import math

from gpuselect._cli.flags import read_site
from gpuselect._cli.own_claim import find_own_claim
from gpuselect._messages import say
from gpuselect._pausing.errors import CannotPauseError, RestoreFailedError
from gpuselect._pausing.job import Job, open_job
from gpuselect._pausing.pause import pause
from gpuselect._pausing.resume import bring_back
from gpuselect._pausing.takeover import take_over
from gpuselect._supervisor.start import supervised
from gpuselect._units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `gpuselect status` shows it, or its start")


def main(options: argparse.Namespace) -> int:
    site = read_site(options)
    claim = find_own_claim(options.id, "pause", site)
    with open_job(claim, site) as job, supervised(claim, site), take_over(job):
        if job.note.step == "failed":
            raise RestoreFailedError(claim.id)
        if job.is_set_aside and job.note.step is None:
            say(f"claim {claim.id} is paused already, together with claim {claim.outer[-1]}")
            return 0
        if job.note.step and not job.is_set_aside and job.take_back():
            # An earlier pause or resume was cut off, and the simplest way on is to start afresh.
            bring_back(job)
        if not job.is_set_aside:
            _pause(job)
        else:
            is_notebook = job.note.resumed_by == "cell"
            job.write(step="paused", resumed_by="cell" if is_notebook else "owner")
        size = format_size(job.note.host_memory or 0)
    say(f"paused, with {size} in host memory; bring it back with `gpuselect resume {claim.id}`")
    return 0


def _pause(job: Job) -> None:
    is_idle_notebook = job.note.preemptible and not job.claim.preemptible
    try:
        pause(job, "cell" if is_idle_notebook else "owner")
    except CannotPauseError as error:
        if math.isinf(error.lasts):
            job.write(refusal=error.obstacle)
        raise
