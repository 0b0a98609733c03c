"""Everything that NVML and CUDA say about the GPUs, without starting CUDA in the caller."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from gpuselect._devices import child
from gpuselect._devices.gpu import Gpu, short_name, uuid_key
from gpuselect._devices.nvidia import cuda_properties, nvml
from gpuselect._devices.nvidia.mask import MASK
from gpuselect._devices.properties import GpuProperties, Query, properties_of
from gpuselect._errors import DriverError


def query(gpus: Sequence[Gpu], no_gpu_message: str) -> Query:
    working = {uuid_key(gpu.uuid): gpu for gpu in gpus if not gpu.fault}
    answer: dict[str, Any] = {}
    found: dict[str, dict[str, Any]] = {}
    note = None if gpus else no_gpu_message
    try:
        if working:
            answer = _ask_cuda(None)
            found |= answer["devices"]
        # A process may not see all MIG slices at once, so the others are asked one by one.
        if any(gpu.mig_index is not None for gpu in gpus):
            for key in working.keys() - found.keys():
                found |= _ask_cuda(working[key].uuid)["devices"]
        if unseen := [short_name(gpu) for key, gpu in working.items() if key not in found]:
            note = f"CUDA does not show GPU {', '.join(unseen)}, so only NVML's view is given"
    except DriverError as error:
        note = f"only NVML's view is given: {error}"

    def properties(gpu: Gpu) -> GpuProperties:
        values = dict(found.get(uuid_key(gpu.uuid), {}))
        if values:
            values["peers"] = sorted({working[k].index for k in values["peers"] if k in working})
        return properties_of(gpu, values)

    return Query(
        gpus=tuple(map(properties, gpus)),
        driver_version=nvml.WATCHDOG.call(nvml.driver_version),
        cuda_driver_version=answer.get("driver"),
        cuda_runtime_version=answer.get("runtime"),
        note=note,
    )


@functools.cache
def _ask_cuda(mask: str | None) -> dict[str, Any]:
    environment = {name: value for name, value in os.environ.items() if name != MASK}
    if mask is not None:
        environment[MASK] = mask
    return dict(child.ask(cuda_properties.read, environment=environment))
