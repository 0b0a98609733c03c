"""`--dry-run`: the map that a launch would get, with nothing claimed."""

import os
import sys
from collections.abc import Sequence

from gpuselect._base.messages import say
from gpuselect._base.records import Seat
from gpuselect._base.settings import Settings
from gpuselect._base.units import format_ranges
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.launchers import binding, stay_for_first_rank
from gpuselect._claims.matching import Match, Preview, preview, refuse_if_hopeless
from gpuselect._claims.seats import map_ranks
from gpuselect._claims.wording import why_waiting
from gpuselect._devices.gpu import short_name
from gpuselect._pinning.placement import card_names, choose_placement, numa_nodes_of
from gpuselect._scheduling.choice import Candidate, choose_for
from gpuselect._scheduling.plan import Start
from gpuselect._scheduling.rank_map import LocalRanks, hidden_peers_notice, rank_mask
from gpuselect._scheduling.request import Request

_PATIENCE = 10.0


def show_map(request: Request, claimant: Claimant, settings: Settings) -> None:
    """Every rank calls this, and the first on each node prints the lines of all that node's."""
    planned = preview(request, claimant, settings)
    match, gpus = planned.match, planned.plan.snapshot.gpus()
    refuse_if_hopeless(match, settings)
    ranks = match.ranks
    if ranks is None or (ranks.position and ranks.size > 1):
        stay_for_first_rank(claimant, _PATIENCE)
        return
    seats = map_ranks(_gpus_it_would_get(planned), match, ranks, request)
    if notice := hidden_peers_notice(ranks, match.fence):
        say(notice)

    def names(uuids: tuple[str, ...]) -> str:
        return ",".join(short_name(gpus[uuid]) for uuid in uuids)

    lines = []
    for rank, seat in enumerate(seats):
        seen = rank_mask(seats, rank, ranks.layout.mask or "own")
        parts = [f"GPU {names(seat.gpus)}", f"sees {names(seen)}"]
        if request.asks_for_placement():
            parts += _placement(request, match, ranks, seats, rank)
        lines.append(_line(ranks.local_rank(ranks.position + rank), ", ".join(parts)))
    sys.stdout.write("".join(lines))


def show_no_gpu(claimant: Claimant) -> None:
    sys.stdout.write(_line(claimant.rank.local_rank if claimant.rank else 0, "no GPU"))


def _line(local_rank: int, text: str) -> str:
    return f"{os.uname().nodename} local rank {local_rank}: {text}\n"


def _gpus_it_would_get(planned: Preview) -> Sequence[str]:
    if isinstance(verdict := planned.verdict, Start):
        return verdict.claim.gpus
    why = why_waiting(planned.plan, planned.waiter)
    say(f"the ranks would wait, and the map may change ({why})")
    gpus = planned.plan.snapshot.gpus()
    eligible = [Candidate(gpus[uuid]) for uuid in planned.waiter.requires.gpus]
    chosen = choose_for(planned.waiter, eligible, planned.match.machine.topology)
    return [each.gpu.uuid for each in chosen]


def _placement(
    request: Request, match: Match, ranks: LocalRanks, seats: Sequence[Seat], rank: int
) -> list[str]:
    machine = match.machine
    allowed = ranks.read_bindings()[rank] if ranks.read_bindings else binding(0)
    # Our own CPUs are those of the real machine, and mean nothing on a described one.
    if machine.description and ranks.key is None:
        allowed = None
    placement = choose_placement(request, machine, seats, rank, allowed, match.environment)
    nodes = numa_nodes_of([gpu for gpu in machine.gpus if gpu.uuid in seats[rank].gpus], machine)
    return [
        f"CPUs {format_ranges(placement.cpus or allowed or ()) or 'any'}",
        f"NUMA {format_ranges(nodes) or 'unknown'}",
        *([f"NIC {card_names(placement.nics)}"] if placement.nics else []),
    ]
