"""Change submitted jobs, or hold queued ones. They keep their IDs and their places.

A running job takes a new time or priority at once, and a new budget with its next attempt. For a
job that has ended, this sets what `retry` will use.

examples:
  gpuselect update 3fa91c07 --time 8h
  gpuselect update --label lr-sweep --jobs 2
  gpuselect update --label lr-sweep --hold
"""

import argparse

from gpuselect._cli.flags import flag
from gpuselect._cli.submitted import add_ids, explainer
from gpuselect._errors import UsageError
from gpuselect._messages import plural, say
from gpuselect._sweeps.command_list import MOST_JOBS
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.selection import find_jobs, labelled, refuse_archived
from gpuselect._sweeps.submitting import read_number
from gpuselect._sweeps.updating import update


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def main(options: argparse.Namespace) -> int:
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
