"""Wait for submitted jobs, and say why some failed.

With no ID or label it takes your unfinished jobs, and those that have ended unnoticed: neither an
earlier `wait` has reported them, nor did you cancel them. In a script that has submitted jobs,
in a submitted job and in a Slurm job, it takes only what was submitted from there. It exits with 0
if all succeeded, and otherwise with 1. Ctrl-C stops the waiting, not the jobs.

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
from gpuselect._errors import UsageError
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.job_variables import JOB_VARIABLE
from gpuselect._sweeps.scripts import enclosing_scripts
from gpuselect._sweeps.selection import Chosen, all_jobs, find_jobs, labelled
from gpuselect._sweeps.submission import Submission


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--label", metavar="TEXT", help="your jobs with this label")


def main(options: argparse.Namespace) -> int:
    if options.ids and options.label is not None:
        raise UsageError("both IDs and --label were given", "give one or the other")
    with own_folder() as folder:
        if options.ids:
            return wait_for(find_jobs(folder, options.ids, explainer(options)))
        tell_of_other_folders()
        if options.label is None:
            chosen = _unreported(_submitted_from_here(folder.submissions()))
        else:
            chosen = labelled(folder, options.label)
        return wait_for([each for each in chosen if each.job.id != os.environ.get(JOB_VARIABLE)])


def _submitted_from_here(submissions: list[Submission]) -> list[Submission]:
    names = [name for name in SCHEDULER_JOB_VARIABLES if name in os.environ]
    if any(os.environ.get(JOB_VARIABLE) in each.running for each in submissions):
        # The other jobs may be waiting for this job's GPU, or for this job to end.
        names = [JOB_VARIABLE]
    return [
        submission
        for submission in submissions
        if all(submission.order.environment.get(name) == os.environ[name] for name in names)
    ]


def _unreported(submissions: list[Submission]) -> list[Chosen]:
    """A script judges its own jobs, whatever anyone else has been told of them."""
    for script in enclosing_scripts():
        if own := all_jobs(each for each in submissions if script in each.order.scripts):
            return [e for e in own if not (e.job.is_finished() and script in e.job.reported_to)]
    return [e for e in all_jobs(submissions) if not (e.job.is_finished() and e.job.is_reported)]
