"""The back end for AMD's GPUs. Slow imports wait until a method needs them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuselect._devices.backend import Backend, Checks
from gpuselect._devices.frameworks import ask_frameworks, tell_frameworks
from gpuselect._devices.gpu import Gpu, Machine

if TYPE_CHECKING:
    from gpuselect._devices.amd.nodes import Node
    from gpuselect._devices.amd.runtime import HipRuntime
    from gpuselect._devices.properties import Query
    from gpuselect._devices.watchdog import Watchdog


class AmdBackend(Backend):
    name = "amd"
    mask_names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

    def __init__(self) -> None:
        # By UUID, as of the last time that all were read.
        self._nodes: dict[str, Node] = {}

    def is_present(self) -> bool:
        return bool(self._read_nodes())

    def can_use(self, gpu: Gpu) -> bool:
        return gpu.gfx_target is not None

    def no_gpu_message(self) -> str:
        return (
            "no GPU was found through AMD's driver; check that amdgpu is loaded, and start a "
            "container with --device /dev/kfd --device /dev/dri"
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

    def runtime_has_started(self) -> bool:
        return self._runtime.has_started()

    def runtime_gpus(self, machine: Machine, start: bool = False) -> list[Gpu] | None:
        masks = self._runtime.masks(settle=start)
        return None if masks is None else self.visible_gpus(machine, masks)

    def note_mask(self) -> None:
        self._runtime.masks()

    def current_ordinal(self) -> int | None:
        return ask_frameworks() if self.runtime_has_started() else None

    def ordinal_in_use(self, gpu: Gpu) -> int | None:
        seen = self.runtime_gpus(self.read()) if self.runtime_has_started() else None
        return next((at for at, each in enumerate(seen or ()) if each.uuid == gpu.uuid), None)

    def remember_current(self) -> Callable[[], None]:
        ordinal = self.current_ordinal()
        return (lambda: None) if ordinal is None else functools.partial(tell_frameworks, ordinal)

    def set_current(self, ordinal: int) -> None:
        tell_frameworks(ordinal)

    def query(self) -> "Query":
        from gpuselect._devices.amd.query import query

        return query(self.read().gpus, self._nodes, self.no_gpu_message())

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

    @functools.cached_property
    def _watchdog(self) -> "Watchdog":
        from gpuselect._devices.watchdog import Watchdog

        return Watchdog("AMD", "rocm-smi")

    @functools.cached_property
    def _runtime(self) -> "HipRuntime":
        from gpuselect._devices.amd.runtime import HipRuntime

        return HipRuntime(self.mask_names)
