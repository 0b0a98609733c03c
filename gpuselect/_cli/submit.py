"""Queue a command, or each line of a file, to run in the background, and print the IDs.

A job runs in this folder and environment, and its output goes to a log. The request applies to
each job. With `--memory auto` the first job is measured, and the others get budgets to match.

examples:
  gpuselect submit -- python train.py
  gpuselect submit --memory auto --label lr-sweep --wait -f jobs.txt
  for lr in 0.1 0.01; do echo "python train.py --lr $lr"; done | gpuselect submit --retries 1 -f -
  gpuselect submit -g 0 --after "$(gpuselect submit -f jobs.txt)" -- python plot.py
  gpuselect submit --hosts a,b,c -f jobs.txt
"""

import argparse
from collections.abc import Sequence

from gpuselect._cli import flags
from gpuselect._cli.streams import OutputError
from gpuselect._cli.submitted import explainer
from gpuselect._errors import UsageError
from gpuselect._interrupts import uninterrupted
from gpuselect._messages import say
from gpuselect._sweeps.command_list import read_list
from gpuselect._sweeps.context import lift_soft_limits
from gpuselect._sweeps.file_size import refuse_if_too_large
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.order import Dependencies, Order
from gpuselect._sweeps.selection import all_jobs, find_jobs
from gpuselect._sweeps.submitting import check_programs, make_order, queue


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", help="one shell command a line; - is stdin")
    parser.add_argument("--retries", metavar="N", help="run a job that fails up to N more times")
    parser.add_argument("--wait", action="store_true", help="then wait, as `gpuselect wait` does")
    group = parser.add_argument_group("experiments")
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


def main(options: argparse.Namespace) -> int:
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
        try:
            print("\n".join(submission.jobs), flush=True)
        except OutputError:
            say("the jobs are queued all the same, and `gpuselect jobs` lists their IDs")
            raise
    if len(commands) > 1:
        say(f"queued {len(commands):,} jobs as sweep {submission.id}")
    if not options.wait:
        return 0
    from gpuselect._cli.wait_display import wait_for

    with own_folder():
        return wait_for(all_jobs([submission]))


def _read_dependencies(texts: list[str] | None, options: argparse.Namespace) -> Dependencies:
    if texts is None:
        return {}
    from gpuselect._sweeps.steps import as_dependencies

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
