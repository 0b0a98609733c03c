"""Queue submitted jobs again that have ended, and print their IDs.

Each keeps its ID, request, folder and environment, and its log is continued. A sweep's ID means
those of its jobs that failed, were lost or were cancelled. Jobs that were cancelled because they
depend on these come back too.

examples:
  gpuselect retry --failed
  gpuselect retry --label lr-sweep
  gpuselect retry 3fa91c07
"""

import argparse
from collections.abc import Sequence

from gpuselect._claims.lookup import matching_id
from gpuselect._cli.submitted import add_ids, explainer, still_held
from gpuselect._errors import UsageError
from gpuselect._messages import say
from gpuselect._sweeps.archive import archive_old
from gpuselect._sweeps.folder import JobsFolder, own_folder
from gpuselect._sweeps.following import tell_of_trouble
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.selection import (
    Chosen,
    Index,
    all_jobs,
    refuse_archived,
    split_ids,
    with_label,
)
from gpuselect._sweeps.steps import hold_back_steps, with_dependents
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.wake import wake


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--failed", action="store_true", help="all your failed and lost jobs")
    parser.add_argument("--label", metavar="TEXT", help="those of them that have this label")
    parser.add_argument(
        "--assume-ended",
        action="store_true",
        help="do not wait for a silent host to say that a lost job no longer runs there",
    )


def main(options: argparse.Namespace) -> int:
    if bool(options.ids) == (options.failed or options.label is not None):
        raise UsageError(
            "retry needs to know which jobs", "give either IDs, or --failed or --label"
        )
    with own_folder() as folder:
        archive_old(folder)
        submissions = _read_submissions(folder, split_ids(options.ids))
        if not (chosen := _choose(submissions, options)):
            say("there is no failed job to run again")
            return 0
        # No dispatcher cancels or releases a dependent job while this lock is held.
        with folder.lock():
            for submission in submissions:
                submission.refresh()
            again, blocked = with_dependents(submissions, chosen)
            steps = hold_back_steps(submissions, again)
            for submission, jobs in again.items():
                folder.mark_unfinished(submission.order.context, submission.name)
                for event in ["retry"] + ["gone"] * options.assume_ended:
                    submission.record(event, jobs=[job.id for job in jobs])
        for context in {submission.order.context for submission in (*again, *steps)}:
            wake(folder, context)
    print("".join(f"{job.id}\n" for jobs in again.values() for job in jobs), end="")
    if held := sum(job.is_held for jobs in again.values() for job in jobs):
        say(still_held(held))
    tell_of_trouble([each for each in again if each.in_doubt])
    for submission, reason in blocked.items():
        say(f"{submission.id} is not queued again: {reason}; retry that job too")
    return 1 if blocked.keys() & {each.submission for each in chosen} else 0


def _may_retry(job: Job) -> bool:
    return job.has_ended() or job.is_in_doubt()


def _read_submissions(folder: JobsFolder, ids: Sequence[str]) -> list[Submission]:
    """The recent ones, and the old ones that those depend on or that may have these IDs."""
    submissions = folder.submissions()
    known = Index(submissions).ids
    if any(matching_id(each, known) is None for each in ids):
        return folder.submissions(with_old=True)
    earlier = {name for each in submissions for name in each.order.upstream()}
    earlier.difference_update(each.name for each in submissions)
    return [*filter(None, map(folder.open, earlier)), *submissions]


def _choose(submissions: Sequence[Submission], options: argparse.Namespace) -> list[Chosen]:
    if not options.ids:
        label = options.label
        pool = all_jobs(submissions) if label is None else with_label(submissions, label)
        return [e for e in pool if e.job.has_failed() and not e.submission.order.is_archived]
    index, chosen = Index(submissions), []
    for text in split_ids(options.ids):
        found = index.find(text, explainer(options))
        if len(found) > 1:
            found = [each for each in found if _may_retry(each.job) and each.job.state != "done"]
        elif not _may_retry(job := found[0].job):
            raise UsageError(
                f"job {job.id} is still {job.state}", "wait for it, or cancel it first"
            )
        refuse_archived(found)
        chosen += found
    return chosen
