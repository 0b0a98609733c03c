"""Pin one rank of any launcher to its GPU, and become the command.

The ranks on a node claim together, all or none. --memory is for each rank.

examples:
  srun gpuselect bind -- ./app
  mpirun -n 8 gpuselect bind --ranks-per-gpu 2 --memory 10G -- ./app
  gpuselect bind --local-size 4 --dry-run
"""

import argparse
import contextlib
import os
import shutil
from collections.abc import Callable, Mapping

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.decision import map_ranks
from gpuselect._claims.matching import refuse_if_hopeless
from gpuselect._claims.planning import preview
from gpuselect._claims.wording import why_waiting
from gpuselect._cli import flags
from gpuselect._config import Settings, load_settings
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import short_name
from gpuselect._errors import GpuSelectError
from gpuselect._jobs.escapes import warn_of_escape
from gpuselect._jobs.job import run_job
from gpuselect._messages import say
from gpuselect._ranks.identity import identify, stay_for_first_rank
from gpuselect._ranks.launchers import detect_rank
from gpuselect._ranks.rank_report import Reporter, rank_row
from gpuselect._records import Command
from gpuselect._scheduling.choice import choose_for
from gpuselect._scheduling.gang import LocalRanks
from gpuselect._scheduling.plan import Start
from gpuselect._scheduling.policies import Candidate
from gpuselect._scheduling.rank_map import rank_mask
from gpuselect._scheduling.request import Request, parse_count
from gpuselect._units import format_ranges

_PATIENCE = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser)
    flags.add_layout_flags(parser)
    # Between `gpuselect mpirun` and its ranks; not for users.
    parser.add_argument("--report-to", help=argparse.SUPPRESS)
    parser.add_argument("--inherit", action="append", help=argparse.SUPPRESS)
    flags.add_command(parser)


def main(options: argparse.Namespace) -> int:
    if options.report_to:
        return _bind_for_wrapper(options)
    _bind(options, os.environ)
    return 0


def _bind(
    options: argparse.Namespace,
    environment: Mapping[str, str],
    reporter: Reporter | None = None,
    on_grant: Callable[[Grant], None] | None = None,
) -> None:
    settings = load_settings(options.machine)
    request, layout = flags.read_request(options, settings), flags.read_layout(options)
    claimant = identify(Command, _processes.this_process(), environment, layout, options.local_size)
    if not options.dry_run:
        command = flags.read_command(options, "bind")
        if claimant.rank is None or claimant.rank.local_rank == 0:
            warn_of_escape(command)
        run_job(request, claimant, settings, command, reporter, on_grant)
    if claimant.ranks is None or claimant.ranks.key is None:
        size = parse_count(options.local_size or 1, "--local-size")
        if size == 1 and claimant.ranks is None:
            # An ordinary claim, whose one rank gets all that -g asks for.
            layout = layout._replace(gpus_per_rank=request.gpu_count or 1)
        claimant = claimant._replace(ranks=LocalRanks(None, size, 0, layout))
    _show_map(request, claimant, settings)


def _bind_for_wrapper(options: argparse.Namespace) -> int:
    # The launcher is mpirun, so torch's variables can only be left from a launch around it.
    rank = detect_rank(_without_local_rank())
    number, local_rank = (rank.rank, rank.local_rank) if rank else (0, 0)
    reporter = Reporter(options.report_to, number)
    if reporter.is_beside_wrapper:
        # mpirun may have been told to pass no variables on.
        for name, _, value in (each.partition("=") for each in options.inherit or ()):
            os.environ.setdefault(name, value)
    program = options.command[0]
    if "/" not in program and not shutil.which(program) and shutil.which(f"./{program}"):
        # Open MPI looks in the working directory too.
        options.command[0] = f"./{program}"

    def report(grant: Grant) -> None:
        budgets = grant.record.budgets
        reporter.send(
            **rank_row(number, local_rank, grant.gpus),
            world_size=rank.world_size if rank else 1,
            memory_budget=min(budgets) if budgets else None,
            cpus=format_ranges(os.sched_getaffinity(0)),
            numa_nodes=None,
            nic=None,
        )

    try:
        if options.machine:
            # The wrapper has said that the machine is a described one, which is said only once.
            with contextlib.redirect_stderr(None):
                find_backend(None, options.machine).read()
        _bind(options, _without_local_rank(), reporter, report)
    except GpuSelectError as error:
        # The wrapper says it once, however many ranks fail alike.
        reporter.send(
            failed=error._exit_status, host=os.uname().nodename, message=str(error)[:1500]
        )
        return error._exit_status
    return 0


def _without_local_rank() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "LOCAL_RANK"}


def _show_map(request: Request, claimant: Claimant, settings: Settings) -> None:
    """A node's first rank prints for them all."""
    planned = preview(request, claimant, settings)
    match, verdict, gpus = planned.match, planned.verdict, planned.plan.snapshot.gpus()
    refuse_if_hopeless(match, settings)
    ranks = match.ranks
    if ranks is None or (ranks.position and ranks.size > 1):
        stay_for_first_rank(claimant, _PATIENCE)
        return
    if isinstance(verdict, Start):
        uuids = verdict.claim.gpus
    else:
        why = why_waiting(planned.plan, planned.waiter)
        say(f"the ranks would wait, and the map may change ({why})")
        eligible = [Candidate(gpus[uuid]) for uuid in planned.waiter.requires.gpus]
        chosen = choose_for(planned.waiter, eligible, match.machine.topology)
        uuids = tuple(each.gpu.uuid for each in chosen)
    seats = map_ranks(uuids, match, ranks, request)

    def names(uuids: tuple[str, ...]) -> str:
        return ",".join(short_name(gpus[uuid]) for uuid in uuids)

    lines = (
        f"{os.uname().nodename} local rank {ranks.position + rank}: GPU {names(seat.gpus)}, "
        f"sees {names(rank_mask(seats, rank, ranks.layout.mask or 'own'))}"
        for rank, seat in enumerate(seats)
    )
    print("\n".join(lines))
