"""Which GPUs a waiter reads again at each look. Reading one takes over 10 ms on real hardware."""

from collections.abc import Sequence

from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Machine
from gpuselect._interrupts import interruptible
from gpuselect._records import ClaimRecord, Waiter


class Readings:
    # The latest readings. `read_all` must be called first.
    machine: Machine

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # The UUIDs of the GPUs whose readings in `machine` are from an earlier look.
        self.reused: frozenset[str] = frozenset()

    def read_all(self, timeout: float) -> Machine:
        with interruptible():
            self.machine, self.reused = self._backend.read(timeout), frozenset()
        return self.machine

    def read_candidates(
        self, waiter: Waiter, claims: Sequence[ClaimRecord], timeout: float
    ) -> Machine:
        """Read only the GPUs that the waiter might get. This keeps a hand-over short."""
        earlier = self.machine
        unshared = (each for each in claims if not (each.budgets or each.sweep_budget))
        exclusive = (each for each in unshared if not (each.pause or waiter.outer))
        wanted = set(waiter.requires.gpus).difference(*(claim.gpus for claim in exclusive))
        self.reused = frozenset(gpu.uuid for gpu in earlier.gpus) - wanted
        with interruptible():
            self.machine = self._backend.read_some(earlier, wanted, timeout) if wanted else earlier
        return self.machine

    def read_none(self) -> None:
        self.reused = frozenset(gpu.uuid for gpu in self.machine.gpus)
