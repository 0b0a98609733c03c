"""Reading an AMD GPU's memory, load and processes from sysfs."""

import dataclasses
import os
import re

from gpuselect._devices import sysfs
from gpuselect._devices.amd.nodes import KFD, Node
from gpuselect._devices.gpu import Gpu, GpuProcess

_MOST_VRAM_RATIO = 1.5
# Ryzen's GPUs. If the firmware sets much memory aside for one, its sizes look like a card's.
_INTEGRATED = re.compile(r"gfx(90[29c]|103[3567]|1103|115.)")


def read_utilization(node: Node) -> int | None:
    # The driver measures the load of the whole card only.
    is_whole = node.partition is None
    return sysfs.read_number(f"{node.card_folder}/gpu_busy_percent") if is_whole else None


def read_gpu(index: int, node: Node) -> Gpu:
    device_id = node.properties.get("device_id", 0)
    product = sysfs.read_text(f"{node.card_folder}/product_name")
    gpu = Gpu(
        index=index,
        uuid=node.uuid,
        name=product or f"AMD {node.gfx_target} (device {device_id:#06x})",
        gfx_target=node.override or node.gfx_target,
        _is_integrated=_is_integrated(node),
        pci_bus_id=node.address,
        utilization=read_utilization(node),
        fault=node.fault,
    )
    return read_memory(gpu, node)


def _is_integrated(node: Node) -> bool:
    """Only an integrated GPU has much more memory than its VRAM, as it counts the host's too."""
    vram = _card_figure(node, "vram_total")
    counts_host_memory = vram is not None and _read_size(node) >= _MOST_VRAM_RATIO * vram
    return counts_host_memory or bool(_INTEGRATED.fullmatch(node.gfx_target))


def read_memory(gpu: Gpu, node: Node) -> Gpu:
    """The GPU with fresh memory figures and processes."""
    vram, size = _card_figure(node, "vram_total"), _read_size(node)
    # A partition has only a part of the card's VRAM, and an integrated GPU has much more than it.
    is_vram = vram and node.partition is None and size < _MOST_VRAM_RATIO * vram
    total = (vram if is_vram else size) or None
    gpu = dataclasses.replace(gpu, memory_total=total, processes=_read_processes(node))
    return dataclasses.replace(gpu, memory_free=_free(gpu, node))


def read_free(gpu: Gpu, node: Node) -> int | None:
    """What `read_memory` would give as memory_free, from fewer files where that is possible."""
    is_simple = node.partition is None and gpu.memory_total
    return _free(gpu, node) if is_simple else read_memory(gpu, node).memory_free


def _free(gpu: Gpu, node: Node) -> int | None:
    total = gpu.memory_total
    if total is None:
        return None
    vram, used = _card_figure(node, "vram_total"), _card_figure(node, "vram_used")
    if used is not None and total > (vram or total):
        # An integrated GPU's VRAM is only what the firmware set aside. GTT is the host's memory.
        used += _card_figure(node, "gtt_used") or 0
    limits = [] if used is None else [max(total, vram or 0) - used]
    # The driver counts used memory for the whole card, so a partition's is that of its processes.
    if node.partition is not None and gpu.processes is not None:
        limits.append(total - sum(process.memory or 0 for process in gpu.processes))
    return max(0, min(total, *limits)) if limits else None


def _read_size(node: Node) -> int:
    folder = f"{node.folder}/mem_banks"
    banks = (sysfs.read_table(f"{folder}/{each}/properties") for each in sysfs.names_in(folder))
    return sum(bank.get("size_in_bytes", 0) for bank in banks)


def _card_figure(node: Node, name: str) -> int | None:
    return sysfs.read_number(f"{node.card_folder}/mem_info_{name}")


def _read_processes(node: Node) -> tuple[GpuProcess, ...] | None:
    gpu_id = sysfs.read_number(f"{node.folder}/gpu_id")
    folder = sysfs.path(f"{KFD}/proc")
    if gpu_id is None or not os.path.isdir(folder):
        return None
    processes = []
    for pid in filter(str.isdecimal, sysfs.names_in(folder)):
        memory = sysfs.read_number(f"{folder}/{pid}/vram_{gpu_id}")
        # A process has a vram_ file for every GPU that it can see, not only for those that it uses.
        if memory or _has_queue(f"{folder}/{pid}/queues", gpu_id):
            processes.append(GpuProcess(int(pid), memory))
    return tuple(processes)


def _has_queue(queues: str, gpu_id: int) -> bool:
    return any(
        sysfs.read_number(f"{queues}/{each}/gpuid") == gpu_id for each in sysfs.names_in(queues)
    )
