"""Claim GPUs for a stated time, with no process, and print the exports that put work inside.

Jobs that claim inside the reservation keep their GPUs when it ends. `release` ends it early.

examples:
  eval "$(gpuselect reserve --for 4h --label notebook)"
  gpuselect reserve -g 2 --for 90m
  gpuselect run --reservation 3fa91c07 -- python train.py
"""

import argparse
import time

from gpuselect import _processes
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.wording import name_gpus
from gpuselect._cli import flags
from gpuselect._cli.shell_flags import add_shell_flags, read_shell
from gpuselect._config import load_settings
from gpuselect._errors import UsageError
from gpuselect._jobs import hook
from gpuselect._jobs.job import context_variables
from gpuselect._jobs.shell import assignments
from gpuselect._messages import say
from gpuselect._pinning.pin import pin_variables
from gpuselect._units import parse_duration

_LONGEST = 30 * 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for", dest="duration", required=True, metavar="TIME", help="4h, 1h30m, 2d"
    )
    flags.add_request_flags(parser)
    add_shell_flags(parser)


def main(options: argparse.Namespace) -> int:
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    duration = parse_duration(options.duration)
    if not 0 < duration <= _LONGEST:
        raise UsageError(f"--for: {options.duration} is out of range; give more than 0, up to 30d")
    if request.bind_cpu:
        raise UsageError("a reservation has no process to bind; give --bind-cpu to the jobs in it")
    shell, syntax = read_shell(options)
    # A second reservation from one shell stands beside the first, not inside it.
    undo = hook.read_undo(shell)
    undo = undo if undo and not undo.is_hook else None
    environment = hook.environment_without(undo)
    claimant = Claimant("reservation", _processes.this_process(), environment, duration=duration)
    grant = acquire(request, claimant, settings)
    try:
        variables = context_variables(grant, settings) | pin_variables(grant, request, claimant, ())
        print(
            assignments(hook.entering(variables, grant.record, shell, undo), syntax),
            end="",
            flush=True,
        )
    except BaseException:
        grant.lease.release()
        raise
    until = time.strftime("%a %d %b %H:%M", time.localtime(time.time() + duration))
    say(
        f"reservation {grant.record.id}: GPU {name_gpus(grant.gpus)} until {until}; "
        f"end it sooner with `gpuselect release {grant.record.id}`"
    )
    return 0
