"""The CUDA driver, through cuda-bindings. Any use of `call` may start CUDA."""

import ctypes
import os
import threading
from typing import Any

from gpuselect._base import features
from gpuselect._base.errors import CudaError, DriverError, UsageError
from gpuselect._devices.backend import tell_frameworks
from gpuselect._devices.gpu import Gpu, uuid_key

MASK = "CUDA_VISIBLE_DEVICES"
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


# The calling thread's current CUDA device.

_NO_LIVE_CONTEXT = ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_CONTEXT_IS_DESTROYED")

# The primary contexts that this module has retained, by ordinal.
_contexts: dict[int, Any] = {}
_lock = threading.Lock()


def get_device() -> int | None:
    """The ordinal of this thread's current device, or None. Never starts CUDA."""
    if not has_started():
        return None
    try:
        return int(call("cuCtxGetDevice"))
    except CudaError as error:
        if error.name in _NO_LIVE_CONTEXT:
            return None
        raise


def set_device(ordinal: int) -> None:
    """Make this device current in this thread, also for PyTorch and CuPy if they are imported.

    This starts CUDA, and makes the device's primary context if there is none.
    """
    if isinstance(ordinal, bool) or not hasattr(ordinal, "__index__"):
        raise UsageError(f"{ordinal!r} is not a device ordinal", "give an int, such as gpu.ordinal")
    ordinal = int(ordinal)
    call("cuInit", 0)
    count = call("cuDeviceGetCount")
    if not 0 <= ordinal < count:
        raise CudaError(
            f"this process has no device {ordinal} (CUDA_ERROR_INVALID_DEVICE)",
            f"give an ordinal from 0 to {count - 1}",
            name="CUDA_ERROR_INVALID_DEVICE",
        )
    call("cuCtxSetCurrent", _primary_context(ordinal))
    tell_frameworks(ordinal)


def reset_device() -> None:
    """Destroy the current device's primary context, and all that this process holds in it.

    No device is current afterwards. Without a current device, this does nothing.
    """
    ordinal = get_device()
    if ordinal is None:
        return
    device = call("cuDeviceGet", ordinal)
    restore_context(None)
    with _lock:
        # A reset keeps the context's reference count, so this module's reference is given back.
        if _contexts.pop(ordinal, None) is not None:
            call("cuDevicePrimaryCtxRelease", device)
        call("cuDevicePrimaryCtxReset", device)


def has_context(ordinal: int) -> bool:
    """Whether this process has made the device's primary context. CUDA must have started."""
    _flags, is_active = call("cuDevicePrimaryCtxGetState", call("cuDeviceGet", ordinal))
    return bool(is_active)


def current_context() -> int | None:
    """A token for `restore_context`. Never starts CUDA."""
    return (int(call("cuCtxGetCurrent")) or None) if has_started() else None


def restore_context(token: int | None) -> None:
    """Make current the context that was current when the token was taken, or none if none was.

    The frameworks are not told: they follow the current context, and telling them could create one.
    """
    if has_started():
        call("cuCtxSetCurrent", driver().CUcontext(token or 0))


def synchronize(ordinal: int) -> None:
    """Wait for the device's primary context. After a kernel's fault, this raises for ever."""
    call("cuCtxPushCurrent", _primary_context(ordinal))
    try:
        call("cuCtxSynchronize")
    finally:
        driver().cuCtxPopCurrent()


def _primary_context(ordinal: int) -> Any:
    device = call("cuDeviceGet", ordinal)
    with _lock:
        # Another library may have reset the device since it was retained.
        if ordinal not in _contexts or not has_context(ordinal):
            _contexts[ordinal] = call("cuDevicePrimaryCtxRetain", device)
        return _contexts[ordinal]


# Trying whether a GPU really works, by making a CUDA context on it.


def probe(gpu: Gpu, timeout: float = 30) -> str | None:
    """Why the GPU is unusable, or None. A child process tries it, since a faulty GPU can hang."""
    if gpu.fault:
        return gpu.fault
    try:
        features.helpers.ask_child(
            make_context,
            environment={**os.environ, MASK: gpu.uuid},
            timeout=timeout,
        )
    except DriverError as error:
        return f"it gives no context: {error}"
    return None


def make_context() -> None:
    set_device(0)
    call("cuCtxSynchronize")
    # The driver frees an ended process's context late, and the job may need the GPU at once.
    reset_device()
