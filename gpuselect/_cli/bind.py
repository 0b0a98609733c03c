"""Pin one rank of any launcher to its GPU, and become the command.

The ranks on a node claim together, all or none. --memory is for each rank.

examples:
  srun gpuselect bind -- ./app
  mpirun -n 8 gpuselect bind --ranks-per-gpu 2 --memory 10G -- ./app
  gpuselect bind --local-size 4 --dry-run
"""

import argparse
import os

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, Crew, Grant
from gpuselect._claims.decision import with_best_gpus
from gpuselect._claims.look import preview
from gpuselect._claims.petition import refuse_if_hopeless
from gpuselect._claims.wording import summarize
from gpuselect._cli import flags
from gpuselect._config import Settings, load_settings
from gpuselect._devices.gpu import short_name
from gpuselect._errors import GpuSelectError
from gpuselect._launch.job import run_job
from gpuselect._launch.rank_report import Reporter, rank_row
from gpuselect._messages import say
from gpuselect._pinning.identity import identify
from gpuselect._pinning.ranks import detect_rank
from gpuselect._selection.policies import Candidate
from gpuselect._selection.rank_map import rank_mask
from gpuselect._selection.request import Request, parse_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser)
    flags.add_layout_flags(parser)
    # Between `gpuselect mpirun` and its ranks; not for users.
    parser.add_argument("--report-to", help=argparse.SUPPRESS)
    flags.add_command(parser)


def main(options: argparse.Namespace) -> int:
    rank = detect_rank(os.environ)
    number, local_rank = (rank.rank, rank.local_rank) if rank else (0, 0)
    reporter = Reporter(options.report_to, number) if options.report_to else None

    def report(grant: Grant) -> None:
        if reporter:
            world_size = rank.world_size if rank else 1
            reporter.send(**rank_row(number, local_rank, grant.gpus), world_size=world_size)

    try:
        settings = load_settings()
        request, layout = flags.read_request(options, settings), flags.read_layout(options)
        process = _processes.this_process()
        claimant = identify("run", process, os.environ, layout, options.local_size)
        if not options.dry_run:
            run_job(
                request, claimant, settings, flags.read_command(options, "bind"), reporter, report
            )
    except GpuSelectError as error:
        if reporter is None:
            raise
        # The wrapper says it once, however many ranks fail alike.
        reporter.send(
            failed=error._exit_status, host=os.uname().nodename, message=str(error)[:1500]
        )
        return error._exit_status
    if claimant.crew is None or claimant.crew.key is None:
        size = parse_count(options.local_size or 1, "--local-size")
        claimant = claimant._replace(crew=Crew(None, size, 0, layout))
    _show_map(request, claimant, settings)
    return 0


def _show_map(request: Request, claimant: Claimant, settings: Settings) -> None:
    """A node's first rank prints for them all."""
    look = preview(request, claimant, settings)
    refuse_if_hopeless(look.petition, claimant, look.machine)
    crew = look.petition.crew
    if crew is None or (crew.position and crew.size > 1):
        return
    candidates = look.admission.candidates
    if not look.is_enough():
        say(f"the ranks would wait, and the map may change ({summarize(look.reasons().items())})")
        candidates = [Candidate(look.situation.gpus[uuid]) for uuid in look.petition.need.gpus]
    seats = with_best_gpus(look.petition.record, request, look, candidates).seats

    def names(uuids: tuple[str, ...]) -> str:
        return ",".join(short_name(look.situation.gpus[uuid]) for uuid in uuids)

    lines = (
        f"{os.uname().nodename} local rank {crew.position + rank}: GPU {names(seat.gpus)}, "
        f"sees {names(rank_mask(seats, rank, crew.layout.mask or 'own'))}"
        for rank, seat in enumerate(seats)
    )
    print("\n".join(lines))
