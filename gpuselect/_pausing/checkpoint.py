"""The CUDA driver's checkpoint calls."""

import os
import time
from collections.abc import Sequence
from typing import Literal

from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia import cuda
from gpuselect._devices.nvidia.mask import MASK
from gpuselect._errors import CudaError

# A locked process keeps its GPU memory, and its calls to the GPU block. "failed" is for good.
ProcessState = Literal["running", "locked", "checkpointed", "failed"]
_STATES: dict[int, ProcessState] = {0: "running", 1: "locked", 2: "checkpointed", 3: "failed"}


class Checkpointer:
    """The steps are lock, checkpoint, restore and unlock, and any process may take each of them.

    A step that the driver refuses raises CudaError. The work is done by a thread of the driver
    inside the target process, so every call but `driver_thread` hangs while that thread is stopped.
    This starts CUDA in the calling process, but makes no context and so takes no GPU memory.
    """

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        # cuda-bindings 13.0.1 can checkpoint a process, but lacks the call that brings it back.
        if not hasattr(cuda.driver(), "cuCheckpointProcessRestore"):
            raise CudaError(
                "this version of cuda-bindings cannot restore a job",
                "upgrade it with `pip install -U cuda-bindings`",
            )
        # Without persistence mode, a restore needs its caller to have the job's GPUs open.
        os.environ[MASK] = ",".join(gpu.uuid for gpu in gpus)
        cuda.call("cuInit", 0)

    def driver_thread(self, pid: int) -> int | None:
        """The ID of that thread, or None if the driver does not tell."""
        try:
            return int(cuda.call("cuCheckpointProcessGetRestoreThreadId", pid))
        except CudaError:
            return None

    def state(self, pid: int) -> ProcessState | None:
        """None if the driver does not tell.

        It waits for a step that is under way, even if the process that began it has died.
        """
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
        """Without room on the GPU this fails, and the process can then never be restored."""
        cuda.call("cuCheckpointProcessRestore", pid, None)

    def unlock(self, pid: int) -> None:
        cuda.call("cuCheckpointProcessUnlock", pid, None)
