"""A request held against this machine: which GPUs could ever meet it, and what it needs of them."""

import hashlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from gpuselect._claims.admission import least_room
from gpuselect._claims.claimant import Claimant, Crew
from gpuselect._claims.wording import summarize
from gpuselect._devices.gpu import Gpu, Machine, capacity
from gpuselect._errors import NoSuchGpuError
from gpuselect._scheduling.eligibility import too_small_reason, unfit_reason
from gpuselect._scheduling.rank_map import demand
from gpuselect._scheduling.request import Request
from gpuselect._store.record import Need, Record
from gpuselect._units import Percent, Size, format_size


class NoGpuVisibleError(NoSuchGpuError):
    """There is no GPU at all, which is what `optional=True` forgives."""


class Petition(NamedTuple):
    # As it would stand in the queue.
    record: Record
    need: Need
    fence: list[Gpu]
    # Why each of the other GPUs can never do.
    unfit: dict[Gpu, str]
    crew: Crew | None
    joins_outer: bool


def draw_up(
    request: Request,
    claimant: Claimant,
    machine: Machine,
    outer: Record | None,
    unusable: Mapping[str, str],
) -> Petition:
    fence = claimant.fence(machine)
    visible = {gpu.uuid for gpu in fence}
    eligible, unfit = [], {}
    for gpu in machine.gpus:
        reason = (
            gpu.fault
            or _outside_reason(gpu, outer, visible, claimant, machine)
            or unfit_reason(gpu, request)
            or unusable.get(gpu.uuid)
            or _size_reason(gpu, request.memory, request, outer)
        )
        if reason:
            unfit[gpu] = reason
        else:
            eligible.append(gpu)

    count, memory = request.gpu_count or 1, request.memory
    crew = _crew(claimant, fence, outer)
    if crew and eligible:
        count, among, crowd = demand(crew.layout, crew.size, request.gpu_count, eligible)
        memory = _times(memory, crowd)
        for gpu in eligible:
            if gpu not in among:
                unfit[gpu] = "not in the map"
            elif crowd > 1 and gpu.compute_mode == "exclusive-process":
                unfit[gpu] = f"in exclusive-process mode, so {crowd} ranks cannot share it"
            elif reason := _size_reason(gpu, memory, request, outer):
                unfit[gpu] = f"{reason}, for {crowd} ranks"
        eligible = [gpu for gpu in eligible if gpu not in unfit]
    elif claimant.crew and not crew:
        count = claimant.crew.layout.gpus_per_rank

    if memory is None and outer and outer.budgets:
        memory = min(outer.budgets)
    plain = memory is None and request.min_free is None and outer is None
    need = Need(
        count,
        tuple(gpu.uuid for gpu in eligible),
        memory,
        request.min_free,
        request.threshold if plain else None,
        request.idle,
    )
    record = Record(
        "",
        os.geteuid(),
        "waiter",
        need.gpus,
        process=claimant.process,
        outer=(outer.id, *outer.outer) if outer else (),
        label=request.label,
        gang=_gang_key(crew, fence, outer) if crew and crew.key else None,
        need=need,
    )
    return Petition(record, need, fence, unfit, crew, not crew and _joins(claimant, need, outer))


def refuse_if_hopeless(petition: Petition, claimant: Claimant, machine: Machine) -> None:
    have, count = len(petition.need.gpus), petition.need.gpu_count
    if have >= count:
        return
    if not machine.gpus:
        raise NoGpuVisibleError(machine.backend.no_gpu_message())
    if not petition.fence:
        name = machine.backend.mask_names[0]
        mask = claimant.environment.get(name)
        cause = f"{name}={mask!r}" if mask is not None else "what CUDA saw when it started"
        raise NoGpuVisibleError(
            f"no GPU is visible with {cause}; unset {name}, or name a GPU in it"
        )
    reasons = f" ({summarize(petition.unfit.items())})" if petition.unfit else ""
    which = f"{count} GPUs are needed, but only {have}" if have else "no GPU"
    raise NoSuchGpuError(
        f"{which} here can ever meet the request{reasons}; ask for less, or see `gpuselect pick`"
    )


def _outside_reason(
    gpu: Gpu, outer: Record | None, visible: set[str], claimant: Claimant, machine: Machine
) -> str | None:
    if outer and gpu.uuid not in outer.gpus:
        return f"outside the outer claim {outer.id}"
    if gpu.uuid in visible:
        return None
    if claimant.sees and gpu in machine.backend.visible_gpus(machine, claimant.environment):
        return "CUDA had started in this process without it"
    return f"hidden by {machine.backend.mask_names[0]}"


def _size_reason(
    gpu: Gpu, memory: Size | None, request: Request, outer: Record | None
) -> str | None:
    if memory is None and request.min_free is None:
        return None
    budget = outer.budget(gpu.uuid) if outer else None
    if budget is None:
        return too_small_reason(gpu, memory, request.min_free)
    wanted = least_room(memory, request.min_free, capacity(gpu) or 0)
    if wanted > budget:
        return f"the outer claim's budget is {format_size(budget)}, not {format_size(wanted)}"
    return None


def _times(size: Size | None, factor: int) -> Size | None:
    if isinstance(size, Percent):
        return Percent(size.value * factor)
    return None if size is None else size * factor


def _is_own_ranks(outer: Record | None, claimant: Claimant) -> bool:
    """Whether this very rank made the outer claim."""
    return outer is not None and (outer.launch, outer.local_rank) == claimant.launch


def _crew(claimant: Claimant, fence: list[Gpu], outer: Record | None) -> Crew | None:
    crew = claimant.crew
    if crew is None or crew.key is None:
        return crew
    if _is_own_ranks(outer, claimant):
        return None
    layout = crew.layout
    if crew.may_be_fenced_apart and len(fence) == layout.gpus_per_rank and layout.map is None:
        # Taken to be this rank's own GPUs. Others that turn out to see the same will share them.
        size = min(crew.size, layout.ranks_per_gpu or 1)
        return crew._replace(size=size, read_bindings=None)
    return crew


def _gang_key(crew: Crew, fence: list[Gpu], outer: Record | None) -> str:
    """Only ranks that see the same GPUs can agree on a map of them."""
    parts = (os.geteuid(), crew.key, outer and outer.id, sorted(gpu.uuid for gpu in fence))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def _joins(claimant: Claimant, need: Need, outer: Record | None) -> bool:
    if outer is None or not claimant.may_join:
        return False
    return outer.kind == "pool" or (
        need.gpu_count == len(outer.gpus) and not _is_own_ranks(outer, claimant)
    )
