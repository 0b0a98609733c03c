"""Which GPU a caller means, found without starting CUDA."""

import os

from gpuselect._devices import cuda
from gpuselect._devices.current import get_device
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.machine import read_machine
from gpuselect._devices.mask import seen_by_cuda, visible_gpus
from gpuselect._errors import NoSuchGpuError
from gpuselect._pinning.held import current_gpu


def default_gpu() -> Gpu:
    """The caller's claimed GPU, else its current CUDA device, else the one CUDA would start on."""
    if claimed := current_gpu():
        return claimed
    machine = read_machine()
    gpus = visible_gpus(machine, os.environ)
    # Once CUDA has started, it has the last word: the mask may have changed since.
    if not machine.description and cuda.has_started() and (keys := cuda.visible_devices()):
        gpus = seen_by_cuda(machine, [keys[get_device() or 0]])
    if not gpus:
        raise NoSuchGpuError("this process can see no GPU; run `gpuselect doctor` to learn why")
    return gpus[0]
