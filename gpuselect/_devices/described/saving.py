"""Writing a GPU in the format that --machine reads."""

from typing import Any

from gpuselect._devices.described.file import FLAG_KEYS, SIZE_KEYS, TEXT_KEYS, ZERO_BY_DEFAULT_KEYS
from gpuselect._devices.gpu import PCIE_PATHS, Gpu, Machine
from gpuselect._units import format_ranges

_KEYS = (
    "name",
    "utilization",
    "compute_mode",
    "mig_index",
    *SIZE_KEYS,
    *TEXT_KEYS,
    *ZERO_BY_DEFAULT_KEYS,
    *FLAG_KEYS,
)


def describe(gpu: Gpu) -> dict[str, Any]:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid or None,
        "compute_capability": gpu.compute_capability and str(gpu.compute_capability),
        **{key: getattr(gpu, key) for key in _KEYS},
        "processes": None if gpu.processes is None else [each._asdict() for each in gpu.processes],
    }


def describe_wiring(gpu: Gpu, machine: Machine) -> dict[str, Any]:
    if gpu.fault:
        return {}
    peers = [peer for peer in machine.gpus if peer.index != gpu.index and not peer.fault]
    links = {str(peer.index): machine.topology.nvlinks(gpu, peer) for peer in peers}
    return {
        "cpus": format_ranges(machine.topology.cpus(gpu) or ()) or None,
        "numa_nodes": list(machine.topology.numa_nodes(gpu)) or None,
        "nics": list(machine.topology.nics(gpu)) or None,
        "nvlinks": {peer: count for peer, count in links.items() if count},
        "pcie": {
            str(peer.index): PCIE_PATHS[machine.topology.pcie_distance(gpu, peer)] for peer in peers
        },
    }
