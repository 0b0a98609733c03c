"""Reading NVIDIA's cards and their MIG slices as Gpus. Call these inside a call of the watchdog."""

import contextlib
import re
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

from gpuselect._base import proc
from gpuselect._base.errors import DriverError
from gpuselect._base.units import GIB, KIB
from gpuselect._devices import sysfs
from gpuselect._devices.gpu import (
    FORBIDDEN,
    NO_SLICES,
    Capability,
    ComputeMode,
    Gpu,
    GpuProcess,
    capacity,
    is_integrated,
    with_readings,
)
from gpuselect._devices.nvidia import mps, nvml
from gpuselect._devices.nvidia.nvml import optional, pynvml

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
        return any(device is not None and any(nvml.faults(device)) for device in devices)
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
        card = nvml.with_health(device, _identify(index, device))
        mode = optional("nvmlDeviceGetComputeMode", device)
        card = with_readings(card, compute_mode=_COMPUTE_MODES.get(mode))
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


# Reading a GPU's memory and processes, also where NVML's own figures mislead.

# The GPU memory of these superchips is a NUMA node, which Linux manages as it does the host's.
_SUPERCHIP = re.compile(r"\bG[HB][23]00\b")
_INTEGRATED = re.compile(r"\b(GB10|Orin|Thor|Tegra)\b")
# An MPS server that holds more than this is being credited with its clients' memory.
_LARGEST_MPS_SERVER = GIB
_MOST_REMEMBERED = 4096

# Processes that were found not to be an MPS server, so that each is looked up only once.
_ordinary_pids: set[int] = set()


def read_memory(device: Any, gpu: Gpu) -> Gpu:
    """The GPU with fresh memory figures and processes. Raises NVMLError if it is dead."""
    processes, clients = _read_processes(device)
    memory = optional("nvmlDeviceGetMemoryInfo", device, pynvml.nvmlMemory_v2)
    memory = memory or optional("nvmlDeviceGetMemoryInfo", device)
    has_figures = memory is not None and memory.total > 0
    gpu = with_readings(
        gpu,
        processes=processes,
        memory_total=memory.total if has_figures else None,
        memory_free=memory.free if has_figures else None,
        memory_reserved=getattr(memory, "reserved", None) if has_figures else None,
        memory_overhead=0,
        memory_leftover=0,
    )
    gpu = _with_mps(gpu, clients)
    if not has_figures and _shares_host_memory(gpu):
        return _with_host_memory(gpu)
    return _with_leftover(device, gpu) if _SUPERCHIP.search(gpu.name) else gpu


def read_free(gpu: Gpu) -> int | None:
    """What `read_memory` would give as memory_free, at the cost of one call."""
    memory = nvml.ask(gpu.uuid, "nvmlDeviceGetMemoryInfo")
    if memory is not None and memory.total:
        return int(memory.free)
    return _with_host_memory(gpu).memory_free if _shares_host_memory(gpu) else None


def _read_processes(device: Any) -> tuple[tuple[GpuProcess, ...] | None, set[int]]:
    """Every process once, though it may be in several lists, and the PIDs of MPS clients."""
    computing = optional("nvmlDeviceGetComputeRunningProcesses", device)
    if computing is None:
        return None, set()
    clients = optional("nvmlDeviceGetMPSComputeRunningProcesses", device) or ()
    drawing = optional("nvmlDeviceGetGraphicsRunningProcesses", device) or ()
    processes = [GpuProcess(each.pid, each.usedGpuMemory) for each in computing]
    for client in clients:
        # The ordinary list may name a client without its memory.
        processes = [each for each in processes if each.pid != client.pid or each.memory]
        if all(each.pid != client.pid for each in processes):
            processes.append(GpuProcess(client.pid, client.usedGpuMemory))
    pids = {process.pid for process in processes}
    processes += [
        GpuProcess(each.pid, each.usedGpuMemory, True) for each in drawing if each.pid not in pids
    ]
    return tuple(processes), {each.pid for each in clients}


def _is_mps_server(pid: int) -> bool:
    if pid in _ordinary_pids:
        return False
    # NVML names a process by its first argument, which may be a path.
    names = (proc.program_name(pid), optional("nvmlSystemGetProcessName", pid))
    if any(mps.is_server_name(name or proc.read(pid, "cmdline")) for name in names):
        return True
    if len(_ordinary_pids) >= _MOST_REMEMBERED:
        _ordinary_pids.clear()
    _ordinary_pids.add(pid)
    return False


def _with_mps(gpu: Gpu, clients: set[int]) -> Gpu:
    """An MPS server that would serve the caller is part of the system, and no competitor."""
    computing = (each for each in gpu.processes or () if not each.graphics)
    groups = {each: mps.group_of_server(each.pid) for each in computing if _is_mps_server(each.pid)}
    # A private server stays among the processes, since its memory counts as that of its claims.
    private = tuple((each.pid, group) for each, group in groups.items() if group)
    gpu = with_readings(gpu, _mps_clients=frozenset(clients), _private_servers=private)
    server = next((each for each, group in groups.items() if not group), None)
    if server is None:
        # The control daemon starts a server for its first client. In a container it is not seen.
        return with_readings(gpu, mps=bool(clients and not private) or mps.has_daemon())
    if not mps.would_serve_us(server.pid, has_clients=bool(clients)):
        return with_readings(gpu, mps=False)
    others = tuple(each for each in gpu.processes or () if each is not server)
    gpu = with_readings(gpu, mps=True, processes=others)
    # Some drivers count the clients' memory in the server's figure too.
    own = server.memory or 0
    of_clients = sum(each.memory or 0 for each in others if each.pid in clients)
    own = min(own - of_clients if own >= of_clients else own, _unlisted_memory(gpu))
    if own > _LARGEST_MPS_SERVER:
        return with_readings(gpu, processes=(server._replace(memory=own), *others))
    return with_readings(gpu, memory_overhead=own)


def _shares_host_memory(gpu: Gpu) -> bool:
    return is_integrated(gpu.compute_capability) or bool(_INTEGRATED.search(gpu.name))


def _with_host_memory(gpu: Gpu) -> Gpu:
    """An integrated GPU has no memory but the host's, of which other programs hold some."""
    host = sysfs.read_table("/proc/meminfo")
    if "MemAvailable" not in host:
        return gpu
    total, free = host["MemTotal"] * KIB, host["MemAvailable"] * KIB
    gpu = with_readings(gpu, memory_total=total, memory_free=free, memory_reserved=0)
    return with_readings(gpu, memory_overhead=_unlisted_memory(gpu))


def _with_leftover(device: Any, gpu: Gpu) -> Gpu:
    """Linux keeps a superchip's pages after their process has ended, until someone needs them."""
    if gpu.processes is None or any(each.memory is None for each in gpu.processes):
        return gpu
    if not gpu.processes:
        # Work with no process behind it comes from another container, whose memory this is.
        load = optional("nvmlDeviceGetUtilizationRates", device)
        if load and load.gpu:
            return gpu
    return with_readings(gpu, memory_leftover=_unlisted_memory(gpu))


def _unlisted_memory(gpu: Gpu) -> int:
    """Memory in use that is neither the system's nor that of a listed process."""
    listed = sum(each.memory or 0 for each in gpu.processes or () if not each.graphics)
    return max(0, (capacity(gpu) or 0) - (gpu.memory_free or 0) - listed)
