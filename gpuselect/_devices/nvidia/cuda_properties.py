"""Reading GpuProperties from CUDA. This starts CUDA, so it runs in a child process."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from gpuselect._devices.nvidia import cuda
from gpuselect._devices.properties import GpuProperties
from gpuselect._errors import CudaError

_COMPUTE_MODES: dict[int | None, str] = {0: "default", 2: "prohibited", 3: "exclusive-process"}


def read() -> dict[str, Any]:
    """CUDA's versions, and the devices by `uuid_key`, with no context. Raises CudaError."""
    keys = cuda.visible_devices()
    devices = {key: cuda.call("cuDeviceGet", ordinal) for ordinal, key in enumerate(keys)}
    return {
        "driver": _version_text(_optional("cuDriverGetVersion")),
        "runtime": _version_text(_runtime_version()),
        "devices": {key: _read_device(key, devices) for key in keys},
    }


def _read_device(key: str, devices: Mapping[str, Any]) -> dict[str, Any]:
    device = devices[key]
    values: dict[str, Any] = {
        "global_memory": _optional("cuDeviceTotalMem", device),
        "compute_capability": _attributes(
            device, "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"
        ),
        "compute_mode": _COMPUTE_MODES.get(_attribute(device, "COMPUTE_MODE")),
        "peers": [
            other
            for other in devices
            if other != key and _optional("cuDeviceCanAccessPeer", device, devices[other])
        ],
    }
    for field in dataclasses.fields(GpuProperties):
        names, unit = field.metadata.get("attributes"), field.metadata.get("unit")
        if names and (found := _attributes(device, *names)):
            single = bool(found[0]) if unit == "flag" else found[0]
            values[field.name] = found if unit == "extent" else single
    return values


def _attributes(device: Any, *names: str) -> list[int | None] | None:
    values = [_attribute(device, name) for name in names]
    return None if None in values else values


def _attribute(device: Any, name: str) -> int | None:
    """None if either the binding or the driver is too old or too new to know the name."""
    attribute = getattr(cuda.driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}", None)
    return None if attribute is None else _optional("cuDeviceGetAttribute", attribute, device)


def _optional(function: str, *arguments: Any) -> int | None:
    try:
        return int(cuda.call(function, *arguments))
    except CudaError:
        return None


def _runtime_version() -> int | None:
    """The version of the installed libcudart. cuda-bindings may be built against another."""
    try:
        from cuda.bindings import runtime

        status, version = runtime.getLocalRuntimeVersion()
    except (ImportError, RuntimeError):
        return None
    return None if status else int(version)


def _version_text(version: int | None) -> str | None:
    return f"{version // 1000}.{version % 1000 // 10}" if version else None
