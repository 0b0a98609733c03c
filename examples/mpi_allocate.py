"""Each rank allocates another amount of GPU memory, and the tables show it.

mpirun -n 4 python examples/mpi_allocate.py
gpuselect mpirun -n 4 python examples/mpi_allocate.py
"""

import time
from typing import Any

from cuda.bindings import driver
from mpi4py import MPI

from gpuselect import claim_rank_gpu, memory_report, set_device


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status.name)
    return values[0] if values else None


comm = MPI.COMM_WORLD
with claim_rank_gpu(comm) as gpu:
    set_device(gpu.ordinal)
    mib = 512 * (comm.rank + 1)
    buffer = checked(driver.cuMemAlloc(mib * 2**20))
    # Stands for the program's work. The wrapper samples memory, so it must last a moment.
    time.sleep(0.3)
    print(f"rank {comm.rank} holds {mib} MiB on GPU {gpu.index}\n", end="", flush=True)
    memory_report(comm)
    checked(driver.cuMemFree(buffer))
