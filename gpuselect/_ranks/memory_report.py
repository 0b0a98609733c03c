"""The per-rank table, from inside an mpi4py program."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gpuselect import _processes
from gpuselect._claims.other_gpus import OtherGpus, Use
from gpuselect._claims.peak import PeakMeter
from gpuselect._config import described_machine
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Machine
from gpuselect._pinning import pinned_claims as registry
from gpuselect._ranks.collective import together
from gpuselect._ranks.rank_row import RankRow, rank_row, with_other_gpus
from gpuselect._ranks.rank_table import print_rank_table
from gpuselect._records import ClaimRecord, PythonCode

if TYPE_CHECKING:
    from mpi4py.MPI import Comm


def memory_report(comm: "Comm") -> list[RankRow]:
    """Collective: print every rank's GPU memory on rank 0's stderr, and return the rows."""

    def own_row() -> RankRow:
        held = registry.innermost()
        if held is None:
            return _inherited_row(comm.rank)
        held.meter.sample()
        machine = held.grant.machine
        gpus = [machine.backend.read_again(gpu) for gpu in held.gpus]
        row = rank_row(comm.rank, 0, gpus, held.meter)
        return with_other_gpus(row, _uses_elsewhere(held.grant.record, machine))

    rows = together(comm, own_row)
    for rank, row in enumerate(rows):
        row["local_rank"] = sum(earlier["host"] == row["host"] for earlier in rows[:rank])
    if comm.rank == 0:
        print_rank_table(rows, "memory now", ("memory_used", "memory_peak"))
    return rows


def _inherited_row(rank: int) -> RankRow:
    """For a rank that got its claim from the wrapper or `bind`. Its peak is unknown here."""
    backend = find_backend(None, described_machine())
    gpus = [backend.read_again(gpu) for gpu in registry.held_gpus()]
    this_process = ClaimRecord(
        "", None, PythonCode(_processes.this_process()), tuple(gpu.uuid for gpu in gpus)
    )
    meter = PeakMeter(this_process, gpus, backend)
    meter.sample()
    row = with_other_gpus(
        rank_row(rank, 0, gpus, meter), _uses_elsewhere(this_process, backend.read())
    )
    return row | {"memory_peak": None}


def _uses_elsewhere(claim: ClaimRecord, machine: Machine) -> Iterable[Use]:
    others = OtherGpus(claim, machine.gpus if machine.backend.is_real else (), machine.backend)
    others.look()
    return others.uses.values()
