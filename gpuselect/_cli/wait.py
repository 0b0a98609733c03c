"""Wait for submitted jobs, and name those that failed.

With no ID or label it waits for all of yours, or inside a submitted job for those which that job
submitted. It exits with 0 if all succeeded, and otherwise with 1.
Ctrl-C stops the waiting, not the jobs.

examples:
  gpuselect wait
  gpuselect wait --label lr-sweep && python plot.py
  gpuselect wait 3fa91c07 8b2
"""

import argparse
import os

from gpuselect._cli.submitted import find_jobs, own_folder
from gpuselect._cli.wait_display import wait_for
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._errors import UsageError
from gpuselect._sweeps.selection import all_jobs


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
        own_id = os.environ.get(CLAIM_VARIABLE, "")
        if options.label is None and any(own_id in each.running for each in submissions):
            # The other jobs may be waiting for this job's GPU, or for this job to end.
            submissions = [
                each for each in submissions if each.order.environment.get(CLAIM_VARIABLE) == own_id
            ]
        chosen = all_jobs(submissions, options.label)
        if not chosen and options.label is not None:
            raise UsageError(f"you have no job labelled {options.label!r}; see `gpuselect jobs`")
        return wait_for([each for each in chosen if each.job.id != own_id])
