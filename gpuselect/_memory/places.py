"""Which GPU a caller means, found without starting CUDA."""

import os

from gpuselect._config import described_machine
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import NoSuchGpuError
from gpuselect._pinning.pinned_claims import current_gpu


def default_gpu() -> Gpu:
    """The caller's claimed GPU, else its current CUDA device, else the one CUDA would start on."""
    if claimed := current_gpu():
        return claimed
    backend = find_backend(None, described_machine())
    machine = backend.read()
    gpus = backend.visible_gpus(machine, os.environ)
    # Once CUDA has started, ask it: the mask may have changed since it was read.
    if seen := backend.runtime.gpus(machine):
        gpus = seen[backend.runtime.current_ordinal() or 0 :]
    if not gpus:
        raise NoSuchGpuError("this process can see no GPU", "run `gpuselect doctor` to learn why")
    return gpus[0]
