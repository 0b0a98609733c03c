"""The calling thread's current CUDA device."""

import threading
from typing import Any

from gpuselect._devices.frameworks import tell_frameworks
from gpuselect._devices.nvidia import cuda
from gpuselect._errors import CudaError, UsageError

_NO_LIVE_CONTEXT = ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_CONTEXT_IS_DESTROYED")

# The primary contexts that this module has retained, by ordinal.
_contexts: dict[int, Any] = {}
_lock = threading.Lock()


def get_device() -> int | None:
    """The ordinal of this thread's current device, or None. Never starts CUDA."""
    if not cuda.has_started():
        return None
    try:
        return int(cuda.call("cuCtxGetDevice"))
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
    cuda.call("cuInit", 0)
    count = cuda.call("cuDeviceGetCount")
    if not 0 <= ordinal < count:
        raise CudaError(
            f"this process has no device {ordinal} (CUDA_ERROR_INVALID_DEVICE)",
            f"give an ordinal from 0 to {count - 1}",
            name="CUDA_ERROR_INVALID_DEVICE",
        )
    cuda.call("cuCtxSetCurrent", _primary_context(ordinal))
    tell_frameworks(ordinal)


def reset_device() -> None:
    """Destroy the current device's primary context, and all that this process holds in it.

    No device is current afterwards. Without a current device, this does nothing.
    """
    ordinal = get_device()
    if ordinal is None:
        return
    device = cuda.call("cuDeviceGet", ordinal)
    restore_context(None)
    with _lock:
        # A reset keeps the context's reference count, so this module's reference is given back.
        if _contexts.pop(ordinal, None) is not None:
            cuda.call("cuDevicePrimaryCtxRelease", device)
        cuda.call("cuDevicePrimaryCtxReset", device)


def has_context(ordinal: int) -> bool:
    """Whether this process has made the device's primary context. CUDA must have started."""
    _flags, is_active = cuda.call("cuDevicePrimaryCtxGetState", cuda.call("cuDeviceGet", ordinal))
    return bool(is_active)


def current_context() -> int | None:
    """A token for `restore_context`. Never starts CUDA."""
    return (int(cuda.call("cuCtxGetCurrent")) or None) if cuda.has_started() else None


def restore_context(token: int | None) -> None:
    """Make current the context that was current when the token was taken, or none if none was.

    The frameworks are not told: they follow the current context, and telling them could create one.
    """
    if cuda.has_started():
        cuda.call("cuCtxSetCurrent", cuda.driver().CUcontext(token or 0))


def _primary_context(ordinal: int) -> Any:
    device = cuda.call("cuDeviceGet", ordinal)
    with _lock:
        # Another library may have reset the device since it was retained.
        if ordinal not in _contexts or not has_context(ordinal):
            _contexts[ordinal] = cuda.call("cuDevicePrimaryCtxRetain", device)
        return _contexts[ordinal]
