"""What a grant means for a process: the GPUs that it sees, and its variables."""

import dataclasses
from collections.abc import Mapping, Sequence

from gpuselect._base import features
from gpuselect._base.config import CLAIM_VARIABLE
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.fence import differences, note_masks
from gpuselect._devices.gpu import ClaimedGpu, Gpu
from gpuselect._scheduling.request import Request

_GPU_FIELDS = [field.name for field in dataclasses.fields(Gpu)]


def gpus_to_show(grant: Grant, claimant: Claimant) -> list[Gpu]:
    """The new mask: the claimed GPUs and, for a rank, perhaps the others of its job."""
    ranks = claimant.ranks
    if ranks is None or ranks.key is None or ranks.layout.mask in (None, "own"):
        return grant.gpus
    if grant.gang is None:
        # An outer claim of this same rank has set its mask already.
        return grant.fence
    by_uuid = {gpu.uuid: gpu for gpu in grant.fence}
    return [by_uuid[uuid] for uuid in grant.gang.mask(ranks.position, ranks.layout.mask)]


def as_claimed(gpu: Gpu, ordinal: int | None, budget: int | None) -> ClaimedGpu:
    readings = {name: getattr(gpu, name) for name in _GPU_FIELDS}
    return ClaimedGpu(**readings, ordinal=ordinal, memory_budget=budget)


def claimed_gpus(grant: Grant, ordinals: Mapping[str, int]) -> tuple[ClaimedGpu, ...]:
    return tuple(
        as_claimed(gpu, ordinals.get(gpu.uuid), grant.record.budget(gpu.uuid)) for gpu in grant.gpus
    )


def ordinals_in(shown: Sequence[Gpu]) -> dict[str, int]:
    return {gpu.uuid: ordinal for ordinal, gpu in enumerate(shown) if gpu.opencl_id is None}


def pin_variables(
    grant: Grant,
    request: Request,
    claimant: Claimant,
    command: Sequence[str] | None = None,
    to_server: Mapping[str, str] = {},
) -> dict[str, str]:
    """The variables that put a job inside the claim. `command` is as `limit_variables` takes it.

    `to_server` has those that lead to its private MPS server.
    """
    environment = grant.environment
    backend = grant.machine.backend
    shown = gpus_to_show(grant, claimant) if backend.has_ordinals else grant.gpus
    masks = backend.mask_variables(
        shown, grant.machine, "uuid" if to_server else request.ids, environment
    )
    limits = dict(to_server)
    if grant.record.budgets:
        gpus = claimed_gpus(grant, ordinals_in(shown))
        limits |= features.budgets.fraction_variable(gpus) | features.allocators.TENSORFLOW_GROWTH
        if backend.has_ordinals and is_enforced(grant, request):
            limits |= features.budgets.limit_variables(gpus, environment, command)
            # The driver's limit lasts as long as the process, so a block of Python code gets none.
            if grant.record.mps_group and command is not None:
                budgets = zip(grant.record.gpus, grant.record.budgets, strict=True)
                limits |= backend.mps.limit_variables(dict(budgets))
    note = note_masks(masks, limits, grant.record.id, grant.files.folder, environment)
    return {CLAIM_VARIABLE: grant.record.id} | masks | note | limits


def stale_variables(grant: Grant, claimant: Claimant) -> dict[str, str | None]:
    """The changes that undo the variables of claims that have ended. None means to unset one.

    Apply these before the new claim's variables.
    """
    return differences(claimant.environment, grant.environment)


def is_enforced(grant: Grant, request: Request) -> bool:
    """Whether to limit the frameworks. For an inherited budget, the outer claim has decided."""
    inherited = request.memory is None
    return request.enforce and not inherited and any(grant.record.budgets or ())
