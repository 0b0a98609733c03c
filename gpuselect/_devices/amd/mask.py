"""ROCm's masks, which stack.

ROCR_VISIBLE_DEVICES acts first. HIP then chooses among what is left, counting from 0 again, by
HIP_VISIBLE_DEVICES or, if that is not set, by CUDA_VISIBLE_DEVICES.
"""

import re
from collections.abc import Mapping, Sequence

from gpuselect._devices.gpu import Gpu

ROCR_MASK = "ROCR_VISIBLE_DEVICES"
HIP_MASK = "HIP_VISIBLE_DEVICES"
CUDA_MASK = "CUDA_VISIBLE_DEVICES"
# What ROCm shows as the UUID of a GPU that has none.
_NO_UUID = "GPU-XX"


def visible_gpus(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    outer = _inside_rocr_mask(gpus, environment)
    mask = environment.get(HIP_MASK, environment.get(CUDA_MASK))
    if mask is None:
        return outer
    visible = []
    for entry in mask.split(","):
        by_uuid = (gpu for gpu in outer if entry.startswith("GPU-") and entry in _rocm_uuid(gpu))
        by_index = (gpu for index, gpu in enumerate(outer) if entry == str(index))
        gpu = next(by_uuid, None) or next(by_index, None)
        # HIP stops at the first entry that it cannot resolve, and skips one that is repeated.
        if gpu is None:
            break
        if gpu not in visible:
            visible.append(gpu)
    return visible


def narrowest_mask(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str:
    """The last of the stacked masks that hides a GPU."""
    outer = _inside_rocr_mask(gpus, environment)
    if len(visible_gpus(gpus, environment)) == len(outer) and ROCR_MASK in environment:
        return ROCR_MASK
    return CUDA_MASK if CUDA_MASK in environment and HIP_MASK not in environment else HIP_MASK


def mask_variables(
    chosen: Sequence[Gpu], gpus: Sequence[Gpu], ids: str | None, environment: Mapping[str, str]
) -> dict[str, str]:
    """ROCR_VISIBLE_DEVICES stays as it is, since Ray refuses to run where it is set alone."""
    outer = _inside_rocr_mask(gpus, environment)
    rocm_uuids = [_rocm_uuid(gpu) for gpu in outer]
    indices = {gpu.uuid: index for index, gpu in enumerate(outer)}
    names = [_rocm_uuid(gpu) for gpu in chosen]
    # A card's partitions can share one UUID, so only an index tells them apart.
    if ids != "uuid" or any(name == _NO_UUID or rocm_uuids.count(name) > 1 for name in names):
        names = [str(indices.get(gpu.uuid, -1)) for gpu in chosen]
    # Programs read either one, and vLLM refuses to run where the two differ.
    return dict.fromkeys((HIP_MASK, CUDA_MASK), ",".join(names))


def _inside_rocr_mask(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    mask = environment.get(ROCR_MASK)
    if mask is None:
        return list(gpus)
    visible: list[Gpu] = []
    for entry in (each.strip().upper() for each in mask.split(",")):
        if re.fullmatch(r"\+?[0-9]{1,9}", entry):
            named = [gpu for gpu in gpus if gpu.index == int(entry)]
        elif re.fullmatch(r"GPU-[0-9A-F]+", entry):
            named = [gpu for gpu in gpus if _rocm_uuid(gpu).upper().startswith(entry)]
        else:
            named = []
        # An entry that is unknown, ambiguous or repeated ends the list.
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _rocm_uuid(gpu: Gpu) -> str:
    """The UUID as ROCm knows it, without the partition's number that gpuselect adds."""
    match = re.match(r"GPU-[0-9a-f]{16}", gpu.uuid)
    return match[0] if match else _NO_UUID
