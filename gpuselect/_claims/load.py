"""What one GPU carries, as one claimant sees it. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuselect._claims.usage import Owner, driver_overhead, unexplained_memory
from gpuselect._devices.gpu import Gpu, capacity
from gpuselect._processes import Process
from gpuselect._store.record import Record


class Load(NamedTuple):
    gpu: Gpu
    # The claims that the claimant competes with here.
    rivals: tuple[Record, ...]
    # The most that it could use, once every rival has taken its whole budget.
    room: int | None
    # The memory of programs with no claim, and whether any of them computes.
    outside_memory: int
    outsiders: bool
    # Memory in use that is neither a known process's nor likely to be a rival's.
    unexplained: int

    def is_held_whole(self) -> bool:
        return any(rival.budgets is None for rival in self.rivals)


def measure_load(
    gpu: Gpu,
    rivals: Sequence[Record],
    scope: Record | None,
    claimant: Process | None,
    owners: Mapping[int, Owner],
) -> Load:
    """`scope` is the outer claim. Its use never counts, for an inner claim never waits for it."""
    rivals = tuple(rival for rival in rivals if gpu.uuid in rival.gpus)
    # One process can hold several claims, and the driver gives one figure for them all.
    promised: Counter[Process | str] = Counter()
    for rival in rivals:
        promised[_account(rival)] += rival.budget(gpu.uuid) or 0
    spent: Counter[Process | str] = Counter()
    strangers, outsiders, strays = 0, False, False
    for pid, memory, graphics in gpu.processes or ():
        owner = owners.get(pid)
        if graphics:
            continue
        if owner is None:
            strays = True
        elif holder := next((rival for rival in rivals if rival.id in owner.claims), None):
            spent[_account(holder)] += memory or 0
        elif (owner.process is None or owner.process != claimant) and not (
            scope and scope.id in owner.claims
        ):
            strangers += memory or 0
            outsiders = True

    # What the claimant itself has overspent will count towards its new budget.
    committed = sum(
        budget if account == claimant else max(budget, spent[account])
        for account, budget in promised.items()
    )
    unexplained = 0 if scope else unexplained_memory(gpu, owners)
    whole = capacity(gpu) if gpu.memory_free is not None else None
    if scope and scope.budgets is not None:
        room: int | None = (scope.budget(gpu.uuid) or 0) - committed
        strangers, outsiders = 0, False
    else:
        # Unexplained memory may be a rival's, but it is counted again: that is the safe side.
        room = None if whole is None else whole - strangers - unexplained - committed

    if any(rival.budgets is None for rival in rivals):
        unexplained = 0
    unspent = sum(max(0, budget - spent[account]) for account, budget in promised.items())
    unexplained = max(0, unexplained - unspent)
    outsiders = outsiders or (strays and not rivals and not scope)
    return Load(gpu, rivals, room, strangers + unexplained, outsiders, unexplained)


def has_hidden_user(load: Load) -> bool:
    """An empty process list proves nothing: in a container, only memory shows who is there."""
    return load.unexplained > driver_overhead(load.gpu)


def _account(claim: Record) -> Process | str:
    return claim.id if claim.process is None or claim.kind == "gang" else claim.process
