"""Queue a command, or each line of a file, to run in the background, and print the IDs.

A job runs in this folder and environment, and its output goes to a log. The request applies to
each job. With `--memory auto` the first job is measured, and the others get budgets to match.

examples:
  gpuselect submit -- python train.py
  gpuselect submit --memory auto --label lr-sweep --wait -f jobs.txt
  for lr in 0.1 0.01; do echo "python train.py --lr $lr"; done | gpuselect submit --retries 1 -f -
"""

import argparse
import os
import time
from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import match_request, refuse_if_hopeless
from gpuselect._claims.planning import visit
from gpuselect._claims.wording import cannot_be_paused
from gpuselect._cli import flags
from gpuselect._cli.streams import OutputError
from gpuselect._cli.submitted import own_folder
from gpuselect._config import load_settings
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Machine
from gpuselect._devices.watchdog import timeout_for_a_look
from gpuselect._errors import GpuSelectError, UsageError
from gpuselect._interrupts import uninterrupted
from gpuselect._jobs.become import find_command, users_environment
from gpuselect._jobs.escapes import warn_of_escape
from gpuselect._jobs.job import context_variables
from gpuselect._messages import say
from gpuselect._records import Command
from gpuselect._scheduling.request import Request, parse_request
from gpuselect._settings import Settings
from gpuselect._sweeps.command_list import MOST_JOBS, read_list, shell_for_lines
from gpuselect._sweeps.context import context_name, lift_soft_limits, read_inheritance
from gpuselect._sweeps.file_size import refuse_if_too_large
from gpuselect._sweeps.location import JOBS_VARIABLE, jobs_root
from gpuselect._sweeps.logout import threat_at_logout
from gpuselect._sweeps.selection import all_jobs
from gpuselect._sweeps.submission import Order
from gpuselect._sweeps.wake import wake

_MOST_RETRIES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", help="one shell command a line; - is stdin")
    parser.add_argument("--retries", metavar="N", help="run a job that fails up to N more times")
    parser.add_argument("--jobs", metavar="N", help="run at most N of these jobs at once")
    parser.add_argument("--wait", action="store_true", help="then wait, as `gpuselect wait` does")
    flags.add_request_flags(parser)
    flags.add_command(parser)


def main(options: argparse.Namespace) -> int:
    order = _read_order(options)
    commands = _read_commands(options)
    refuse_if_too_large(order, commands)
    # The order has this shell's limits, which are meant for the jobs and not for their journal.
    lift_soft_limits()
    if threat := threat_at_logout():
        say(f"{threat.cause}; {threat.remedy}")
    with own_folder() as folder:
        folder.create()
        folder.clear_old()
        with uninterrupted():
            submission = folder.add(order._replace(submitted=time.time()), commands)
            try:
                wake(folder, order.context)
            except OSError as error:
                say(
                    f"the jobs are queued, but could not be started ({error.strerror}); "
                    "your next gpuselect command will try again"
                )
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

        return wait_for(all_jobs([submission]))


def _read_order(options: argparse.Namespace) -> Order:
    settings, words = load_settings(options.machine), flags.request_words(options)
    auto_memory = (words["memory"] or "").strip().lower() == "auto"
    if auto_memory:
        words["memory"] = None
    request = parse_request(options.gpus, words, settings, flags.flag)
    retries = _read_number(options.retries, "--retries", 0, _MOST_RETRIES)
    most_at_once = _read_number(options.jobs, "--jobs", 1, MOST_JOBS)
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise GpuSelectError("this folder has been deleted; cd to another one") from None

    machine = _refuse_if_hopeless(request, settings)
    if machine.backend.is_real:
        # While these GPUs' driver is away, the jobs must not go to another maker's GPU.
        words["backend"] = machine.backend.name
    environment = users_environment() | context_variables(machine, settings)
    if environment.get(JOBS_VARIABLE):
        environment[JOBS_VARIABLE] = jobs_root(environment)
    inheritance = read_inheritance()
    return Order(
        submitted=time.time(),
        gpus=options.gpus,
        request=words,
        memory=request.memory if isinstance(request.memory, int) else None,
        auto_memory=auto_memory,
        retries=retries or 0,
        most_at_once=most_at_once,
        directory=directory,
        environment=environment,
        shell=shell_for_lines(),
        inheritance=inheritance,
        context=context_name(environment, inheritance, machine.backend),
    )


def _read_number(text: str | None, flag: str, least: int, most: int) -> int | None:
    if text is None:
        return None
    if not (text.strip().isdecimal() and len(text) < 20 and least <= int(text) <= most):
        raise UsageError(f"{flag} cannot be {text!r}; give a whole number from {least} to {most}")
    return int(text)


def _refuse_if_hopeless(request: Request, settings: Settings) -> Machine:
    backend = find_backend(request.backend, settings.machine)
    machine = backend.read(timeout_for_a_look(request.timeout))
    backend.close()
    claimant = Claimant(Command, _processes.this_process(), os.environ)
    with visit(backend, settings, machine) as (folder, contents):
        match = match_request(request, claimant, settings, machine, folder, contents)
    refuse_if_hopeless(match, settings)
    if request.preemptible:
        eligible = [gpu for gpu in machine.gpus if gpu.uuid in match.waiter.requires.gpus]
        if obstacle := machine.backend.pause_obstacle(eligible):
            say(cannot_be_paused(obstacle))
    return machine


def _read_commands(options: argparse.Namespace) -> Sequence[str | list[str]]:
    if options.file is None:
        command = flags.read_command(options, "submit")
        find_command(command, "echo {} | gpuselect submit -f -` or `gpuselect submit -- bash -c {}")
        warn_of_escape(command)
        return [command]
    if options.command not in ([], ["--"]):
        raise UsageError("both -f and a command were given; give one of them, not both")
    return read_list(options.file)
