"""Wait for submitted jobs, and name those that failed.

With no ID or label it takes your unfinished jobs, and those that have ended unnoticed: neither an
earlier `wait` has reported them, nor did you cancel them. Inside a submitted job or a Slurm job,
it takes only what that job submitted. It exits with 0 if all succeeded, and otherwise with 1.
Ctrl-C stops the waiting, not the jobs.

examples:
  gpuselect wait
  gpuselect wait --label lr-sweep && python plot.py
  gpuselect wait 3fa91c07 8b2
"""

import argparse
import os

from gpuselect._claims.fence import SCHEDULER_JOB_VARIABLES
from gpuselect._cli.submitted import find_jobs, own_folder, tell_of_other_folders
from gpuselect._cli.wait_display import wait_for
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._errors import UsageError
from gpuselect._sweeps.selection import all_jobs
from gpuselect._sweeps.submission import Submission


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="jobs or sweeps, or unique prefixes")
    parser.add_argument("--label", metavar="TEXT", help="your jobs with this label")


def main(options: argparse.Namespace) -> int:
    if options.ids and options.label is not None:
        raise UsageError("both IDs and --label were given; give one or the other")
    with own_folder() as folder:
        submissions = folder.submissions()
        if options.ids:
            return wait_for(find_jobs(submissions, options.ids, options))
        tell_of_other_folders()
        own_id = os.environ.get(CLAIM_VARIABLE, "")
        if options.label is None:
            chosen = all_jobs(_submitted_from_here(submissions, own_id))
            chosen = [
                each for each in chosen if not (each.job.is_reported and each.job.has_ended())
            ]
        elif not (chosen := all_jobs(submissions, options.label)):
            raise UsageError(f"you have no job labelled {options.label!r}; see `gpuselect jobs`")
        return wait_for([each for each in chosen if each.job.id != own_id])


def _submitted_from_here(submissions: list[Submission], own_id: str) -> list[Submission]:
    names = [name for name in SCHEDULER_JOB_VARIABLES if name in os.environ]
    if any(own_id in each.running for each in submissions):
        # The other jobs may be waiting for this job's GPU, or for this job to end.
        names = [CLAIM_VARIABLE]
    return [
        submission
        for submission in submissions
        if all(submission.order.environment.get(name) == os.environ[name] for name in names)
    ]
