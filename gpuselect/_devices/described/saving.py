"""Writing a GPU in the format that --machine reads."""

from typing import Any

from gpuselect._devices.described.file import SIZE_KEYS, TEXT_KEYS
from gpuselect._devices.gpu import PCIE_PATHS, Gpu, Machine
from gpuselect._units import format_ranges


def describe(gpu: Gpu) -> dict[str, Any]:
    keys = ("name", *SIZE_KEYS, "utilization", "compute_mode", "mig_index", *TEXT_KEYS)
    return {
        "index": gpu.index,
        "uuid": gpu.uuid or None,
        "compute_capability": gpu.compute_capability and str(gpu.compute_capability),
        **{key: getattr(gpu, key) for key in keys},
        "processes": None if gpu.processes is None else [each._asdict() for each in gpu.processes],
    }


def describe_wiring(gpu: Gpu, machine: Machine) -> dict[str, Any]:
    if gpu.fault:
        return {}
    peers = [peer for peer in machine.gpus if peer.index != gpu.index and not peer.fault]
    links = {str(peer.index): machine.topology.nvlinks(gpu, peer) for peer in peers}
    return {
        "cpus": format_ranges(machine.topology.cpus(gpu) or ()) or None,
        "nvlinks": {peer: count for peer, count in links.items() if count},
        "pcie": {
            str(peer.index): PCIE_PATHS[machine.topology.pcie_distance(gpu, peer)] for peer in peers
        },
    }
