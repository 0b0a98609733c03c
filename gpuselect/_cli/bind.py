"""`gpuselect bind`, which is also what each rank of `gpuselect mpirun` runs."""

import argparse
import contextlib
import os
import shutil
from collections.abc import Mapping

from gpuselect._base import proc
from gpuselect._base.config import load_settings
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.records import Command
from gpuselect._base.units import parse_ranges
from gpuselect._claims.launchers import detect_rank, identify
from gpuselect._cli import flags
from gpuselect._commands.escapes import refuse_escape
from gpuselect._commands.job import run_job
from gpuselect._devices.backend import find_backend
from gpuselect._ranks.reporter import Reporter
from gpuselect._scheduling.rank_map import LocalRanks
from gpuselect._scheduling.request import parse_count

_BIND_HELP = """\
Claim a GPU for one rank of any launcher, and run the command on it.

The ranks on a node claim together, all or none. --memory is for each rank.

examples:
  srun gpuselect bind -- ./app
  mpirun -n 8 gpuselect bind --ranks-per-gpu 2 --memory 10G -- ./app
  gpuselect bind --local-size 4 --bind-cpu --bind-memory --bind-nic --dry-run
"""


def _add_bind_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser, flags.GPUS_OF_A_LAUNCH, offers_mps=True)
    flags.add_layout_flags(parser)
    # `gpuselect mpirun` passes these to its ranks. They are not for users.
    parser.add_argument("--report-to", help=argparse.SUPPRESS)
    parser.add_argument("--report-numa", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--no-gpu-ranks", type=parse_ranges, help=argparse.SUPPRESS)
    parser.add_argument("--inherit", action="append", help=argparse.SUPPRESS)
    flags.add_command(parser)


def _bind_command(options: argparse.Namespace) -> int:
    if options.report_to:
        return _bind_for_wrapper(options)
    _bind(options, os.environ)
    return 0


def _bind(
    options: argparse.Namespace, environment: Mapping[str, str], reporter: Reporter | None = None
) -> None:
    settings = load_settings(options.machine)
    request, layout = flags.read_request(options, settings), flags.read_layout(options)
    claimant = identify(Command, proc.this_process(), environment, layout, options.local_size)
    if options.no_gpu_ranks and reporter:
        from gpuselect._ranks.no_gpu import RanksWithoutGpus

        without_gpus = RanksWithoutGpus(claimant, options.no_gpu_ranks)
        if not without_gpus.has_caller:
            claimant = without_gpus.left_out()
        elif options.dry_run:
            from gpuselect._ranks.dry_run import show_no_gpu

            show_no_gpu(claimant)
            return
        else:
            without_gpus.run(flags.read_command(options, "bind"), request, settings, reporter)
    if not options.dry_run:
        command = flags.read_command(options, "bind")
        refuse_escape(command)
        run_job(request, claimant, settings, command, reporter)

    from gpuselect._ranks.dry_run import show_map

    if claimant.ranks is None or claimant.ranks.key is None:
        size = parse_count(options.local_size or 1, "--local-size")
        if size == 1 and claimant.ranks is None:
            # An ordinary claim, whose one rank gets all that -g asks for.
            layout = layout._replace(gpus_per_rank=request.gpu_count or 1)
        claimant = claimant._replace(ranks=LocalRanks(None, size, 0, layout))
    show_map(request, claimant, settings)


def _bind_for_wrapper(options: argparse.Namespace) -> int:
    wants_numa = options.report_numa or options.bind_cpu or options.bind_memory or options.bind_nic
    reporter = Reporter(options.report_to, detect_rank(_without_local_rank()), wants_numa)
    if reporter.is_beside_wrapper:
        # mpirun may have been told to pass no variables on.
        for name, _, value in (each.partition("=") for each in options.inherit or ()):
            os.environ.setdefault(name, value)
    program = options.command[0]
    if "/" not in program and not shutil.which(program) and shutil.which(f"./{program}"):
        # Open MPI looks in the working directory too.
        options.command[0] = f"./{program}"
    try:
        if options.machine:
            # The first reading prints a notice about the described machine. The wrapper has
            # printed it already, so each rank keeps quiet.
            with contextlib.redirect_stderr(None):
                find_backend(None, options.machine).read()
        _bind(options, _without_local_rank(), reporter)
    except GpuSelectError as error:
        # The wrapper says it once, however many ranks fail in the same way.
        reporter.send(
            failed=error._exit_status, host=os.uname().nodename, message=str(error)[:1500]
        )
        return error._exit_status
    return 0


def _without_local_rank() -> dict[str, str]:
    """mpirun does not set LOCAL_RANK, so it would be left over from an outer launcher."""
    return {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}


SUBCOMMANDS = {"bind": flags.Subcommand(_BIND_HELP, _add_bind_arguments, _bind_command)}
