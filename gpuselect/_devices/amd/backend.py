"""The back end for AMD's GPUs. Slow imports wait until a method needs them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpuselect._devices.amd.runtime import HipRuntime
from gpuselect._devices.backend import Backend, Checks, Mps
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._devices.watchdog import Watchdog
from gpuselect._errors import Problem

if TYPE_CHECKING:
    from gpuselect._devices.amd.nodes import Node
    from gpuselect._devices.properties import Query


class AmdBackend(Backend):
    name = "amd"
    mask_names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

    mps = Mps("MPS is a part of CUDA, and the backend is amd")

    def __init__(self) -> None:
        self.runtime = HipRuntime(self)
        self._watchdog = Watchdog("AMD", "rocm-smi")
        # By UUID, as of the last time that all were read.
        self._nodes: dict[str, Node] = {}

    def is_present(self) -> bool:
        return bool(self._read_nodes())

    def can_use(self, gpu: Gpu) -> bool:
        return gpu.gfx_target is not None

    def why_no_gpu(self) -> Problem:
        return Problem(
            "no GPU was found through AMD's driver",
            "check that amdgpu is loaded, and start a container with --device /dev/kfd --device "
            "/dev/dri",
        )

    def read(self, timeout: float | None = None) -> Machine:
        from gpuselect._devices.amd.readings import read_gpu
        from gpuselect._devices.amd.topology import AmdTopology

        def read_all() -> Machine:
            nodes = self._read_nodes()
            gpus = tuple(read_gpu(index, node) for index, node in enumerate(nodes))
            return Machine(gpus, AmdTopology(nodes), self)

        return self._watchdog.call(read_all, timeout)

    def read_again(self, gpu: Gpu) -> Gpu:
        from gpuselect._devices.amd.readings import read_memory

        node = self._node_of(gpu)
        return gpu if node is None else self._watchdog.poll(lambda: read_memory(gpu, node))

    def free_memory(self, gpu: Gpu) -> int | None:
        from gpuselect._devices.amd.readings import read_free

        node = self._node_of(gpu)
        return None if node is None else self._watchdog.poll(lambda: read_free(gpu, node))

    def utilization(self, gpu: Gpu) -> int | None:
        from gpuselect._devices.amd.readings import read_utilization

        node = self._node_of(gpu)
        return None if node is None else self._watchdog.poll(lambda: read_utilization(node))

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        from gpuselect._devices.amd.mask import visible_gpus

        return visible_gpus(machine.gpus, environment)

    def narrowest_mask(self, machine: Machine, environment: Mapping[str, str]) -> str:
        from gpuselect._devices.amd.mask import narrowest_mask

        return narrowest_mask(machine.gpus, environment)

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        from gpuselect._devices.amd.mask import mask_variables

        return mask_variables(gpus, machine.gpus, ids, environment)

    def query(self) -> "Query":
        from gpuselect._devices.amd.query import query

        return query(self.read().gpus, self._nodes, str(self.why_no_gpu()))

    def checks(self, source: Backend) -> Checks:
        from gpuselect._devices.amd import checks

        return {
            "driver": lambda: checks.check_driver(source.read()),
            "gpus": lambda: checks.check_gpus(source.read()),
            "mask": lambda: checks.check_mask(source.read()),
        }

    def _read_nodes(self) -> "list[Node]":
        from gpuselect._devices.amd.nodes import read_nodes

        nodes = read_nodes()
        self._nodes = {node.uuid: node for node in nodes}
        return nodes

    def _node_of(self, gpu: Gpu) -> "Node | None":
        if not self._nodes:
            self._read_nodes()
        return self._nodes.get(gpu.uuid)
