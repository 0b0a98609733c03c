"""Telling PyTorch and CuPy which device is current. They call it "cuda" on AMD's GPUs too."""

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
