"""The CUDA driver, through cuda-bindings. Any use of `call` may start CUDA."""

import ctypes
import os
from typing import Any

from gpuselect._devices.gpu import uuid_key
from gpuselect._errors import CudaError

_NOT_INITIALIZED = 3


def has_started() -> bool:
    """Whether this process has called cuInit, after which CUDA ignores changes to the mask."""
    try:
        library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


def has_nvml() -> bool:
    return _can_load("libnvidia-ml.so.1")


def lacks_nvml() -> bool:
    """Whether the driver's CUDA library is installed without its NVML library."""
    return not has_nvml() and _can_load("libcuda.so.1")


def _can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def driver() -> Any:
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: Any) -> Any:
    """Call a driver function, and return its result (a tuple if several). Raises CudaError."""
    try:
        status, *results = getattr(driver(), function)(*arguments)
    except (ImportError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CudaError(
            f"CUDA cannot be loaded for {function} ({cause})",
            "run `gpuselect doctor`",
            name="CUDA_ERROR_NOT_FOUND",
        ) from error
    if status:
        raise CudaError(
            f"{function} failed with {status.name}", "run `gpuselect doctor`", name=status.name
        )
    return results[0] if len(results) == 1 else tuple(results)


def visible_devices() -> list[str]:
    """Start CUDA, with no context, and return the `uuid_key` of each ordinal."""
    try:
        call("cuInit", 0)
    except CudaError as error:
        if error.name in ("CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE"):
            return []
        raise
    # Only version 2 tells MIG slices apart. From cuda-bindings 13 on, it has the plain name.
    get_uuid = (
        "cuDeviceGetUuid_v2" if hasattr(driver(), "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    )
    devices = [call("cuDeviceGet", ordinal) for ordinal in range(call("cuDeviceGetCount"))]
    return [bytes(call(get_uuid, device).bytes).hex() for device in devices]


def ordinal_of(uuid: str) -> int | None:
    """Start CUDA, and return its number for this GPU; None if it does not see it."""
    keys, key = visible_devices(), uuid_key(uuid)
    return keys.index(key) if key in keys else None
