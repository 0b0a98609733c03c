"""What sysfs says is near a GPU: other GPUs, CPUs, NUMA nodes and network cards."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuselect._base.errors import UsageError
from gpuselect._base.units import parse_ranges
from gpuselect._devices import sysfs
from gpuselect._devices.gpu import FARTHEST, PCIE_PATHS, Gpu

_NODES = "sys/devices/system/node"
# The kernel's distances between NUMA nodes are at most 255.
_UNKNOWN_DISTANCE = 256


class _Slot(NamedTuple):
    """Where a PCI device is plugged in."""

    # The host bridge, such as "pci0000:00", then each bridge below it, then the device.
    path: tuple[str, ...]
    numa_node: int | None

    def shared_depth(self, other: "_Slot") -> int:
        """0 under different host bridges, 1 under the same one, and more behind one switch."""
        same = (ours == theirs for ours, theirs in zip(self.path, other.path, strict=False))
        return sum(itertools.takewhile(bool, same))


class _Nic(NamedTuple):
    name: str
    place: _Slot
    gigabits: float = 0


class SysfsTopology:
    """The topology of any PCI devices. Back ends add the links that only their driver knows."""

    def nvlinks(self, a: Gpu, b: Gpu) -> int:
        return 0

    def pcie_distance(self, a: Gpu, b: Gpu) -> int:
        if a.index == b.index or (a.pci_bus_id and a.pci_bus_id == b.pci_bus_id):
            return 0
        first, second = _place(self.device_folder(a)), _place(self.device_folder(b))
        depth = first.shared_depth(second)
        if depth > 1:
            # Below a switch come only its port and the device, unless there is another switch.
            one_switch = max(len(first.path), len(second.path)) - depth <= 2
            return PCIE_PATHS.index("PIX" if one_switch else "PXB")
        if depth == 1:
            return PCIE_PATHS.index("PHB")
        same_node = first.numa_node is not None and first.numa_node == second.numa_node
        return PCIE_PATHS.index("NODE") if same_node else FARTHEST

    def cpus(self, gpu: Gpu) -> frozenset[int] | None:
        folder = self.device_folder(gpu)
        if folder is None:
            return None
        node = sysfs.read_number(f"{folder}/numa_node")
        return _read_cpus(f"{folder}/local_cpulist") or _cpus_of_node(node) or None

    def numa_nodes(self, gpu: Gpu) -> tuple[int, ...]:
        node = _place(self.device_folder(gpu)).numa_node
        if node is not None:
            return (node,)
        cpus = self.cpus(gpu) or frozenset()
        nodes = {node: own for node in _online_nodes() if (own := _cpus_of_node(node))}
        near = tuple(node for node, own in nodes.items() if own & cpus)
        # Firmware that knows nothing gives a device every CPU.
        return near if len(near) < len(nodes) else ()

    def nics(self, gpu: Gpu) -> tuple[str, ...]:
        nodes = self.numa_nodes(gpu)
        place = _place(self.device_folder(gpu))
        distances = _distances_from(nodes[0]) if nodes else {}

        def remoteness(nic: _Nic) -> tuple[int, int]:
            node = nic.place.numa_node
            distance = 0 if node in nodes else distances.get(node, _UNKNOWN_DISTANCE)
            return -place.shared_depth(nic.place), distance

        ranked = {nic: remoteness(nic) for nic in (*_infiniband_ports(), *_slingshot_cards())}
        best = min(ranked.values(), default=(0, 0))
        nearest = [nic for nic in ranked if ranked[nic] == best]
        # A virtual machine often puts every device on one bus, and in no NUMA node.
        has_nodes = nodes and any(nic.place.numa_node is not None for nic in nearest)
        if len(nearest) == len(ranked) and -best[0] <= 1 and not has_nodes:
            return ()
        # A slower card beside a faster one is usually for storage or management.
        fastest = max(nic.gigabits for nic in nearest)
        return tuple(nic.name for nic in nearest if nic.gigabits == fastest)

    def device_folder(self, gpu: Gpu) -> str | None:
        if gpu.pci_bus_id is None:
            return None
        return sysfs.path(f"sys/bus/pci/devices/{sysfs.pci_address(gpu.pci_bus_id)}")


def _place(folder: str | None) -> _Slot:
    if folder is None:
        return _Slot((), None)
    below_host = re.search(r"/(pci[0-9a-f]{4,}:[0-9a-f]{2}/.*)", os.path.realpath(folder))
    path = tuple(below_host[1].split("/")) if below_host else ()
    return _Slot(path, sysfs.read_number(f"{folder}/numa_node"))


def _read_cpus(file: str) -> frozenset[int]:
    try:
        return frozenset(parse_ranges(sysfs.read_text(file)))
    except UsageError:
        return frozenset()


def _online_nodes() -> list[int]:
    names = sysfs.names_in(sysfs.path(_NODES))
    return [int(name[4:]) for name in names if re.fullmatch(r"node[0-9]+", name)]


def _cpus_of_node(node: int | None) -> frozenset[int]:
    return frozenset() if node is None else _read_cpus(sysfs.path(f"{_NODES}/node{node}/cpulist"))


def _distances_from(node: int) -> dict[int | None, int]:
    row = re.findall(r"[0-9]{1,3}", sysfs.read_text(sysfs.path(f"{_NODES}/node{node}/distance")))
    return dict(zip(_online_nodes(), map(int, row), strict=False))


def _infiniband_ports() -> Iterator[_Nic]:
    """The active ports of InfiniBand and RoCE cards, named as UCX names them."""
    cards = sysfs.path("sys/class/infiniband")
    for card in sysfs.names_in(cards):
        for port in sysfs.names_in(f"{cards}/{card}/ports"):
            folder = f"{cards}/{card}/ports/{port}"
            if "ACTIVE" in sysfs.read_text(f"{folder}/state").split():
                rate = re.match(r"[0-9]+(\.[0-9]+)?", sysfs.read_text(f"{folder}/rate"))
                place = _place(f"{cards}/{card}/device")
                yield _Nic(f"{card}:{port}", place, float(rate[0]) if rate else 0)


def _slingshot_cards() -> Iterator[_Nic]:
    cards = sysfs.path("sys/class/cxi")
    for card in sysfs.names_in(cards):
        device = f"{cards}/{card}/device"
        interfaces = sysfs.names_in(f"{device}/net")
        if {sysfs.read_text(f"{device}/net/{name}/operstate") for name in interfaces} != {"down"}:
            yield _Nic(card, _place(device))
