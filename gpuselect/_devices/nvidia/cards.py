"""Reading NVIDIA's cards and their MIG slices as Gpus. Call these inside a call of the watchdog."""

import contextlib
import re
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

from gpuselect._devices import sysfs
from gpuselect._devices.gpu import FORBIDDEN, NO_SLICES, Capability, ComputeMode, Gpu, with_readings
from gpuselect._devices.nvidia import health, nvml
from gpuselect._devices.nvidia.memory import read_memory
from gpuselect._devices.nvidia.nvml import optional, pynvml
from gpuselect._errors import DriverError

_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost: it has fallen off the bus",
    pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
    pynvml.NVML_ERROR_NO_PERMISSION: FORBIDDEN,
}
_COMPUTE_MODES: dict[int | None, ComputeMode] = {
    0: "default",
    1: "exclusive-process",
    2: "prohibited",
    3: "exclusive-process",
}
_FIRST_DRIVER_WITH_SEVERAL_SLICES = 570
_SLOW_CARD = 0.003

# By index, what never changes about each card that this process has seen.
_identities: dict[int, Gpu] = {}


def read_gpus(kernel_list: str) -> tuple[Gpu, ...]:
    """`kernel_list` is the folder in /proc that has a folder for each card."""
    try:
        count = pynvml.nvmlDeviceGetCount() if nvml.start() else 0
    except pynvml.NVMLError as error:
        raise DriverError(f"NVML lists no GPUs ({error})", "check that nvidia-smi works") from None
    gpus = [gpu for card in _read_cards(range(count)) for gpu in card]
    return tuple(gpus if all(gpu.uuid for gpu in gpus) else name_unnamed(gpus, kernel_list))


def read_some(earlier: Sequence[Gpu], uuids: Collection[str]) -> tuple[Gpu, ...] | None:
    """Read only the cards of these GPUs again. None if they are no longer the same cards."""
    indices = sorted({gpu.index for gpu in earlier if gpu.uuid in uuids})
    if not nvml.start():
        return None
    fresh = {gpu.uuid: gpu for card in _read_cards(indices) for gpu in card}
    if fresh.keys() != {gpu.uuid for gpu in earlier if gpu.index in indices}:
        return None
    return tuple(fresh.get(gpu.uuid, gpu) for gpu in earlier)


def read_again(gpu: Gpu) -> Gpu:
    """Fresh memory and process readings of one GPU. Its other readings stay as they were."""
    device = nvml.handle(gpu.uuid)
    try:
        return gpu if device is None else read_memory(device, gpu)
    except pynvml.NVMLError:
        return gpu


def any_needs_reset() -> bool:
    """Whether a card is lost or sick. This reads nothing but the cards' health."""
    try:
        count = pynvml.nvmlDeviceGetCount() if nvml.start() else 0
        # A card that this process may not open gives no handle, and is not in anyone's way.
        devices = (optional("nvmlDeviceGetHandleByIndex", index) for index in range(count))
        return any(device is not None and any(health.faults(device)) for device in devices)
    except pynvml.NVMLError:
        return True


def name_unnamed(gpus: list[Gpu], kernel_list: str) -> list[Gpu]:
    """Give lost cards their UUIDs from the kernel's list, which is in NVML's order too."""
    files = [
        f"{kernel_list}/{address}/information" for address in sorted(sysfs.names_in(kernel_list))
    ]
    found = [re.search(r"GPU-[0-9a-f-]{36}", sysfs.read_text(file)) for file in files]
    uuids = [match[0] if match else "" for match in found]
    # In a container, the two may list different cards.
    if len(uuids) != len({gpu.index for gpu in gpus}) or any(
        not (gpu.mig_path or gpu.uuid).startswith(uuids[gpu.index]) for gpu in gpus if gpu.uuid
    ):
        return gpus
    return [with_readings(gpu, uuid=gpu.uuid or uuids[gpu.index]) for gpu in gpus]


def _read_cards(indices: Sequence[int]) -> list[list[Gpu]]:
    """In a new session each card takes about 12 ms to answer, so slow cards are read at once."""
    cards: dict[int, list[Gpu]] = {}

    def read(index: int) -> None:
        cards[index] = _read_card(index)
        nvml.WATCHDOG.note_answer()

    started = time.monotonic()
    if indices:
        read(indices[0])
    threads = []
    # A card whose thread cannot be started is read below, with those that needed none.
    with contextlib.suppress(RuntimeError):
        for index in indices[1:] if time.monotonic() - started > _SLOW_CARD else ():
            thread = threading.Thread(target=read, args=(index,), daemon=True)
            thread.start()
            threads.append(thread)
    for thread in threads:
        thread.join()
    return [cards.get(index) or _read_card(index) for index in indices]


def _read_card(index: int) -> list[Gpu]:
    try:
        device = pynvml.nvmlDeviceGetHandleByIndex(index)
        identity = _identify(index, device)
        fault, keeps_number, has_had_errors = health.verdict(device)
        card = with_readings(
            identity,
            compute_mode=_COMPUTE_MODES.get(optional("nvmlDeviceGetComputeMode", device)),
            fault=fault,
            _keeps_number=bool(fault) and keeps_number,
            _has_had_errors=has_had_errors,
        )
        nvml.handles[card.uuid] = device
        if (optional("nvmlDeviceGetMigMode", device) or [0])[0]:
            fault = card.fault or NO_SLICES
            return _read_slices(device, card) or [
                with_readings(card, fault=fault, _keeps_number=False)
            ]
        load = optional("nvmlDeviceGetUtilizationRates", device)
        return [read_memory(device, with_readings(card, utilization=load and load.gpu))]
    except pynvml.NVMLError as error:
        card = _identities.get(index) or Gpu(index=index, uuid="", name="unknown")
        fault = _FAULTS.get(error.value, f"NVML reports: {error}")
        return [with_readings(card, fault=fault)]


def _identify(index: int, device: Any) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(device)
    if index not in _identities or _identities[index].uuid != uuid:
        capability = optional("nvmlDeviceGetCudaComputeCapability", device)
        pci = optional("nvmlDeviceGetPciInfo", device)
        # After a card is removed, the others have new indices.
        for moved in [old for old, card in list(_identities.items()) if card.uuid == uuid]:
            _identities.pop(moved, None)
        _identities[index] = Gpu(
            index=index,
            uuid=uuid,
            name=optional("nvmlDeviceGetName", device) or "unknown",
            compute_capability=capability and Capability(*capability),
            pci_bus_id=pci and pci.busId,
        )
    return _identities[index]


def _read_slices(parent: Any, card: Gpu) -> list[Gpu]:
    release = (nvml.driver_version() or "").partition(".")[0]
    solitary = not release.isdecimal() or int(release) < _FIRST_DRIVER_WITH_SEVERAL_SLICES
    slices = []
    # Handles go stale when the card is repartitioned, so they are fetched each time.
    for index in range(optional("nvmlDeviceGetMaxMigDeviceCount", parent) or 0):
        device = optional("nvmlDeviceGetMigDeviceHandleByIndex", parent, index)
        uuid = None if device is None else optional("nvmlDeviceGetUUID", device)
        if uuid is None:
            continue
        nvml.handles[uuid] = device
        gpu_instance = optional("nvmlDeviceGetGpuInstanceId", device)
        compute_instance = optional("nvmlDeviceGetComputeInstanceId", device)
        part = with_readings(
            card,
            uuid=uuid,
            name=optional("nvmlDeviceGetName", device) or f"{card.name} MIG",
            mig_index=index,
            mig_path=f"{card.uuid}/{gpu_instance}/{compute_instance}",
            solitary=solitary,
        )
        slices.append(read_memory(device, part))
    return slices
