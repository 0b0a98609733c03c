"""The back end for NVIDIA's GPUs. NVML is slow to import, so that waits until a GPU is read."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from gpuselect._base import features
from gpuselect._base.errors import CudaError, DriverError, Problem
from gpuselect._devices import sysfs
from gpuselect._devices.backend import Backend, Checks, Machine, Runtime
from gpuselect._devices.gpu import Gpu, uuid_key
from gpuselect._devices.nvidia import cuda, mps
from gpuselect._devices.nvidia.cuda import MASK
from gpuselect._devices.nvidia.mps import PrivateServers

ORDER = "CUDA_DEVICE_ORDER"
# A folder for each card that the kernel's driver has found.
KERNEL_LIST = "/proc/driver/nvidia/gpus"
_PCI_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


class CudaRuntime(Runtime):
    def has_started(self) -> bool:
        return cuda.has_started()

    def gpus(self, machine: Machine, start: bool = False) -> list[Gpu] | None:
        if machine.gpus and (start or cuda.has_started()):
            return seen_by_cuda(machine, cuda.visible_devices())
        return None

    def current_ordinal(self) -> int | None:
        return cuda.get_device()

    def ordinal_in_use(self, gpu: Gpu) -> int | None:
        ordinal = cuda.ordinal_of(gpu.uuid) if cuda.has_started() else None
        return ordinal if ordinal is not None and cuda.has_context(ordinal) else None

    def lasting_error(self, gpu: Gpu) -> str | None:
        try:
            if (ordinal := self.ordinal_in_use(gpu)) is not None:
                cuda.synchronize(ordinal)
        except CudaError as error:
            return error.name
        return None

    def remember_current(self) -> Callable[[], None]:
        return functools.partial(cuda.restore_context, cuda.current_context())

    def set_current(self, ordinal: int) -> None:
        cuda.set_device(ordinal)


class NvidiaBackend(Backend):
    name = "cuda"
    mask_names = (MASK, ORDER)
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
        _ = features.cards

    def read(self, timeout: float | None = None) -> Machine:
        wiring = features.nvml.NvmlTopology(timeout)
        gpus = features.nvml.WATCHDOG.call(lambda: features.cards.read_gpus(KERNEL_LIST), timeout)
        return Machine(gpus, wiring, self)

    def read_some(self, earlier: Machine, uuids: Collection[str], timeout: float) -> Machine:
        gpus = features.nvml.WATCHDOG.call(
            lambda: features.cards.read_some(earlier.gpus, uuids), timeout
        )
        return self.read(timeout) if gpus is None else earlier._replace(gpus=gpus)

    def read_again(self, gpu: Gpu) -> Gpu:
        return features.nvml.WATCHDOG.poll(lambda: features.cards.read_again(gpu))

    def free_memory(self, gpu: Gpu) -> int | None:
        return features.nvml.WATCHDOG.poll(lambda: features.cards.read_free(gpu))

    def utilization(self, gpu: Gpu) -> int | None:
        rates = features.nvml.WATCHDOG.poll(
            lambda: features.nvml.ask(gpu.uuid, "nvmlDeviceGetUtilizationRates")
        )
        return None if rates is None else int(rates.gpu)

    def probe(self, gpu: Gpu) -> str | None:
        return cuda.probe(gpu)

    def close(self) -> None:
        # If pynvml cannot be imported, nothing is open.
        with contextlib.suppress(DriverError):
            features.nvml.close()

    def needs_reset(self) -> bool:
        return features.nvml.WATCHDOG.poll(features.cards.any_needs_reset)

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return visible_gpus(machine, environment)

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        return mask_variables(gpus, machine, ids, environment)

    def driver_obstacle(self) -> str | None:
        return features.nvml.WATCHDOG.call(features.nvml.pause_obstacle)

    def query(self) -> "features.properties.Query":
        return features.nvidia_reports.query(self.read())

    def checks(self, source: Backend) -> Checks:
        reports = features.nvidia_reports
        return {
            "driver": lambda: reports.check_driver(source.read()),
            "library": lambda: reports.check_libraries(source),
            "gpus": lambda: reports.check_gpus(source.read()),
            "mask": lambda: reports.check_mask(source),
            "mps": lambda: reports.check_mps(source),
        }


def _has_card_on_bus() -> bool:
    devices = sysfs.path("sys/bus/pci/devices")
    return any(
        sysfs.read_text(f"{devices}/{address}/vendor") == _PCI_VENDOR
        and sysfs.read_text(f"{devices}/{address}/class").startswith(_DISPLAY_CLASS)
        for address in sysfs.names_in(devices)
    )


# Reading CUDA_VISIBLE_DEVICES as the driver does, and writing it so that it is unambiguous.

_BUS_ORDER = "PCI_BUS_ID"
# As C's strtol reads it: "+1", "1gpu" and "-0" are all indices.
_INDEX = r"\s*(?:\+|-(?=0+(?![0-9])))?([0-9]{1,18})"
_UUID_LENGTH = 40


def visible_gpus(machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
    """The GPUs inside the mask, in its order."""
    mask = environment.get(MASK)
    if mask is None:
        return list(machine.gpus)
    by_index = bool(re.match(_INDEX, mask))
    named: list[list[Gpu]] = []
    for entry in mask.split(","):
        # The driver stops at the first entry that it cannot resolve, and keeps those before.
        gpus = _by_index(entry, machine) if by_index else _by_uuid(entry, machine)
        if not gpus:
            break
        if gpus in named:
            # The driver refuses a mask that names a GPU twice.
            return []
        named.append(gpus)
    visible = [gpu for gpus in named for gpu in gpus]
    if by_index and visible and _numbering_may_differ(machine, visible, environment):
        return seen_by_cuda(machine, _ask_cuda(mask, environment.get(ORDER)))
    return visible


def seen_by_cuda(machine: Machine, uuid_keys: Sequence[str]) -> list[Gpu]:
    by_key = {uuid_key(gpu.uuid): gpu for gpu in machine.gpus}
    return [by_key[key] for key in uuid_keys if key in by_key]


def mask_variables(
    gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables that show a process exactly these GPUs, in this order."""
    # Where an index could name another device, UUIDs are used even with --ids index.
    by_uuid = (
        ids == "uuid"
        or any(map(_may_be_skipped, machine.gpus))
        or _has_mps_or_mig(machine, environment)
    )
    names = (gpu.uuid if by_uuid else str(gpu.index) for gpu in gpus)
    return {MASK: ",".join(names), ORDER: _BUS_ORDER}


def _may_be_skipped(gpu: Gpu) -> bool:
    """Whether CUDA may leave the GPU out, which gives all later GPUs lower numbers."""
    return bool(gpu.fault) and not gpu._keeps_number


def _has_mps_or_mig(machine: Machine, environment: Mapping[str, str]) -> bool:
    is_shown = any(gpu.mps or gpu.mig_index is not None for gpu in machine.gpus)
    return is_shown or mps.may_be_in_use(environment)


def _by_index(entry: str, machine: Machine) -> list[Gpu]:
    """The card with this index, or all its slices."""
    match = re.match(_INDEX, entry)
    return [gpu for gpu in machine.gpus if match and gpu.index == int(match[1])]


def _by_uuid(entry: str, machine: Machine) -> list[Gpu]:
    if entry.startswith("MIG-GPU-"):
        return [gpu for gpu in machine.gpus if gpu.mig_path == entry[4:].rstrip()]
    exact = [gpu for gpu in machine.gpus if entry and gpu.uuid == entry]
    if exact or not re.match(r"(GPU|MIG)-.", entry):
        return exact
    prefix = entry[:_UUID_LENGTH].rstrip().lower()
    slices = [gpu for gpu in machine.gpus if (gpu.mig_path or "").lower().startswith(prefix)]
    devices = [gpu for gpu in machine.gpus if gpu.uuid.lower().startswith(prefix)]
    return devices + slices if len(devices) + len({gpu.index for gpu in slices}) == 1 else []


def _numbering_may_differ(
    machine: Machine, named: Sequence[Gpu], environment: Mapping[str, str]
) -> bool:
    """Whether CUDA could mean other GPUs by these indices than nvidia-smi does."""
    cards = {gpu.index for gpu in machine.gpus}
    if not machine.backend.is_real or len(cards) == 1:
        return False
    # A faulty card counts too if its model is known, since CUDA may still sort it among the others.
    known = (gpu for gpu in machine.gpus if gpu.compute_capability or not gpu.fault)
    models = {(gpu.name, gpu.compute_capability) for gpu in known}
    highest = max(gpu.index for gpu in named)
    return (
        (len(models) > 1 and environment.get(ORDER) != _BUS_ORDER)
        or any(_may_be_skipped(gpu) and gpu.index <= highest for gpu in machine.gpus)
        or _has_mps_or_mig(machine, environment)
    )


@functools.cache
def _ask_cuda(mask: str, order: str | None) -> list[str]:
    environment = {**os.environ, MASK: mask, ORDER: order or "FASTEST_FIRST"}
    try:
        return list(features.helpers.ask_child(cuda.visible_devices, environment=environment))
    except DriverError as error:
        raise DriverError(
            f"only CUDA knows which GPUs {MASK}={mask} means here, and it cannot be asked "
            f"({error})",
            "name them by UUID instead",
        ) from None
