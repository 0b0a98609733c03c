"""Delete submissions that have ended, with their logs.

Nothing else deletes a log. A sweep is deleted as a whole, and what a step still waits for is left.

examples:
  gpuselect clean 3fa91c07
  gpuselect clean --label lr-sweep
  gpuselect clean --older-than 30d
"""

import argparse
import os
import time

from gpuselect._cli.submitted import add_ids, explainer
from gpuselect._errors import UsageError
from gpuselect._messages import plural, say
from gpuselect._sweeps.archive import clean
from gpuselect._sweeps.folder import JobsFolder, own_folder
from gpuselect._sweeps.location import FROM_OTHER_HOSTS
from gpuselect._sweeps.selection import by_submission, find_jobs, with_label
from gpuselect._sweeps.submission import Submission
from gpuselect._units import format_size, parse_duration

_MOST_NAMED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--label", metavar="TEXT", help="your submissions with this label")
    parser.add_argument(
        "--older-than", metavar="TIME", help="those whose last job ended longer ago than this"
    )


def main(options: argparse.Namespace) -> int:
    if bool(options.ids) + (options.label is not None) + (options.older_than is not None) != 1:
        raise UsageError(
            "clean needs to know what to delete", "give one of IDs, --label and --older-than"
        )
    with own_folder() as folder:
        if options.older_than is None:
            results = [clean(folder, _named(folder, options))]
        else:
            before = time.time() - parse_duration(options.older_than)
            folders = (folder, JobsFolder(os.path.join(folder.path, FROM_OTHER_HOSTS)))
            results = [clean(each, _ended_before(each, before)) for each in folders]
    left = [each for result in results for each in result.left.items()]
    for submission_id, reason in left[:_MOST_NAMED]:
        say(f"{submission_id} is left, because {reason}")
    if left[_MOST_NAMED:]:
        say(f"and so are {len(left) - _MOST_NAMED:,} more")
    jobs, size = sum(each.jobs for each in results), sum(each.size for each in results)
    say(f"deleted {plural(jobs, 'job')}, which freed {format_size(size)}")
    return 0


def _named(folder: JobsFolder, options: argparse.Namespace) -> list[Submission]:
    if options.ids:
        groups = by_submission(find_jobs(folder, options.ids, explainer(options)))
    else:
        groups = by_submission(with_label(folder.submissions(with_old=True), options.label))
    for submission, jobs in groups.items():
        if len(jobs) < len(submission.jobs):
            raise UsageError(
                f"job {jobs[0].id} is a part of sweep {submission.id}",
                f"to delete them all, run `gpuselect clean {submission.id}`",
            )
    return list(groups)


def _ended_before(folder: JobsFolder, moment: float) -> list[Submission]:
    ended = (each for each in folder.submissions(with_old=True) if each.is_finished())
    return [each for each in ended if all((job.ended or 0) < moment for job in each.jobs.values())]
