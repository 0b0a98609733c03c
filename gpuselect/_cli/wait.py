"""Wait for submitted jobs, and say why some failed.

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
from gpuselect._cli.submitted import add_ids, explainer, tell_of_other_folders
from gpuselect._cli.wait_display import wait_for
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._errors import UsageError
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.job_variables import JOB_VARIABLE
from gpuselect._sweeps.selection import all_jobs, find_jobs, with_label
from gpuselect._sweeps.submission import Submission


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--label", metavar="TEXT", help="your jobs with this label")


def main(options: argparse.Namespace) -> int:
    if options.ids and options.label is not None:
        raise UsageError("both IDs and --label were given; give one or the other")
    with own_folder() as folder:
        if options.ids:
            return wait_for(find_jobs(folder, options.ids, explainer(options)))
        submissions = folder.submissions()
        tell_of_other_folders()
        # A job that release 0.2 started knows only its claim.
        variable = JOB_VARIABLE if JOB_VARIABLE in os.environ else CLAIM_VARIABLE
        own_id = os.environ.get(variable, "")
        if options.label is None:
            chosen = all_jobs(_submitted_from_here(submissions, variable))
            chosen = [
                each for each in chosen if not (each.job.is_reported and each.job.has_ended())
            ]
        else:
            chosen = with_label(submissions, options.label)
        return wait_for([each for each in chosen if each.job.id != own_id])


def _submitted_from_here(submissions: list[Submission], variable: str) -> list[Submission]:
    names = [name for name in SCHEDULER_JOB_VARIABLES if name in os.environ]
    if any(os.environ.get(variable) in each.running for each in submissions):
        # The other jobs may be waiting for this job's GPU, or for this job to end.
        names = [variable]
    return [
        submission
        for submission in submissions
        if all(submission.order.environment.get(name) == os.environ[name] for name in names)
    ]
