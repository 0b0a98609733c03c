"""The back end for NVIDIA's GPUs. Slow imports wait until a method needs them."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuselect._devices import sysfs
from gpuselect._devices.backend import Backend, Checks, Runtime
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._devices.nvidia import cuda, mask
from gpuselect._devices.nvidia.current import (
    current_context,
    get_device,
    has_context,
    restore_context,
    set_device,
)
from gpuselect._devices.nvidia.mps import PrivateServers
from gpuselect._errors import DriverError, Problem

if TYPE_CHECKING:
    from gpuselect._devices.properties import Query

# A folder for each card that the kernel's driver has found.
KERNEL_LIST = "/proc/driver/nvidia/gpus"
_PCI_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


class CudaRuntime(Runtime):
    def has_started(self) -> bool:
        return cuda.has_started()

    def gpus(self, machine: Machine, start: bool = False) -> list[Gpu] | None:
        if machine.gpus and (start or cuda.has_started()):
            return mask.seen_by_cuda(machine, cuda.visible_devices())
        return None

    def current_ordinal(self) -> int | None:
        return get_device()

    def ordinal_in_use(self, gpu: Gpu) -> int | None:
        ordinal = cuda.ordinal_of(gpu.uuid) if cuda.has_started() else None
        return ordinal if ordinal is not None and has_context(ordinal) else None

    def remember_current(self) -> Callable[[], None]:
        return functools.partial(restore_context, current_context())

    def set_current(self, ordinal: int) -> None:
        set_device(ordinal)


class NvidiaBackend(Backend):
    name = "cuda"
    mask_names = (mask.MASK, mask.ORDER)
    runtime = CudaRuntime()
    mps = PrivateServers()

    def is_present(self) -> bool:
        # Jobs must not move to another maker's GPU because NVIDIA's driver is broken or not loaded.
        try:
            # WSL shows no card in /proc or /sys, so there the driver is asked.
            return cuda.has_nvml() and bool(
                sysfs.names_in(KERNEL_LIST) or _has_card_on_bus() or self.read().gpus
            )
        except DriverError:
            return True

    def can_use(self, gpu: Gpu) -> bool:
        return gpu.gfx_target is None

    def why_no_gpu(self) -> Problem:
        if cuda.lacks_nvml():
            return Problem(
                "CUDA is installed, but NVML (libnvidia-ml.so.1), through which gpuselect reads "
                "GPUs, is not",
                "on a Jetson upgrade to JetPack 6 or later, and in a container add utility to "
                "NVIDIA_DRIVER_CAPABILITIES",
            )
        return Problem(
            "no GPU was found",
            "check the NVIDIA driver with `gpuselect doctor`, or try gpuselect with --machine "
            "dgx-a100",
        )

    def prepare(self) -> None:
        import gpuselect._devices.nvidia.cards  # noqa: F401

    def read(self, timeout: float | None = None) -> Machine:
        from gpuselect._devices.nvidia import cards, nvml, topology

        wiring = topology.NvmlTopology(timeout)
        gpus = nvml.WATCHDOG.call(lambda: cards.read_gpus(KERNEL_LIST), timeout)
        return Machine(gpus, wiring, self)

    def read_some(self, earlier: Machine, uuids: Collection[str], timeout: float) -> Machine:
        from gpuselect._devices.nvidia import cards, nvml

        gpus = nvml.WATCHDOG.call(lambda: cards.read_some(earlier.gpus, uuids), timeout)
        return self.read(timeout) if gpus is None else earlier._replace(gpus=gpus)

    def read_again(self, gpu: Gpu) -> Gpu:
        from gpuselect._devices.nvidia import cards, nvml

        return nvml.WATCHDOG.poll(lambda: cards.read_again(gpu))

    def free_memory(self, gpu: Gpu) -> int | None:
        from gpuselect._devices.nvidia import memory, nvml

        return nvml.WATCHDOG.poll(lambda: memory.read_free(gpu))

    def utilization(self, gpu: Gpu) -> int | None:
        from gpuselect._devices.nvidia import nvml

        rates = nvml.WATCHDOG.poll(lambda: nvml.ask(gpu.uuid, "nvmlDeviceGetUtilizationRates"))
        return None if rates is None else int(rates.gpu)

    def probe(self, gpu: Gpu) -> str | None:
        from gpuselect._devices.nvidia.verify import probe

        return probe(gpu)

    def close(self) -> None:
        from gpuselect._devices.nvidia import nvml

        nvml.close()

    def needs_reset(self) -> bool:
        from gpuselect._devices.nvidia import cards, nvml

        return nvml.WATCHDOG.poll(cards.any_needs_reset)

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return mask.visible_gpus(machine, environment)

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        return mask.mask_variables(gpus, machine, ids, environment)

    def driver_obstacle(self) -> str | None:
        from gpuselect._devices.nvidia import nvml

        return nvml.WATCHDOG.call(nvml.pause_obstacle)

    def query(self) -> "Query":
        from gpuselect._devices.nvidia.query import query

        return query(self.read().gpus, str(self.why_no_gpu()))

    def checks(self, source: Backend) -> Checks:
        from gpuselect._devices.nvidia import checks

        return {
            "driver": lambda: checks.check_driver(source.read()),
            "library": lambda: checks.check_libraries(source),
            "gpus": lambda: checks.check_gpus(source.read()),
            "mask": lambda: checks.check_mask(source),
            "mps": lambda: checks.check_mps(source),
        }


def _has_card_on_bus() -> bool:
    devices = sysfs.path("sys/bus/pci/devices")
    return any(
        sysfs.read_text(f"{devices}/{address}/vendor") == _PCI_VENDOR
        and sysfs.read_text(f"{devices}/{address}/class").startswith(_DISPLAY_CLASS)
        for address in sysfs.names_in(devices)
    )
