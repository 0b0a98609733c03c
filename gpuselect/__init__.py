"""Pick the best GPUs, claim them with file locks, and pin work to them.

The names here are the whole public interface. Each is imported when it is first used.

PYTEST_DONT_REWRITE keeps pytest from warning about a plugin's package that is imported already.
"""

import os as _os

__version__ = "0.4.0"

# Without this, torch.cuda.is_available() starts CUDA, and a later claim can hide no GPU.
_os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

# Importing typing for its TYPE_CHECKING would cost more than all the rest of this file.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuselect._base.errors import (
        CudaError,
        DriverError,
        GpuBusyError,
        GpuSelectError,
        MemoryLimitError,
        NoSuchGpuError,
        UsageError,
    )
    from gpuselect._devices.backend import query_gpus
    from gpuselect._devices.builds import Build, runs_on
    from gpuselect._devices.gpu import ClaimedGpu, Gpu
    from gpuselect._devices.nvidia.cuda import get_device, reset_device, set_device
    from gpuselect._hosts.cluster import GpuCluster as GpuCluster
    from gpuselect._memory.ledger import MemoryLedger
    from gpuselect._memory.pool import memory_pool
    from gpuselect._memory.readings import (
        MemoryReading,
        enable_memory_checkpoints,
        memory_checkpoint,
        read_all_memory,
        read_memory,
    )
    from gpuselect._pinning.claim import (
        Claim,
        claim_best_gpu,
        claim_gpus,
        claim_rank_gpu,
        list_gpus,
        rank_gpus,
    )
    from gpuselect._pinning.pinned_claims import current_gpu
    from gpuselect._ranks.collective import memory_report
    from gpuselect._sweeps.handles import SubmittedJob, jobs, submit, submit_all
    from gpuselect._workers.dask import GpuWorkerPlugin as GpuWorkerPlugin
    from gpuselect._workers.pin_worker import pin_worker
    from gpuselect._workers.pools import GpuProcessPool, GpuThreadPool

# Without the two for Dask, so that `import *` and help() work where Dask is not installed.
__all__ = [
    "Build",
    "Claim",
    "ClaimedGpu",
    "CudaError",
    "DriverError",
    "Gpu",
    "GpuBusyError",
    "GpuProcessPool",
    "GpuSelectError",
    "GpuThreadPool",
    "MemoryLedger",
    "MemoryLimitError",
    "MemoryReading",
    "NoSuchGpuError",
    "SubmittedJob",
    "UsageError",
    "claim_best_gpu",
    "claim_gpus",
    "claim_rank_gpu",
    "current_gpu",
    "enable_memory_checkpoints",
    "get_device",
    "jobs",
    "list_gpus",
    "memory_checkpoint",
    "memory_pool",
    "memory_report",
    "pin_worker",
    "query_gpus",
    "rank_gpus",
    "read_all_memory",
    "read_memory",
    "reset_device",
    "runs_on",
    "set_device",
    "submit",
    "submit_all",
]

_HOMES = {
    "_base.errors": "CudaError DriverError GpuBusyError GpuSelectError MemoryLimitError "
    "NoSuchGpuError UsageError",
    "_devices.backend": "query_gpus",
    "_devices.builds": "Build runs_on",
    "_devices.gpu": "ClaimedGpu Gpu",
    "_devices.nvidia.cuda": "get_device reset_device set_device",
    "_hosts.cluster": "GpuCluster",
    "_memory.ledger": "MemoryLedger",
    "_memory.pool": "memory_pool",
    "_memory.readings": "enable_memory_checkpoints memory_checkpoint MemoryReading "
    "read_all_memory read_memory",
    "_pinning.claim": "claim_best_gpu claim_gpus claim_rank_gpu Claim list_gpus rank_gpus",
    "_pinning.pinned_claims": "current_gpu",
    "_ranks.collective": "memory_report",
    "_sweeps.handles": "jobs SubmittedJob submit submit_all",
    "_workers.dask": "GpuWorkerPlugin",
    "_workers.pin_worker": "pin_worker",
    "_workers.pools": "GpuProcessPool GpuThreadPool",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
