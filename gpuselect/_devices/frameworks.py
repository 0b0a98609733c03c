"""The current device of PyTorch and CuPy. They call it "cuda" on AMD's GPUs too."""

import sys
from collections.abc import Callable


def tell_frameworks(ordinal: int) -> None:
    """Frameworks that are not imported are left alone."""
    # A module that another thread is still importing has no `cuda` yet.
    torch_cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if torch_cuda is not None and torch_cuda.is_available():
        torch_cuda.set_device(ordinal)
    cupy_cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    if cupy_cuda is not None:
        cupy_cuda.Device(ordinal).use()


def keep_device_count() -> None:
    """Call it before a late claim sets the mask. PyTorch counts by that, and keeps the count."""
    if count := _device_counter():
        count()


def forget_device_count() -> None:
    """Call it when the mask has changed in time. Older releases of PyTorch keep any count."""
    if forget := getattr(_device_counter(), "cache_clear", None):
        forget()


def _device_counter() -> Callable[[], int] | None:
    return getattr(getattr(sys.modules.get("torch"), "cuda", None), "device_count", None)


def ask_frameworks() -> int | None:
    """This thread's current device. CuPy would start the runtime, so ask only once it runs."""
    torch_cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if torch_cuda is not None and torch_cuda.is_initialized():
        return int(torch_cuda.current_device())
    cupy_cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    return None if cupy_cuda is None else int(cupy_cuda.runtime.getDevice())
