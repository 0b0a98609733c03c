"""Everything that the drivers say about the devices, without starting CUDA in the caller."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpuselect._devices import architectures, child, cuda, cuda_properties
from gpuselect._devices.capability import Capability
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._devices.machine import parse_backend, read_machine
from gpuselect._devices.mask import MASK
from gpuselect._devices.properties import GpuProperties
from gpuselect._errors import DriverError


@dataclass(frozen=True, kw_only=True)
class OpenClPlatform:
    """Devices are named by their `opencl_id`."""

    name: str
    vendor: str
    version: str
    devices: tuple[str, ...]
    default_device: str | None


@dataclass(frozen=True, kw_only=True)
class Query:
    gpus: tuple[GpuProperties, ...]
    driver_version: str | None = None
    cuda_driver_version: str | None = None
    cuda_runtime_version: str | None = None
    platforms: tuple[OpenClPlatform, ...] = ()
    # The `opencl_id` of the default device of the first platform that has one.
    default_device: str | None = None
    # Why devices or properties are missing.
    note: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """What `gpuselect query --json` prints."""
        document = dataclasses.asdict(self)
        for gpu in document["gpus"]:
            gpu["compute_capability"] = gpu["compute_capability"] and str(gpu["compute_capability"])
        return document


def query_gpus(*, machine: str | os.PathLike[str] | None = None, backend: str = "cuda") -> Query:
    """The driver's versions and every property of each device, by nvidia-smi index.

    A child process asks CUDA, once, so the caller's mask and current device stay as they are.
    """
    snapshot = read_machine(None if machine is None else os.fspath(machine), backend)
    if snapshot.description:
        return Query(
            gpus=tuple(_properties(gpu, {}) for gpu in snapshot.gpus),
            note="a described machine has only the properties in its description",
        )
    return _query_opencl() if parse_backend(backend) == "opencl" else _query_cuda(snapshot.gpus)


def _query_cuda(gpus: Sequence[Gpu]) -> Query:
    from gpuselect._devices import nvml

    working = {cuda.uuid_key(gpu.uuid): gpu for gpu in gpus if not gpu.fault}
    answer: dict[str, Any] = {}
    found: dict[str, dict[str, Any]] = {}
    note = None if gpus else "NVML finds no NVIDIA GPU; try the opencl backend, or a machine"
    try:
        if working:
            answer = _ask_cuda(None)
            found |= answer["devices"]
        # Before R570, a process sees one MIG slice and nothing else.
        if any(gpu.mig_index is not None for gpu in gpus):
            for key in working.keys() - found.keys():
                found |= _ask_cuda(working[key].uuid)["devices"]
        if unseen := [short_name(gpu) for key, gpu in working.items() if key not in found]:
            note = f"CUDA does not show GPU {', '.join(unseen)}, so only NVML's view is given"
    except DriverError as error:
        note = f"only NVML's view is given: {error}"

    def properties(gpu: Gpu) -> GpuProperties:
        values = dict(found.get(cuda.uuid_key(gpu.uuid), {}))
        if values:
            values["peers"] = sorted({working[k].index for k in values["peers"] if k in working})
        return _properties(gpu, values)

    return Query(
        gpus=tuple(map(properties, gpus)),
        driver_version=nvml.driver_version(),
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


def _query_opencl() -> Query:
    from gpuselect._devices import opencl

    listed = opencl.platforms()
    devices = {device["opencl_id"]: device for each in listed for device in each["devices"]}
    platforms = tuple(
        OpenClPlatform(
            name=each["name"],
            vendor=each["vendor"],
            version=each["version"],
            devices=tuple(device["opencl_id"] for device in each["devices"]),
            default_device=each["default_device"],
        )
        for each in listed
    )
    return Query(
        gpus=tuple(
            _properties(gpu, devices[gpu.opencl_id]["properties"]) for gpu in opencl.read_all()
        ),
        platforms=platforms,
        default_device=next((each.default_device for each in platforms if each.devices), None),
        note=None if devices else "OpenCL finds no device; install a driver for it, such as PoCL",
    )


def _properties(gpu: Gpu, answers: Mapping[str, Any]) -> GpuProperties:
    """Join a Gpu's own readings with a child's answers, and add what follows from them."""
    values: dict[str, Any] = {
        key: tuple(each) if isinstance(each, list) else each for key, each in answers.items()
    }
    numbers = gpu.compute_capability or values.get("compute_capability")
    capability = Capability(*numbers) if numbers else None
    cores = architectures.cores_per_sm(capability)
    features = [name for name in architectures.FEATURES if architectures.supports(capability, name)]
    values |= {
        "uuid": gpu.uuid or None,
        "mig_index": gpu.mig_index,
        "fault": gpu.fault,
        "pci_bus_id": gpu.pci_bus_id,
        "opencl_id": gpu.opencl_id,
        "memory_total": gpu.memory_total,
        "compute_mode": gpu.compute_mode or values.get("compute_mode"),
        "compute_capability": capability,
        "architecture": architectures.architecture(capability),
        "features": tuple(features) if capability else None,
        "cores_per_multiprocessor": cores,
        "cores": (cores or 0) * values.get("multiprocessors", 0) or None,
    }
    return GpuProperties(index=gpu.index, name=gpu.name, **values)
