"""Claim GPUs for as long as this shell lives, and print the exports.

A second call from one shell replaces the first claim. Jobs that the shell has put in the background
keep the claim under which they started. If no GPU can be claimed, the output stops a script.

examples:
  eval "$(gpuselect env -g 2 || echo exit 1)"
  eval "$(gpuselect env -g 2)"               (at a prompt)
  eval "`gpuselect env`"                     (tcsh)
  gpuselect env --memory 10G | source        (fish)
  gpuselect env --shell slurm --pid "$SLURM_TASK_PID"
"""

import argparse
import sys

from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import find_claimant
from gpuselect._claims.job_processes import tag_process
from gpuselect._claims.planning import Site
from gpuselect._cli import flags
from gpuselect._cli.shell_flags import add_shell_flags, read_shell
from gpuselect._config import load_settings
from gpuselect._errors import UsageError
from gpuselect._jobs import hook
from gpuselect._jobs.job import context_variables
from gpuselect._jobs.shell import assignments, how_to_evaluate
from gpuselect._pinning.pin import pin_variables, stale_variables
from gpuselect._pinning.placement import bind_shell, placement_of
from gpuselect._processes import Process
from gpuselect._records import ClaimRecord, Shell
from gpuselect._settings import Settings
from gpuselect._supervisor.start import NewSupervisor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    time_help = "how long it needs the GPUs: 2h; it is then overdue, and ended if the site says so"
    flags.add_request_flags(parser, time_help=time_help)
    add_shell_flags(parser)


def main(options: argparse.Namespace) -> int:
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    shell, syntax = read_shell(options)
    if sys.stdout.isatty() and options.pid is None:
        raise UsageError(
            "nothing was claimed, since env can set this shell's mask only if the shell reads its "
            "output",
            f"write {how_to_evaluate(sys.argv[1:], syntax)}",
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
            print(assignments(undo.variables, syntax), end="")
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
        print(assignments(exports, syntax), end="", flush=True)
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
