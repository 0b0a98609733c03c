"""The back end of work that needs no GPU, so that it can have a claim and a supervisor too."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from gpuselect._devices.backend import NO_GPU, NO_GPU_MASKS, Backend, Checks
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._devices.locality import SysfsTopology
from gpuselect._errors import Problem, UsageError

# Older CUDA builds of MPICH fail in MPI_Init if they look for a GPU and find none.
HIDING = NO_GPU_MASKS | {"MPIR_CVAR_ENABLE_GPU": "0"}


class NoGpuBackend(Backend):
    name = NO_GPU
    mask_names = tuple(NO_GPU_MASKS)
    is_real = False
    # Its claims are kept apart, where no queue and no view meets them.
    subfolder = "no-gpu"

    def can_use(self, gpu: Gpu) -> bool:
        return False

    def why_no_gpu(self) -> Problem:
        return Problem(f"the backend {self.name} has no GPUs", "name another")

    def read(self, timeout: float | None = None) -> Machine:
        return Machine((), SysfsTopology(), self)

    def read_again(self, gpu: Gpu) -> Gpu:
        return gpu

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return []

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        return HIDING

    def query(self) -> NoReturn:
        raise UsageError(*self.why_no_gpu())

    def checks(self, source: Backend) -> Checks:
        return {}
