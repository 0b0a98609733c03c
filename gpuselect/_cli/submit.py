"""The commands that queue or change submitted jobs: `submit`, `retry`, `update` and `clean`."""

import argparse
import json
import os
import time
from collections.abc import Sequence

from gpuselect._base.config import FROM_OTHER_HOSTS
from gpuselect._base.errors import UsageError
from gpuselect._base.interrupts import uninterrupted
from gpuselect._base.messages import plural, say
from gpuselect._base.units import format_size, parse_duration
from gpuselect._cli import flags
from gpuselect._cli.flags import OutputError, Subcommand, flag
from gpuselect._cli.jobs import add_ids, explainer, still_held, wait_for
from gpuselect._sweeps.context import lift_soft_limits, refuse_if_too_large
from gpuselect._sweeps.folder import JobsFolder, archive_old, clean, own_folder
from gpuselect._sweeps.job import Dependencies, Order
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.lines import MOST_JOBS, read_list
from gpuselect._sweeps.selection import (
    Chosen,
    JobIndex,
    all_jobs,
    by_submission,
    find_jobs,
    labelled,
    refuse_archived,
    split_ids,
    tell_of_trouble,
    with_label,
)
from gpuselect._sweeps.steps import as_dependencies
from gpuselect._sweeps.submitting import check_programs, make_order, queue, read_number
from gpuselect._sweeps.updating import may_retry, retry, submissions_for_retry, update

_SUBMIT_HELP = """\
Queue a command, or each line of a file, to run in the background, and print the IDs.

A job runs in this folder and environment, and its output goes to a log. The request applies to
each job. With `--memory auto` the first job is measured, and the others get budgets to match.

examples:
  gpuselect submit -- python train.py
  gpuselect submit --memory auto --label lr-sweep --wait -f jobs.txt
  for lr in 0.1 0.01; do echo "python train.py --lr $lr"; done | gpuselect submit --retries 1 -f -
  gpuselect submit -g 0 --after "$(gpuselect submit -f jobs.txt)" -- python plot.py
  gpuselect submit --hosts a,b,c -f jobs.txt
"""


def _add_submit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", help="one shell command a line; - is stdin")
    parser.add_argument("--retries", metavar="N", help="run a job that fails up to N more times")
    parser.add_argument("--wait", action="store_true", help="then wait, as `gpuselect wait` does")
    group = parser.add_argument_group("experiments")
    group.add_argument(
        "--json", action="store_true", help="print the sweep's and jobs' IDs as JSON"
    )
    group.add_argument("--jobs", metavar="N", help="run at most N of these jobs at once")
    for name, text in (("--after", "have succeeded"), ("--after-any", "have ended in any way")):
        text = f"start once these jobs or sweeps {text}"
        group.add_argument(name, metavar="IDS", action="append", help=text)
    group.add_argument(
        "--requeue",
        action="store_true",
        help="at its time limit, or if preempted and not pausable, end it and queue it again",
    )
    flags.add_hosts(group, "run on whichever of these machines has room first")
    gpus_help = "how many GPUs, all or none; 0 for none (default: 1)"
    flags.add_request_flags(parser, gpus_help, offers_mps=True)
    flags.add_command(parser)


def _submit_command(options: argparse.Namespace) -> int:
    order = make_order(
        flags.request_words(options),
        flags.flag,
        gpus=options.gpus,
        retries=options.retries,
        jobs=options.jobs,
        after=_read_dependencies(options.after, options),
        after_any=_read_dependencies(options.after_any, options),
        requeue=options.requeue,
        mps=options.mps,
        machine=options.machine,
        hosts=options.hosts,
    )
    commands = _read_commands(options, order)
    refuse_if_too_large(order, commands)
    # The order has this shell's limits, which are meant for the jobs and not for their journal.
    lift_soft_limits()
    with uninterrupted():
        submission = queue(order, commands)
        document = {"sweep": submission.id, "jobs": list(submission.jobs)}
        try:
            print(json.dumps(document) if options.json else "\n".join(submission.jobs), flush=True)
        except OutputError:
            say("the jobs are queued all the same, and `gpuselect jobs` lists their IDs")
            raise
    if len(commands) > 1:
        say(f"queued {len(commands):,} jobs as sweep {submission.id}")
    if not options.wait:
        return 0

    with own_folder():
        return wait_for(all_jobs([submission]))


def _read_dependencies(texts: list[str] | None, options: argparse.Namespace) -> Dependencies:
    if texts is None:
        return {}

    with own_folder() as folder:
        return as_dependencies(find_jobs(folder, texts, explainer(options)))


def _read_commands(options: argparse.Namespace, order: Order) -> Sequence[str | list[str]]:
    if options.file is None:
        command = flags.read_command(options, "submit")
        check_programs([command], order, "echo {} | gpuselect submit -f -")
        return [command]
    if options.command not in ([], ["--"]):
        raise UsageError("both -f and a command were given", "give one of them, not both")
    return read_list(options.file, order.needs_gpus)


# gpuselect retry

_RETRY_HELP = """\
Queue submitted jobs again that have ended, and print their IDs.

Each keeps its ID, request, folder and environment, and its log is continued. A sweep's ID means
those of its jobs that failed, were lost or were cancelled. Jobs that were cancelled because they
depend on these come back too.

examples:
  gpuselect retry --failed
  gpuselect retry --label lr-sweep
  gpuselect retry 3fa91c07
"""


def _add_retry_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--failed", action="store_true", help="all your failed and lost jobs")
    parser.add_argument("--label", metavar="TEXT", help="those of them that have this label")
    parser.add_argument(
        "--assume-ended",
        action="store_true",
        help="do not wait for a silent host to say that a lost job no longer runs there",
    )


def _retry_command(options: argparse.Namespace) -> int:
    if bool(options.ids) == (options.failed or options.label is not None):
        raise UsageError(
            "retry needs to know which jobs", "give either IDs, or --failed or --label"
        )
    with own_folder() as folder:
        archive_old(folder)
        submissions = submissions_for_retry(folder, split_ids(options.ids))
        if not (chosen := _choose(submissions, options)):
            say("there is no failed job to run again")
            return 0
        again, blocked = retry(folder, submissions, chosen, options.assume_ended)
    print("".join(f"{job.id}\n" for jobs in again.values() for job in jobs), end="")
    if held := sum(job.is_held for jobs in again.values() for job in jobs):
        say(still_held(held))
    tell_of_trouble([each for each in again if each.in_doubt])
    for submission, reason in blocked.items():
        say(f"{submission.id} is not queued again: {reason}; retry that job too")
    return 1 if blocked.keys() & {each.submission for each in chosen} else 0


def _choose(submissions: Sequence[Submission], options: argparse.Namespace) -> list[Chosen]:
    if not options.ids:
        label = options.label
        pool = all_jobs(submissions) if label is None else with_label(submissions, label)
        return [e for e in pool if e.job.has_failed() and not e.submission.order.is_archived]
    index, chosen = JobIndex(submissions), []
    for text in split_ids(options.ids):
        found = index.find(text, explainer(options))
        if len(found) > 1:
            found = [each for each in found if may_retry(each.job) and each.job.state != "done"]
        chosen += found
    return chosen


# gpuselect update

_UPDATE_HELP = """\
Change submitted jobs, or hold queued ones. They keep their IDs and their places.

A running job takes a new time or priority at once, and a new budget with its next attempt. For a
job that has ended, this sets what `retry` will use.

examples:
  gpuselect update 3fa91c07 --time 8h
  gpuselect update --label lr-sweep --jobs 2
  gpuselect update --label lr-sweep --hold
"""


def _add_update_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--label", metavar="TEXT", help="your jobs with this label")
    group = parser.add_argument_group("what to change")
    group.add_argument("--priority", metavar="N", help="among your own jobs, the highest is first")
    group.add_argument("--time", metavar="TIME", help="the time limit, counted from a job's start")
    group.add_argument("--memory", metavar="SIZE", help="the budget on each GPU, or auto")
    group.add_argument("--jobs", metavar="N", help="run at most N jobs of their sweep at once")
    group.add_argument(
        "--hold", action=argparse.BooleanOptionalAction, help="keep them from starting, or let them"
    )


def _update_command(options: argparse.Namespace) -> int:
    if bool(options.ids) == (options.label is not None):
        raise UsageError("update needs to know which jobs", "give either IDs or --label")
    given = {key: getattr(options, key) for key in ("priority", "time", "memory")}
    words = {key: value for key, value in given.items() if value is not None}
    most_at_once = read_number(options.jobs, "--jobs", 1, MOST_JOBS)
    if not words and most_at_once is None and options.hold is None:
        raise UsageError(
            "there is nothing to change",
            "give --priority, --time, --memory, --jobs, --hold or --no-hold",
        )
    with own_folder() as folder:
        if options.ids:
            chosen = find_jobs(folder, options.ids, explainer(options))
        else:
            chosen = labelled(folder, options.label)
        refuse_archived(chosen)
        update(folder, chosen, words, options.hold, most_at_once, flag)
    say(f"updated {plural(len(chosen), 'job')}")
    return 0


# gpuselect clean

_CLEAN_HELP = """\
Delete submissions that have ended, with their logs.

Nothing else deletes a log. A sweep is deleted as a whole, and what a step still waits for is left.

examples:
  gpuselect clean 3fa91c07
  gpuselect clean --label lr-sweep
  gpuselect clean --older-than 30d
"""

_MOST_NAMED = 20


def _add_clean_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--label", metavar="TEXT", help="your submissions with this label")
    parser.add_argument(
        "--older-than", metavar="TIME", help="those whose last job ended longer ago than this"
    )


def _clean_command(options: argparse.Namespace) -> int:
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


SUBCOMMANDS = {
    "submit": Subcommand(_SUBMIT_HELP, _add_submit_arguments, _submit_command),
    "retry": Subcommand(_RETRY_HELP, _add_retry_arguments, _retry_command),
    "update": Subcommand(_UPDATE_HELP, _add_update_arguments, _update_command),
    "clean": Subcommand(_CLEAN_HELP, _add_clean_arguments, _clean_command),
}
