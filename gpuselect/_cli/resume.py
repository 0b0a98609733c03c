"""Wait for the GPUs that a paused job had, and bring the job back onto them.

If the wait is interrupted, the job stays paused. This also mends a pause or a resume that was cut
off by a kill.

examples:
  gpuselect resume 3fa91c07
  gpuselect resume 3fa9 --timeout 10m
"""

import argparse

from gpuselect._cli.flags import read_site
from gpuselect._cli.own_claim import find_own_claim
from gpuselect._errors import UsageError
from gpuselect._messages import say
from gpuselect._pausing.job import open_job
from gpuselect._pausing.resume import resume
from gpuselect._pausing.takeover import take_over
from gpuselect._supervisor.start import supervised
from gpuselect._units import parse_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `gpuselect status` shows it, or its start")
    parser.add_argument(
        "--timeout", metavar="TIME", help="longest wait: 30s, 10m; 0 never waits (default: wait)"
    )


def main(options: argparse.Namespace) -> int:
    site = read_site(options)
    timeout = None if options.timeout is None else parse_duration(options.timeout)
    claim = find_own_claim(options.id, "resume", site)
    with open_job(claim, site) as job, supervised(claim, site), take_over(job, timeout):
        if job.is_set_aside and job.note.step is None:
            outer = claim.outer[-1]
            raise UsageError(f"claim {claim.id} is paused with claim {outer}", "resume that one")
        if job.note.step is None:
            say(f"claim {claim.id} is not paused")
            return 0
        resume(job, timeout)
    say(f"claim {claim.id} has resumed")
    return 0
