"""Trying whether a GPU really works, by making a CUDA context on it."""

import os

from gpuselect._devices import child
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia import cuda, current
from gpuselect._devices.nvidia.mask import MASK
from gpuselect._errors import DriverError


def probe(gpu: Gpu, timeout: float = 30) -> str | None:
    """Why the GPU is unusable, or None. A child process tries it, since a faulty GPU can hang."""
    if gpu.fault:
        return gpu.fault
    try:
        child.ask(make_context, environment={**os.environ, MASK: gpu.uuid}, timeout=timeout)
    except DriverError as error:
        return f"it gives no context: {error}"
    return None


def make_context() -> None:
    current.set_device(0)
    cuda.call("cuCtxSynchronize")
    # The driver frees an ended process's context late, and the job may need the GPU at once.
    current.reset_device()
