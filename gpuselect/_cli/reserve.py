"""Claim GPUs for a stated time, with no process, and print the exports that put work inside.

Jobs that claim inside the reservation keep their GPUs when it ends. `release` ends it early.

examples:
  eval "$(gpuselect reserve --for 4h --label notebook)"
  gpuselect reserve -g 2 --for 90m
  gpuselect reserve --extend 3fa91c07 --for 2h
  gpuselect run --reservation 3fa91c07 -- python train.py
"""

import argparse
import sys
import time

from gpuselect import _processes
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.lookup import find_by_id, refuse_if_not_own
from gpuselect._claims.planning import Site, read_waiters
from gpuselect._claims.release import extend
from gpuselect._cli import flags
from gpuselect._cli.shell_flags import add_shell_flags, read_shell
from gpuselect._config import load_settings
from gpuselect._devices.gpu import name_gpus
from gpuselect._errors import UsageError
from gpuselect._jobs import hook
from gpuselect._jobs.job import context_variables
from gpuselect._jobs.shell import assignments
from gpuselect._messages import plural, say
from gpuselect._pinning.pin import pin_variables, stale_variables
from gpuselect._records import ClaimRecord, Reservation, Waiter
from gpuselect._scheduling.request import Request
from gpuselect._scheduling.requirements import refuse_long_reservation
from gpuselect._settings import Settings
from gpuselect._store import clock
from gpuselect._supervisor.start import NewSupervisor
from gpuselect._units import parse_duration

_LONGEST = 30 * 86400
_WORDS_FOR_JOBS = ("bind_cpu", "bind_memory", "bind_nic", "time", "preemptible")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for", dest="duration", required=True, metavar="TIME", help="4h, 1h30m, 2d"
    )
    parser.add_argument(
        "--extend", metavar="ID", help="make this reservation end after that time from now"
    )
    flags.add_request_flags(parser, unlisted=_WORDS_FOR_JOBS)
    add_shell_flags(parser)


def main(options: argparse.Namespace) -> int:
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    duration = parse_duration(options.duration)
    if not 0 < duration <= _LONGEST:
        raise UsageError(
            f"--for: {options.duration} is out of range", "give more than 0, up to 30d"
        )
    if options.extend is not None:
        _extend(options.extend, duration, request, settings)
        return 0
    for key in _WORDS_FOR_JOBS:
        if getattr(request, key):
            raise UsageError(
                f"a reservation has no process, so {flags.flag(key)} has no meaning for it",
                "give that flag to the jobs inside it",
            )
    shell, syntax = read_shell(options)
    # A second reservation from one shell stands beside the first, not inside it.
    undo = hook.read_undo(shell)
    undo = undo if undo and not undo.is_hook else None
    environment = hook.environment_without(undo)
    claimant = Claimant(Reservation, _processes.this_process(), environment, duration=duration)
    site = Site.of(settings, request.backend)
    # A process of its owner tells the terminal when it expires, and releases it if it is idle.
    has_reader = sys.stderr.isatty() or _processes.is_shell(shell.pid)
    supervisor = NewSupervisor(site) if has_reader or settings.limits.idle else None
    grant = acquire(request, claimant, settings)
    try:
        variables = stale_variables(grant, claimant) | context_variables(site)
        variables |= pin_variables(grant, request, claimant, ())
        if supervisor:
            supervisor.supervise(grant, shell)
        exports = hook.entering(variables, grant.record, shell, undo)
        print(assignments(exports, syntax), end="", flush=True)
    except BaseException:
        grant.files.release()
        raise
    say(
        f"reservation {grant.record.id}: GPU {name_gpus(grant.gpus)} until {_after(duration)}; "
        f"end it sooner with `gpuselect release {grant.record.id}`"
    )
    if sys.stdout.isatty():
        say(
            "this shell is not inside it, since it did not read the lines above; paste them, or "
            f"give your jobs --reservation {grant.record.id}"
        )
    return 0


def _extend(typed_id: str, duration: float, request: Request, settings: Settings) -> None:
    if request._replace(backend=None) != Request(policy=settings.policy):
        raise UsageError("--extend changes only when a reservation ends", "give it only --for")
    with Site.of(settings, request.backend).visit() as (folder, contents):
        waiters = read_waiters(folder, contents)
        live: list[ClaimRecord | Waiter] = [*contents.claims, *contents.paused, *waiters]
        found = find_by_id(typed_id, live)
        if found is None or folder is None:
            from gpuselect._cli.submitted import refuse_if_submitted

            refuse_if_submitted(typed_id, live, "a reservation")
            raise UsageError(
                f"there is no reservation {typed_id!r}", "it may have ended, see `gpuselect status`"
            )
        if not (isinstance(found, ClaimRecord) and isinstance(found.holder, Reservation)):
            what = "a job's claim" if isinstance(found, ClaimRecord) else "a waiting request"
            raise UsageError(f"{found.id} is {what}, not a reservation", "see `gpuselect status`")
        refuse_if_not_own(found, "extend")
        if found.holder.expires.wall < clock.time_of(found) + duration:
            refuse_long_reservation(duration, settings, found.running_time(clock.time_of(found)))
        extend(folder, found, duration)
    waiting = sum(
        not each.outer and bool({*each.requires.gpus} & {*found.gpus}) for each in waiters
    )
    others = f"; {plural(waiting, 'waiting request')} could use its GPUs" if waiting else ""
    say(f"reservation {found.id} now lasts until {_after(duration)}{others}")


def _after(seconds: float) -> str:
    return time.strftime("%a %d %b %H:%M", time.localtime(time.time() + seconds))
