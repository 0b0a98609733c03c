"""The current device of PyTorch and CuPy. They call it "cuda" on AMD's GPUs too."""

import sys


def tell_frameworks(ordinal: int) -> None:
    """Frameworks that are not imported are left alone."""
    # A module that another thread is still importing has no `cuda` yet.
    torch_cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if torch_cuda is not None and torch_cuda.is_available():
        torch_cuda.set_device(ordinal)
    cupy_cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    if cupy_cuda is not None:
        cupy_cuda.Device(ordinal).use()


def ask_frameworks() -> int | None:
    """This thread's current device. CuPy would start the runtime, so ask only once it runs."""
    torch_cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if torch_cuda is not None and torch_cuda.is_initialized():
        return int(torch_cuda.current_device())
    cupy_cuda = getattr(sys.modules.get("cupy"), "cuda", None)
    return None if cupy_cuda is None else int(cupy_cuda.runtime.getDevice())
