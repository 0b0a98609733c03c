"""Reading the GPUs through NVML, which needs no CUDA context."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import pynvml

from gpuselect._devices.capability import Capability
from gpuselect._devices.gpu import ComputeMode, Gpu, GpuProcess
from gpuselect._errors import DriverError

_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost: it has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
    pynvml.NVML_ERROR_NO_PERMISSION: "forbidden: this process may not open it",
}
_COMPUTE_MODES: dict[int | None, ComputeMode] = {
    0: "default",
    1: "exclusive-process",
    2: "prohibited",
    3: "exclusive-process",
}

# No thread may be inside the library at a fork, or the child would inherit its locks.
_lock = threading.RLock()
_handles: dict[str, Any] = {}


@functools.cache
def _start() -> bool:
    """Initialise NVML, once per process. False where there is no driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value in _ABSENT:
            return False
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise DriverError(
                "the NVIDIA driver and its library differ in version; "
                "reboot, or reload the kernel modules, to finish the driver's upgrade"
            ) from None
        raise DriverError(f"NVML does not start ({error}); check that nvidia-smi works") from None
    return True


def close() -> None:
    """Shut NVML down, which closes the device files. The next reading starts it again."""
    with _lock:
        if _start.cache_info().currsize and _start():
            _optional(pynvml.nvmlShutdown)
        _forget()


def _forget() -> None:
    _start.cache_clear()
    _card.cache_clear()
    _handles.clear()


def _after_fork() -> None:
    _forget()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)


def _optional(function: Callable[..., Any], *arguments: Any) -> Any:
    """A reading, or None if the driver does not give it. A dead GPU still raises."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        return None


def handle(gpu: Gpu) -> Any:
    with _lock:
        if gpu.uuid not in _handles:
            read_gpus()
        return _handles.get(gpu.uuid)


def ask(gpu: Gpu, function: str, *arguments: Any) -> Any:
    """One further reading of a GPU, by NVML's name for it. None if it is not to be had."""
    with _lock:
        device = handle(gpu)
        try:
            return None if device is None else getattr(pynvml, function)(device, *arguments)
        except pynvml.NVMLError:
            return None


def driver_version() -> str | None:
    with _lock:
        return _optional(pynvml.nvmlSystemGetDriverVersion) if _start() else None


def read_gpus() -> tuple[Gpu, ...]:
    with _lock:
        try:
            count = pynvml.nvmlDeviceGetCount() if _start() else 0
        except pynvml.NVMLError as error:
            raise DriverError(
                f"NVML lists no GPUs ({error}); check that nvidia-smi works"
            ) from None
        return tuple(gpu for index in range(count) for gpu in _read_card(index))


def read_again(gpu: Gpu) -> Gpu:
    """Fresh memory and process readings of one GPU, at a fraction of the cost of them all."""
    with _lock:
        device = handle(gpu)
        try:
            readings = {} if device is None else _memory(device)
        except pynvml.NVMLError:
            readings = {}
    return dataclasses.replace(gpu, **readings)


@functools.cache
def _card(index: int) -> tuple[Any, dict[str, Any]]:
    """A card's handle, and the facts about it that never change."""
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, device)
    pci = _optional(pynvml.nvmlDeviceGetPciInfo, device)
    return device, {
        "uuid": pynvml.nvmlDeviceGetUUID(device),
        "name": _optional(pynvml.nvmlDeviceGetName, device) or "unknown",
        "compute_capability": capability and Capability(*capability),
        "pci_bus_id": pci and pci.busId,
    }


def _read_card(index: int) -> list[Gpu]:
    facts: dict[str, Any] = {"index": index, "uuid": "", "name": "unknown"}
    try:
        device, fixed = _card(index)
        facts |= fixed
        _handles[facts["uuid"]] = device
        mode = _COMPUTE_MODES.get(_optional(pynvml.nvmlDeviceGetComputeMode, device))
        facts["compute_mode"] = mode
        if (_optional(pynvml.nvmlDeviceGetMigMode, device) or [0])[0]:
            return _read_slices(device, facts) or [Gpu(**facts, fault="MIG is on, with no slices")]
        load = _optional(pynvml.nvmlDeviceGetUtilizationRates, device)
        return [Gpu(**facts, **_memory(device), utilization=load and load.gpu)]
    except pynvml.NVMLError as error:
        return [Gpu(**facts, fault=_FAULTS.get(error.value, f"NVML reports: {error}"))]


def _read_slices(card: Any, facts: dict[str, Any]) -> list[Gpu]:
    slices = []
    # Handles go stale when the card is repartitioned, so they are fetched each time.
    for index in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0):
        device = _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, index)
        uuid = None if device is None else _optional(pynvml.nvmlDeviceGetUUID, device)
        if uuid is None:
            continue
        _handles[uuid] = device
        gpu_instance = _optional(pynvml.nvmlDeviceGetGpuInstanceId, device)
        compute_instance = _optional(pynvml.nvmlDeviceGetComputeInstanceId, device)
        own = {
            "uuid": uuid,
            "name": _optional(pynvml.nvmlDeviceGetName, device) or f"{facts['name']} MIG",
            "mig_index": index,
            "mig_path": f"{facts['uuid']}/{gpu_instance}/{compute_instance}",
        }
        slices.append(Gpu(**(facts | own), **_memory(device)))
    return slices


def _memory(device: Any) -> dict[str, Any]:
    readings: dict[str, Any] = {"processes": _processes(device)}
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, device, pynvml.nvmlMemory_v2)
    memory = memory or _optional(pynvml.nvmlDeviceGetMemoryInfo, device)
    if memory and memory.total:
        readings["memory_total"] = memory.total
        readings["memory_free"] = memory.free
        readings["memory_reserved"] = getattr(memory, "reserved", None)
    return readings


def _processes(device: Any) -> tuple[GpuProcess, ...] | None:
    computing = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, device)
    if computing is None:
        return None
    drawing = _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, device) or ()
    pids = {process.pid for process in computing}
    return (
        *(GpuProcess(process.pid, process.usedGpuMemory) for process in computing),
        *(
            GpuProcess(each.pid, each.usedGpuMemory, True)
            for each in drawing
            if each.pid not in pids
        ),
    )
