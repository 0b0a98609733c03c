"""Reading CUDA_VISIBLE_DEVICES as the driver does, and writing it so that it is unambiguous."""

import functools
import os
import re
from collections.abc import Mapping, Sequence

from gpuselect._devices.gpu import Gpu, Machine, uuid_key
from gpuselect._devices.nvidia import cuda, mps
from gpuselect._errors import DriverError

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
_BUS_ORDER = "PCI_BUS_ID"
# As C's strtol reads it: "+1", "1gpu" and "-0" are all indices.
_INDEX = r"\s*(?:\+|-(?=0+(?![0-9])))?([0-9]{1,18})"
_UUID_LENGTH = 40


def visible_gpus(machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
    """The GPUs inside the mask, in its order."""
    mask = environment.get(MASK)
    if mask is None:
        return list(machine.gpus)
    by_index = bool(re.match(_INDEX, mask))
    named: list[list[Gpu]] = []
    for entry in mask.split(","):
        # The driver stops at the first entry that it cannot resolve, and keeps those before.
        gpus = _by_index(entry, machine) if by_index else _by_uuid(entry, machine)
        if not gpus:
            break
        if gpus in named:
            # The driver refuses a mask that names a GPU twice.
            return []
        named.append(gpus)
    visible = [gpu for gpus in named for gpu in gpus]
    if by_index and visible and _numbering_may_differ(machine, visible, environment):
        return seen_by_cuda(machine, _ask_cuda(mask, environment.get(ORDER)))
    return visible


def seen_by_cuda(machine: Machine, uuid_keys: Sequence[str]) -> list[Gpu]:
    by_key = {uuid_key(gpu.uuid): gpu for gpu in machine.gpus}
    return [by_key[key] for key in uuid_keys if key in by_key]


def mask_variables(
    gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables that show a process exactly these GPUs, in this order."""
    # Where an index could name another device, UUIDs are used even with --ids index.
    by_uuid = (
        ids == "uuid"
        or any(_may_be_skipped(gpu) or gpu.mps or gpu.mig_index is not None for gpu in machine.gpus)
        or mps.may_be_in_use(environment)
    )
    names = (gpu.uuid if by_uuid else str(gpu.index) for gpu in gpus)
    return {MASK: ",".join(names), ORDER: _BUS_ORDER}


def _may_be_skipped(gpu: Gpu) -> bool:
    """Whether CUDA may leave the GPU out, which gives all later GPUs lower numbers."""
    return bool(gpu.fault) and not gpu._keeps_number


def _by_index(entry: str, machine: Machine) -> list[Gpu]:
    """The card with this index, or all its slices."""
    match = re.match(_INDEX, entry)
    return [gpu for gpu in machine.gpus if match and gpu.index == int(match[1])]


def _by_uuid(entry: str, machine: Machine) -> list[Gpu]:
    if entry.startswith("MIG-GPU-"):
        return [gpu for gpu in machine.gpus if gpu.mig_path == entry[4:].rstrip()]
    exact = [gpu for gpu in machine.gpus if entry and gpu.uuid == entry]
    if exact or not re.match(r"(GPU|MIG)-.", entry):
        return exact
    prefix = entry[:_UUID_LENGTH].rstrip().lower()
    slices = [gpu for gpu in machine.gpus if (gpu.mig_path or "").lower().startswith(prefix)]
    devices = [gpu for gpu in machine.gpus if gpu.uuid.lower().startswith(prefix)]
    return devices + slices if len(devices) + len({gpu.index for gpu in slices}) == 1 else []


def _numbering_may_differ(
    machine: Machine, named: Sequence[Gpu], environment: Mapping[str, str]
) -> bool:
    """Whether CUDA could mean other GPUs by these indices than nvidia-smi does."""
    cards = {gpu.index for gpu in machine.gpus}
    if not machine.backend.is_real or len(cards) == 1:
        return False
    # A faulty card counts too if its model is known, since CUDA may still sort it among the others.
    known = (gpu for gpu in machine.gpus if gpu.compute_capability or not gpu.fault)
    models = {(gpu.name, gpu.compute_capability) for gpu in known}
    highest = max(gpu.index for gpu in named)
    return (
        (len(models) > 1 and environment.get(ORDER) != _BUS_ORDER)
        or any(_may_be_skipped(gpu) and gpu.index <= highest for gpu in machine.gpus)
        or any(gpu.mps or gpu.mig_index is not None for gpu in machine.gpus)
        or mps.may_be_in_use(environment)
    )


@functools.cache
def _ask_cuda(mask: str, order: str | None) -> list[str]:
    from gpuselect._devices.child import ask

    environment = {**os.environ, MASK: mask, ORDER: order or "FASTEST_FIRST"}
    try:
        return list(ask(cuda.visible_devices, environment=environment))
    except DriverError as error:
        raise DriverError(
            f"only CUDA knows which GPUs {MASK}={mask} means here, and it cannot be asked "
            f"({error})",
            "name them by UUID instead",
        ) from None
