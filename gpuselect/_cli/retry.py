"""Queue submitted jobs again that have ended, and print their IDs.

Each keeps its ID, request, folder and environment, and its log is continued. A sweep's ID means
those of its jobs that failed, were lost or were cancelled.

examples:
  gpuselect retry --failed
  gpuselect retry 3fa91c07
"""

import argparse

from gpuselect._cli.submitted import find_jobs, own_folder
from gpuselect._errors import UsageError
from gpuselect._messages import say
from gpuselect._sweeps.selection import Chosen, all_jobs, by_submission
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.wake import wake


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="jobs or sweeps, or unique prefixes")
    parser.add_argument("--failed", action="store_true", help="all your failed and lost jobs")


def main(options: argparse.Namespace) -> int:
    if bool(options.ids) == options.failed:
        raise UsageError("retry needs to know which jobs; give either IDs or --failed")
    with own_folder() as folder:
        submissions = folder.submissions()
        chosen = [
            each for each in all_jobs(submissions) if options.failed and each.job.has_failed()
        ]
        for text in options.ids:
            chosen += _named(submissions, text, options)
        groups = by_submission({each.job.id: each for each in chosen}.values())
        for submission, jobs in groups.items():
            folder.queue_again(submission, jobs)
        for context in {submission.order.context for submission in groups}:
            wake(folder, context)
    if not groups:
        say("there is no failed job to run again")
    print("".join(f"{job.id}\n" for jobs in groups.values() for job in jobs), end="")
    return 0


def _named(submissions: list[Submission], text: str, options: argparse.Namespace) -> list[Chosen]:
    chosen = find_jobs(submissions, [text], options)
    if len(chosen) > 1:
        return [each for each in chosen if each.job.has_ended() and each.job.state != "done"]
    job = chosen[0].job
    if not job.has_ended():
        raise UsageError(f"job {job.id} is still {job.state}; wait for it, or cancel it first")
    return chosen
