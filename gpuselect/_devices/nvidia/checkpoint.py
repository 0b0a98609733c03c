"""The CUDA driver's checkpoint calls."""

import os
import time
from collections.abc import Sequence

from gpuselect._devices.checkpointer import ProcessState
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia import cuda, nvml
from gpuselect._devices.nvidia.mask import MASK
from gpuselect._errors import CudaError

# The first driver with the checkpoint calls, for each kind of processor.
_FIRST_DRIVERS = {"x86_64": 570, "aarch64": 595}
_STATES: dict[int, ProcessState] = {0: "running", 1: "locked", 2: "checkpointed", 3: "failed"}


def driver_obstacle() -> str | None:
    """Why this driver cannot checkpoint, or None if it can."""
    processor, version = os.uname().machine, nvml.driver_version() or "unknown"
    if processor not in _FIRST_DRIVERS:
        return f"NVIDIA's driver cannot pause jobs on {processor} processors"
    major = version.partition(".")[0]
    if not major.isdigit() or int(major) < _FIRST_DRIVERS[processor]:
        return f"the driver is version {version}, and pausing needs {_FIRST_DRIVERS[processor]}"
    return None


class CudaCheckpointer:
    """It starts CUDA in the calling process, but makes no context and so takes no GPU memory."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        # cuda-bindings 13.0.1 can checkpoint a process, but lacks the call that brings it back.
        if not hasattr(cuda.driver(), "cuCheckpointProcessRestore"):
            raise CudaError(
                "this version of cuda-bindings cannot restore a job; "
                "upgrade it with `pip install -U cuda-bindings`"
            )
        # Without persistence mode, a restore needs its caller to have the job's GPUs open.
        os.environ[MASK] = ",".join(gpu.uuid for gpu in gpus)
        cuda.call("cuInit", 0)

    def driver_thread(self, pid: int) -> int | None:
        try:
            return int(cuda.call("cuCheckpointProcessGetRestoreThreadId", pid))
        except CudaError:
            return None

    def state(self, pid: int) -> ProcessState | None:
        try:
            # Driver 580 answers once a step is over. Later ones have states for a step under way.
            while (state := int(cuda.call("cuCheckpointProcessGetState", pid))) not in _STATES:
                time.sleep(0.05)
        except CudaError as error:
            if error.name in ("CUDA_ERROR_NOT_FOUND", "CUDA_ERROR_NOT_SUPPORTED"):
                return None
            raise
        return _STATES[state]

    def lock(self, pid: int, timeout: float) -> None:
        options = cuda.driver().CUcheckpointLockArgs()
        options.timeoutMs = int(1000 * timeout)
        cuda.call("cuCheckpointProcessLock", pid, options)

    def checkpoint(self, pid: int) -> None:
        cuda.call("cuCheckpointProcessCheckpoint", pid, None)

    def restore(self, pid: int) -> None:
        cuda.call("cuCheckpointProcessRestore", pid, None)

    def unlock(self, pid: int) -> None:
        cuda.call("cuCheckpointProcessUnlock", pid, None)
