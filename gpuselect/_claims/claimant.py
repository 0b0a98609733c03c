"""Who asks for a claim, and what they get."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._processes import Process
from gpuselect._scheduling.rank_map import Layout
from gpuselect._store.lease import Lease
from gpuselect._store.record import Record


class Launch(NamedTuple):
    """The launch that a claimant is a rank of."""

    key: str
    local_rank: int


class Crew(NamedTuple):
    """The ranks on this node that claim together, or the workers of a pool."""

    # None where one claimant holds for them all, so that no gang is needed.
    key: str | None
    size: int
    # The claimant's own place among them.
    position: int
    layout: Layout
    # While this lives, a rank that is still to come finds its seat.
    launcher: Process | None = None
    read_bindings: Callable[[], Sequence[frozenset[int] | None]] | None = None
    # Whether the launcher may have shown each rank other GPUs.
    may_be_fenced_apart: bool = False


class Claimant(NamedTuple):
    kind: str
    # The claim lasts as long as this process.
    process: Process
    environment: Mapping[str, str]
    # The GPUs that CUDA shows it, if it is too late to go by the mask.
    sees: Callable[[Machine], list[Gpu]] | None = None
    thread: int | None = None
    # The ID of its outer claim, if it knows one.
    inside: str | None = None
    launch: Launch | None = None
    crew: Crew | None = None
    # Whether asking for just what the outer claim has means joining it.
    may_join: bool = False
    # A claim that ends as this one begins.
    replaces: Record | None = None
    # For a reservation, which needs no process.
    duration: float | None = None

    def fence(self, machine: Machine) -> list[Gpu]:
        if self.sees:
            return self.sees(machine)
        return machine.backend.visible_gpus(machine, self.environment)


class Grant(NamedTuple):
    lease: Lease
    machine: Machine
    gpus: list[Gpu]
    # What the claimant could see before.
    fence: list[Gpu]
    outer: Record | None = None
    gang: Record | None = None

    @property
    def record(self) -> Record:
        return self.lease.record
