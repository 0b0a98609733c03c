"""How AMD's GPUs are wired: KFD lists their XGMI links, and the rest is as for any PCI device."""

from collections.abc import Sequence

from gpuselect._devices import sysfs
from gpuselect._devices.amd.nodes import Node
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.locality import SysfsTopology

_XGMI = 11
# KFD lists the links between two GPUs as one, with their bandwidths added up. In MB/s.
_ONE_LINK = 50_000


class AmdTopology(SysfsTopology):
    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = {node.uuid: node for node in nodes}
        self._links: dict[str, dict[int, int]] = {}

    def nvlinks(self, a: Gpu, b: Gpu) -> int:
        if a.uuid not in self._nodes or b.uuid not in self._nodes:
            return 0
        return max(
            self._links_of(x).get(self._nodes[y.uuid].number, 0) for x, y in ((a, b), (b, a))
        )

    def device_folder(self, gpu: Gpu) -> str | None:
        node = self._nodes.get(gpu.uuid)
        return node.card_folder if node else super().device_folder(gpu)

    def _links_of(self, gpu: Gpu) -> dict[int, int]:
        """The number of direct links to each node."""
        if gpu.uuid not in self._links:
            folder = f"{self._nodes[gpu.uuid].folder}/io_links"
            links = (
                sysfs.read_table(f"{folder}/{each}/properties") for each in sysfs.names_in(folder)
            )
            self._links[gpu.uuid] = {
                link.get("node_to", -1): max(1, link.get("max_bandwidth", 0) // _ONE_LINK)
                for link in links
                if link.get("type") == _XGMI
            }
        return self._links[gpu.uuid]
