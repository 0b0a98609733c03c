"""The commands whose output a shell evaluates: `env`, `reserve` and `release`."""

import argparse
import contextlib
import itertools
import os
import sys
import time
from collections.abc import Sequence

from gpuselect._base import clock, proc
from gpuselect._base.config import load_settings
from gpuselect._base.errors import UsageError
from gpuselect._base.messages import plural, say
from gpuselect._base.records import (
    ClaimRecord,
    Ending,
    Process,
    Reservation,
    Shell,
    Unknown,
    Waiter,
)
from gpuselect._base.settings import Settings
from gpuselect._base.units import parse_duration
from gpuselect._claims.acquire import acquire
from gpuselect._claims.changes import extend, release, withdraw_request
from gpuselect._claims.claimant import Claimant, find_claimant
from gpuselect._claims.job_processes import tag_process
from gpuselect._claims.site import Site, find_by_id, read_waiters, refuse_if_not_own
from gpuselect._cli import flags
from gpuselect._commands import hook
from gpuselect._commands.job import context_variables
from gpuselect._devices.gpu import name_gpus
from gpuselect._pinning.placement import bind_shell, placement_of
from gpuselect._pinning.variables import pin_variables, stale_variables
from gpuselect._scheduling.request import Request
from gpuselect._scheduling.requirements import refuse_long_reservation
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents
from gpuselect._supervisor.job_stderr import announce, released_message
from gpuselect._supervisor.start import NewSupervisor

_ENV_HELP = """\
Claim GPUs for as long as this shell lives, and print the exports.

A second call from one shell replaces the first claim. Jobs that the shell has put in the background
keep the claim under which they started. If no GPU can be claimed, the output stops a script.

examples:
  eval "$(gpuselect env -g 2 || echo exit 1)"
  eval "$(gpuselect env -g 2)"               (at a prompt)
  eval "`gpuselect env`"                     (tcsh)
  gpuselect env --memory 10G | source        (fish)
  gpuselect env --shell slurm --pid "$SLURM_TASK_PID"
"""


def _add_env_arguments(parser: argparse.ArgumentParser) -> None:
    time_help = "how long it needs the GPUs: 2h; it is then overdue, and ended if the site says so"
    flags.add_request_flags(parser, time_help=time_help)
    add_shell_flags(parser)


def _env_command(options: argparse.Namespace) -> int:
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    shell, syntax = read_shell(options)
    if sys.stdout.isatty() and options.pid is None:
        raise UsageError(
            "nothing was claimed, since env can set this shell's mask only if the shell reads its "
            "output",
            f"write {hook.how_to_evaluate(sys.argv[1:], syntax)}",
        )
    first, undo = _claim_to_replace(shell, settings), hook.read_undo(shell)
    site = Site.of(settings, request.backend)
    supervisor = NewSupervisor(site)
    # A reservation's exports stay in force: the shell's claim is then an inner one.
    undo = undo if undo and undo.is_hook else None
    environment, is_alone = hook.environment_without(undo), request.gpu_count is not None
    claimant = find_claimant(Shell, shell, environment, is_alone)._replace(replaces=first)
    try:
        grant = acquire(request, claimant, settings)
    except BaseException:
        if undo and not _own_hook(shell, settings):
            # The first claim was given up to wait, so the shell must not go on using its GPUs.
            hook.restore_cpus(undo, shell)
            print(hook.assignments(undo.variables, syntax), end="")
        raise
    try:
        hook.restore_cpus(undo, shell)
        placement = placement_of(grant, request, pid=shell.pid)
        cpus = bind_shell(placement, shell.pid)
        variables = stale_variables(grant, claimant) | context_variables(site)
        variables |= pin_variables(grant, request, claimant, ())
        variables |= placement.variables
        supervisor.supervise(grant)
        tag_process(shell.pid, grant.record)
        exports = hook.entering(variables, grant.record, shell, undo, cpus)
        print(hook.assignments(exports, syntax), end="", flush=True)
    except BaseException:
        grant.files.release()
        raise
    return 0


def _claim_to_replace(shell: Process, settings: Settings) -> ClaimRecord | None:
    with Site.of(settings).visit() as (folder, contents):
        first = hook.hook_of(shell, hook.read_undo(shell), contents)
        is_kept = folder and first and hook.leave_to_background_jobs(folder, contents, first)
    return None if is_kept else first


def _own_hook(shell: Process, settings: Settings) -> ClaimRecord | None:
    with Site.of(settings).visit() as (_, contents):
        return hook.hook_of(shell, hook.read_undo(shell), contents)


# gpuselect reserve

_RESERVE_HELP = """\
Claim GPUs for a stated time, with no process, and print the exports that put work inside.

Jobs that claim inside the reservation keep their GPUs when it ends. `release` ends it early.

examples:
  eval "$(gpuselect reserve --for 4h --label notebook)"
  gpuselect reserve -g 2 --for 90m
  gpuselect reserve --extend 3fa91c07 --for 2h
  gpuselect run --reservation 3fa91c07 -- python train.py
"""

_LONGEST = 30 * 86400
_WORDS_FOR_JOBS = ("bind_cpu", "bind_memory", "bind_nic", "time", "preemptible")


def _add_reserve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--for", dest="duration", required=True, metavar="TIME", help="4h, 1h30m, 2d"
    )
    parser.add_argument(
        "--extend", metavar="ID", help="make this reservation end after that time from now"
    )
    flags.add_request_flags(parser, unlisted=_WORDS_FOR_JOBS)
    add_shell_flags(parser)


def _reserve_command(options: argparse.Namespace) -> int:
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
    claimant = Claimant(Reservation, proc.this_process(), environment, duration=duration)
    site = Site.of(settings, request.backend)
    # A process of its owner tells the terminal when it expires, and releases it if it is idle.
    has_reader = sys.stderr.isatty() or proc.is_shell(shell.pid)
    supervisor = NewSupervisor(site) if has_reader or settings.limits.idle else None
    grant = acquire(request, claimant, settings)
    try:
        variables = stale_variables(grant, claimant) | context_variables(site)
        variables |= pin_variables(grant, request, claimant, ())
        if supervisor:
            supervisor.supervise(grant, shell)
        exports = hook.entering(variables, grant.record, shell, undo)
        print(hook.assignments(exports, syntax), end="", flush=True)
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
            from gpuselect._cli.jobs import refuse_if_submitted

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


# gpuselect release

_RELEASE_HELP = """\
End this shell's claim and print the exports that undo it, or end a claim by its ID.

No process is signalled. This shell's background jobs keep its claim, unless you give the ID. A
request that is still waiting is withdrawn. Root may end anyone's, and ends a drain this way.

examples:
  eval "$(gpuselect release)"
  gpuselect release 3fa91c07
"""


def _add_release_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", metavar="ID", help="as `gpuselect status` shows it, or its beginning"
    )
    add_shell_flags(parser)


def _release_command(options: argparse.Namespace) -> int:
    shell, syntax = read_shell(options)
    undo = hook.read_undo(shell)
    with flags.read_site(options).visit() as (folder, contents):
        found: ClaimRecord | Waiter | None
        if options.id is None:
            entered = (each for each in contents.claims if undo and each.id == undo.claim_id)
            found = hook.hook_of(shell, undo, contents) or next(entered, None)
        else:
            found = _named(options.id, folder, contents)
        if found and folder:
            refuse_if_not_own(found, "end")
            if isinstance(found, Waiter):
                withdraw_request(folder, contents, found)
            elif found.pause and found.pause.step:
                raise UsageError(
                    f"claim {found.id} is paused, and without it the job could never go on",
                    f"use `gpuselect resume {found.id}` first, or `gpuselect cancel {found.id}`",
                )
            elif options.id is None and hook.leave_to_background_jobs(folder, contents, found):
                say(f"this shell's background jobs keep claim {found.id} until they end")
            else:
                _release(folder, contents, found)
    if undo and (options.id is None or (found and found.id == undo.claim_id)):
        hook.restore_cpus(undo, shell)
        if sys.stdout.isatty():
            say(
                "this shell has left its claim, but still has its mask, and would use those GPUs "
                f"without a claim; to undo that, run {hook.how_to_evaluate(['release'], syntax)}"
            )
        else:
            print(hook.assignments(undo.variables, syntax), end="")
    elif found is None:
        say("this shell holds no claim; to end another, give its ID from `gpuselect status`")
    return 0


def _release(folder: Folder, contents: Contents, claim: ClaimRecord) -> None:
    reason = "released"
    if claim.uid not in (None, os.geteuid()):
        reason += f" by {proc.user_name(os.geteuid())}"
        announce(folder, [claim], (), Ending(reason, released_message(claim, reason)))
    release(folder, contents, claim, reason)


def _named(typed: str, folder: Folder | None, contents: Contents) -> ClaimRecord | Waiter:
    live: list[ClaimRecord | Waiter] = [*contents.claims, *contents.paused, *contents.drains]
    live += read_waiters(folder, contents)
    found = find_by_id(typed, live)
    if found is None and typed.strip().lower() in contents.unrecorded:
        return ClaimRecord(typed.strip().lower(), None, Unknown(), ())
    if found is None:
        from gpuselect._cli.jobs import refuse_if_submitted

        refuse_if_submitted(typed, live, "a live claim")
        raise UsageError(
            f"there is no claim {typed!r}, and no such request waits",
            "it may have ended, see `gpuselect status`",
        )
    return found


# The flags of the commands whose output a shell evaluates.


def add_shell_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pid", type=int, help="the claim's process (default: the shell that evaluates this)"
    )
    parser.add_argument(
        "--shell", metavar="sh|csh|fish|slurm", help="the syntax (default: the shell's)"
    )


def read_shell(options: argparse.Namespace) -> tuple[Process, str]:
    """The shell's process, and the syntax to write for it."""
    pid = hook.evaluating_shell() if options.pid is None else options.pid
    process = proc.find(pid)
    if process is None:
        raise UsageError(
            f"there is no process {pid}", "give --pid the PID of a running job, such as $$"
        )
    # Slurm starts a task's process as root, and runs its prolog as the user.
    owner, ancestors = proc.owner(pid), proc.lineage(os.getpid())
    if os.geteuid() not in (0, owner) and process not in ancestors:
        raise UsageError(f"process {pid} is another user's", "give --pid one of your own")
    return process, hook.parse_shell(options.shell, pid)


def syntax_in(arguments: Sequence[str]) -> str:
    """The syntax to write for a command line that may itself be at fault."""
    words = [part for each in arguments for part in each.split("=", 1)]
    named = next((after for word, after in itertools.pairwise(words) if word == "--shell"), None)
    with contextlib.suppress(UsageError):
        return hook.parse_shell(named, hook.evaluating_shell())
    return hook.parse_shell(None, hook.evaluating_shell())


SUBCOMMANDS = {
    "env": flags.Subcommand(_ENV_HELP, _add_env_arguments, _env_command),
    "reserve": flags.Subcommand(_RESERVE_HELP, _add_reserve_arguments, _reserve_command),
    "release": flags.Subcommand(_RELEASE_HELP, _add_release_arguments, _release_command),
}
