"""The back end for NVIDIA's GPUs. Slow imports wait until a method needs them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuselect._devices.backend import Backend, Checks
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._devices.nvidia import cuda, current, mask

if TYPE_CHECKING:
    from gpuselect._devices.properties import Query


class NvidiaBackend(Backend):
    name = "cuda"
    mask_names = (mask.MASK, mask.ORDER)

    def is_present(self) -> bool:
        return bool(self.read().gpus)

    def no_gpu_message(self) -> str:
        return (
            "no GPU was found; check the NVIDIA driver with `gpuselect doctor`, "
            "or try gpuselect with --machine dgx-a100"
        )

    def prepare(self) -> None:
        import gpuselect._devices.nvidia.nvml  # noqa: F401

    def read(self, timeout: float | None = None) -> Machine:
        from gpuselect._devices.nvidia import nvml, topology

        return Machine(nvml.read_gpus(), topology.TOPOLOGY, self)

    def read_again(self, gpu: Gpu) -> Gpu:
        from gpuselect._devices.nvidia import nvml

        return nvml.read_again(gpu)

    def probe(self, gpu: Gpu) -> str | None:
        from gpuselect._devices.nvidia.verify import probe

        return probe(gpu)

    def close(self) -> None:
        from gpuselect._devices.nvidia import nvml

        nvml.close()

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return mask.visible_gpus(machine, environment)

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        return mask.mask_variables(gpus, machine, ids, environment)

    def runtime_gpus(self, machine: Machine, start: bool = False) -> list[Gpu] | None:
        if machine.gpus and (start or cuda.has_started()):
            return mask.seen_by_cuda(machine, cuda.visible_devices())
        return None

    def current_ordinal(self) -> int | None:
        return current.get_device()

    def make_current(self, ordinal: int) -> Callable[[], None]:
        context = current.current_context()
        current.set_device(ordinal)
        return functools.partial(current.restore_context, context)

    def query(self) -> "Query":
        from gpuselect._devices.nvidia.query import query

        return query(self.read().gpus)

    def checks(self, source: Backend) -> Checks:
        from gpuselect._devices.nvidia import checks

        return {
            "driver": lambda: checks.check_driver(source.read()),
            "library": lambda: checks.check_libraries(source),
            "gpus": lambda: checks.check_gpus(source.read()),
            "mask": lambda: checks.check_mask(source),
        }
