"""The back end for AMD's GPUs. The kernel's files describe them, and ROCm's masks select them."""

import dataclasses
import errno
import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuselect._base import proc
from gpuselect._base.errors import Finding, Problem, fault, ok, warning
from gpuselect._base.messages import plural
from gpuselect._base.units import KIB
from gpuselect._devices import sysfs
from gpuselect._devices.backend import (
    Backend,
    Checks,
    Machine,
    Mps,
    Runtime,
    ask_frameworks,
    judge_mask,
    tell_frameworks,
)
from gpuselect._devices.gpu import Gpu, GpuProcess, name_gpus
from gpuselect._devices.locality import SysfsTopology
from gpuselect._devices.properties import Query, properties_of
from gpuselect._devices.watchdog import Watchdog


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
        def read_all() -> Machine:
            nodes = self._read_nodes()
            gpus = tuple(read_gpu(index, node) for index, node in enumerate(nodes))
            return Machine(gpus, AmdTopology(nodes), self)

        return self._watchdog.call(read_all, timeout)

    def read_again(self, gpu: Gpu) -> Gpu:
        node = self._node_of(gpu)
        return gpu if node is None else self._watchdog.poll(lambda: read_memory(gpu, node))

    def free_memory(self, gpu: Gpu) -> int | None:
        node = self._node_of(gpu)
        return None if node is None else self._watchdog.poll(lambda: read_free(gpu, node))

    def utilization(self, gpu: Gpu) -> int | None:
        node = self._node_of(gpu)
        return None if node is None else self._watchdog.poll(lambda: read_utilization(node))

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return visible_gpus(machine.gpus, environment)

    def narrowest_mask(self, machine: Machine, environment: Mapping[str, str]) -> str:
        return narrowest_mask(machine.gpus, environment)

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        return mask_variables(gpus, machine.gpus, ids, environment)

    def query(self) -> Query:
        gpus = self.read().gpus
        return Query(
            gpus=tuple(properties_of(gpu, _answers(self._nodes[gpu.uuid])) for gpu in gpus),
            # Only a driver that was installed apart from the kernel has a version of its own.
            driver_version=sysfs.read_text(sysfs.path("sys/module/amdgpu/version")) or None,
            note=None if gpus else str(self.why_no_gpu()),
        )

    def checks(self, source: Backend) -> Checks:
        return {
            "driver": lambda: check_driver(source.read()),
            "gpus": lambda: check_gpus(source.read()),
            "mask": lambda: check_mask(source.read()),
        }

    def _read_nodes(self) -> "list[Node]":
        nodes = read_nodes()
        self._nodes = {node.uuid: node for node in nodes}
        return nodes

    def _node_of(self, gpu: Gpu) -> "Node | None":
        if not self._nodes:
            self._read_nodes()
        return self._nodes.get(gpu.uuid)


# The nodes of KFD, the kernel's compute driver. A node is a CPU, a GPU or a partition of one.

KFD = "sys/class/kfd/kfd"
NODES = f"{KFD}/topology/nodes"
# ROCm passes over a GPU whose device file gives one of these. Any other error stops it altogether.
_HIDDEN = (errno.ENOENT, errno.EPERM)
# The modes in which a card is split into two, three, four or eight partitions.
_SPLIT_MODES = ("DPX", "TPX", "QPX", "CPX")


class Node(NamedTuple):
    number: int
    properties: dict[str, int]
    # The card's PCI address, and its folder in sysfs. All of its partitions share both.
    address: str
    card_folder: str
    # Its number among the card's partitions. None for a whole GPU.
    partition: int | None = None
    uuid: str = ""
    fault: str | None = None
    # The target that HSA_OVERRIDE_GFX_VERSION makes ROCm take it for.
    override: str | None = None

    @property
    def folder(self) -> str:
        return sysfs.path(f"{NODES}/{self.number}")

    def tables(self, kind: str) -> list[dict[str, int]]:
        """The properties of each of its "mem_banks" or "io_links"."""
        folder = f"{self.folder}/{kind}"
        return [sysfs.read_table(f"{folder}/{each}/properties") for each in sysfs.names_in(folder)]

    @property
    def gfx_target(self) -> str:
        """Such as gfx90a, which KFD writes as 90010. An unknown chip is gfx000, as in ROCm."""
        version = self.properties.get("gfx_target_version", 0)
        return _target(version // 10000, version // 100 % 100, version % 100)


def _target(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def _override(rocm_number: int) -> str | None:
    """`rocm_number` counts the nodes that ROCm can see, CPUs included."""
    name = "HSA_OVERRIDE_GFX_VERSION"
    text = os.environ.get(f"{name}_{rocm_number}", os.environ.get(name, ""))
    version = re.fullmatch(r"\s*(\d{1,2})\.(\d{1,3})\.(\d{1,3})", text)
    return _target(*map(int, version.groups())) if version else None


def read_nodes() -> list[Node]:
    """The GPUs that ROCm would find, in its order, which is not that of their PCI addresses."""
    nodes: list[Node] = []
    obstacle, cpus = None, 0
    for name in sysfs.names_in(sysfs.path(NODES)):
        # The properties of a GPU that this process's cgroup denies cannot be read.
        properties = sysfs.read_table(sysfs.path(f"{NODES}/{name}/properties"))
        if name.isdecimal() and properties.get("simd_count"):
            device_file = f"dev/dri/renderD{properties.get('drm_render_minor')}"
            error = open_error(device_file)
            if error not in _HIDDEN:
                obstacle = device_file if error else obstacle
                override = _override(cpus + len(nodes))
                nodes.append(_locate(int(name), properties)._replace(override=override))
        elif properties:
            cpus += 1
    if open_error("dev/kfd") not in (None, errno.ENOENT):
        obstacle = "dev/kfd"
    fault = f"forbidden: this process may not open /{obstacle}" if obstacle else None
    return [node._replace(fault=fault) for node in _name(_mark_partitions(nodes))]


def open_error(device_file: str) -> int | None:
    """The errno of opening a device file, or None if it opens."""
    path = sysfs.path(device_file)
    # A recorded machine has no dev/ at all. Really opening the file would wake a sleeping card.
    if os.access(path, os.R_OK | os.W_OK) or not os.path.isdir(sysfs.path("dev")):
        return None
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return error.errno
    return None


def _locate(number: int, properties: dict[str, int]) -> Node:
    location = properties.get("location_id", 0)
    slot = (
        f"{properties.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
    )
    function = location & 7
    by_render_file = sysfs.path(f"sys/class/drm/renderD{properties.get('drm_render_minor')}/device")
    # A partition has no PCI device of its own, and the function's bits hold its number instead.
    is_partition = function and not os.path.realpath(by_render_file).endswith(f"{slot}.{function}")
    address = f"{slot}.{0 if is_partition else function}"
    by_address = sysfs.path(f"sys/bus/pci/devices/{address}")
    is_card = os.path.exists(f"{by_render_file}/mem_info_vram_total")
    folder = by_address if os.path.isdir(by_address) and not is_card else by_render_file
    partition = location >> 28 or (function if is_partition else None)
    return Node(number, properties, address, folder, partition)


def _mark_partitions(nodes: list[Node]) -> list[Node]:
    """Number each card's partitions. By its location alone, the first looks like a whole GPU."""
    cards: dict[str, list[Node]] = {}
    for node in nodes:
        cards.setdefault(node.address, []).append(node)
    marked = []
    for parts in cards.values():
        folder = parts[0].card_folder
        mode = sysfs.read_text(f"{folder}/current_compute_partition")
        if len(parts) == 1 and parts[0].partition is None and mode not in _SPLIT_MODES:
            marked += parts
            continue
        numbers = [part.partition or 0 for part in parts]
        if len(set(numbers)) < len(parts):
            # Old kernels give all partitions one location.
            numbers = list(range(len(parts)))
        marked += [
            part._replace(partition=number, card_folder=folder)
            for part, number in zip(parts, numbers, strict=True)
        ]
    return sorted(marked, key=lambda node: node.number)


def _name(nodes: list[Node]) -> list[Node]:
    """Give each a UUID that is the same in every container, since claims are recorded by it."""
    ids = Counter((node.properties.get("unique_id"), node.partition) for node in nodes)
    named = []
    for node in nodes:
        unique_id = node.properties.get("unique_id")
        is_unique = unique_id and ids[unique_id, node.partition] == 1
        uuid = f"GPU-{unique_id:016x}" if is_unique else f"GPU-pci-{node.address}"
        suffix = "" if node.partition is None else f"-p{node.partition:x}"
        named.append(node._replace(uuid=uuid + suffix))
    return named


# Reading an AMD GPU's memory, load and processes from sysfs.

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
    return sum(bank.get("size_in_bytes", 0) for bank in node.tables("mem_banks"))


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


# How AMD's GPUs are wired: KFD lists their XGMI links, and the rest is as for any PCI device.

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
            self._links[gpu.uuid] = {
                link.get("node_to", -1): max(1, link.get("max_bandwidth", 0) // _ONE_LINK)
                for link in self._nodes[gpu.uuid].tables("io_links")
                if link.get("type") == _XGMI
            }
        return self._links[gpu.uuid]


# ROCm's masks, which stack.
#
# ROCR_VISIBLE_DEVICES acts first. HIP then chooses among what is left, counting from 0 again, by
# HIP_VISIBLE_DEVICES or, if that is not set, by CUDA_VISIBLE_DEVICES.

ROCR_MASK = "ROCR_VISIBLE_DEVICES"
HIP_MASK = "HIP_VISIBLE_DEVICES"
CUDA_MASK = "CUDA_VISIBLE_DEVICES"
# What ROCm shows as the UUID of a GPU that has none.
_NO_UUID = "GPU-XX"


def visible_gpus(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    outer = _inside_rocr_mask(gpus, environment)
    mask = environment.get(HIP_MASK, environment.get(CUDA_MASK))
    if mask is None:
        return outer
    visible = []
    for entry in mask.split(","):
        by_uuid = (gpu for gpu in outer if entry.startswith("GPU-") and entry in _rocm_uuid(gpu))
        by_index = (gpu for index, gpu in enumerate(outer) if entry == str(index))
        gpu = next(by_uuid, None) or next(by_index, None)
        # HIP stops at the first entry that it cannot resolve, and skips one that is repeated.
        if gpu is None:
            break
        if gpu not in visible:
            visible.append(gpu)
    return visible


def narrowest_mask(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> str:
    """The last of the stacked masks that hides a GPU."""
    outer = _inside_rocr_mask(gpus, environment)
    if len(visible_gpus(gpus, environment)) == len(outer) and ROCR_MASK in environment:
        return ROCR_MASK
    return CUDA_MASK if CUDA_MASK in environment and HIP_MASK not in environment else HIP_MASK


def mask_variables(
    chosen: Sequence[Gpu], gpus: Sequence[Gpu], ids: str | None, environment: Mapping[str, str]
) -> dict[str, str]:
    """ROCR_VISIBLE_DEVICES stays as it is, since Ray refuses to run where it is set alone."""
    outer = _inside_rocr_mask(gpus, environment)
    rocm_uuids = [_rocm_uuid(gpu) for gpu in outer]
    indices = {gpu.uuid: index for index, gpu in enumerate(outer)}
    names = [_rocm_uuid(gpu) for gpu in chosen]
    # A card's partitions can share one UUID, so only an index tells them apart.
    if ids != "uuid" or any(name == _NO_UUID or rocm_uuids.count(name) > 1 for name in names):
        names = [str(indices.get(gpu.uuid, -1)) for gpu in chosen]
    # Programs read either one, and vLLM refuses to run where the two differ.
    return dict.fromkeys((HIP_MASK, CUDA_MASK), ",".join(names))


def _inside_rocr_mask(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    mask = environment.get(ROCR_MASK)
    if mask is None:
        return list(gpus)
    visible: list[Gpu] = []
    for entry in (each.strip().upper() for each in mask.split(",")):
        if re.fullmatch(r"\+?[0-9]{1,9}", entry):
            named = [gpu for gpu in gpus if gpu.index == int(entry)]
        elif re.fullmatch(r"GPU-[0-9A-F]+", entry):
            named = [gpu for gpu in gpus if _rocm_uuid(gpu).upper().startswith(entry)]
        else:
            named = []
        # An entry that is unknown, ambiguous or repeated ends the list.
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    return visible


def _rocm_uuid(gpu: Gpu) -> str:
    """The UUID as ROCm knows it, without the partition's number that gpuselect adds."""
    match = re.match(r"GPU-[0-9a-f]{16}", gpu.uuid)
    return match[0] if match else _NO_UUID


# HIP in this process. gpuselect never loads it, and so goes by what it can see of it.


class HipRuntime(Runtime):
    """HIP reads the masks once, as it starts. This remembers what they were."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._masks: dict[str, str] | None = None
        self._has_started = False

    def masks(self, settle: bool = False) -> dict[str, str] | None:
        """The masks that are in force, or None while they can still be changed.

        A thread that is given an ordinal passes `settle`, since new masks would make it wrong.
        """
        if not self._has_started:
            names = self._backend.mask_names
            now = {name: os.environ[name] for name in names if name in os.environ}
            self._has_started = _has_kfd_open()
            self._masks = now if self._has_started or settle or self._masks == now else None
        return self._masks

    def has_started(self) -> bool:
        self.masks()
        return self._has_started

    def gpus(self, machine: Machine, start: bool = False) -> list[Gpu] | None:
        masks = self.masks(settle=start)
        return None if masks is None else self._backend.visible_gpus(machine, masks)

    def note_mask(self) -> None:
        self.masks()

    def current_ordinal(self) -> int | None:
        return ask_frameworks() if self.has_started() else None

    def ordinal_in_use(self, gpu: Gpu) -> int | None:
        seen = self.gpus(self._backend.read()) if self.has_started() else None
        return next((at for at, each in enumerate(seen or ()) if each.uuid == gpu.uuid), None)

    def remember_current(self) -> Callable[[], None]:
        ordinal = self.current_ordinal()
        return (lambda: None) if ordinal is None else functools.partial(tell_frameworks, ordinal)

    def set_current(self, ordinal: int) -> None:
        tell_frameworks(ordinal)


def _has_kfd_open() -> bool:
    """ROCm opens /dev/kfd as it starts, and keeps it open."""
    kfd = {"/dev/kfd", os.path.realpath(sysfs.path("dev/kfd"))}
    return not kfd.isdisjoint(proc.open_files("self").values())


# The properties of AMD's GPUs that KFD lists.


def _answers(node: Node) -> dict[str, Any]:
    """KFD's figures under their names in GpuProperties. A multiprocessor is a compute unit."""
    kfd = node.properties
    per_unit = kfd.get("simd_per_cu")
    return {
        "vendor": "AMD",
        "multiprocessors": kfd["simd_count"] // per_unit if per_unit else None,
        "clock_khz": kfd.get("max_engine_clk_fcompute", 0) * 1000 or None,
        "warp_size": kfd.get("wave_front_size"),
        "shared_memory_per_block": kfd.get("lds_size_in_kb", 0) * KIB or None,
    }


# What `gpuselect doctor` checks about AMD's driver, GPUs and masks.

_ACCESS = "join the group that owns it, usually render; in a container, add --device /dev/kfd"


def check_driver(machine: Machine) -> Iterator[Finding]:
    if not machine.gpus:
        yield fault(*machine.backend.why_no_gpu())
    elif error := open_error("dev/kfd"):
        yield fault(f"/dev/kfd cannot be opened ({os.strerror(error)})", _ACCESS)
    else:
        yield ok(f"AMD's driver amdgpu shows {plural(len(machine.gpus), 'GPU')}")


def check_gpus(machine: Machine) -> Iterator[Finding]:
    for reason in dict.fromkeys(gpu.fault for gpu in machine.gpus):
        names = name_gpus(gpu for gpu in machine.gpus if gpu.fault == reason)
        yield fault(f"GPU {names}: {reason}", _ACCESS) if reason else ok(f"GPU {names}: usable")
    if unmeasured := [gpu for gpu in machine.gpus if gpu.memory_free is None]:
        yield warning(
            f"GPU {name_gpus(unmeasured)}: its free memory is unknown, so jobs cannot share it",
            "in a container, mount the host's /sys and point GPUSELECT_SYSROOT at it",
        )


def check_mask(machine: Machine) -> Iterator[Finding]:
    masks = {
        name: os.environ[name] for name in (ROCR_MASK, HIP_MASK, CUDA_MASK) if name in os.environ
    }
    if not masks:
        yield ok(f"{ROCR_MASK}, {HIP_MASK} and {CUDA_MASK} are not set")
        return
    shown = " with ".join(f"{name}={mask!r}" for name, mask in masks.items())
    visible = visible_gpus(machine.gpus, masks)
    inner = next(masks[name] for name in (HIP_MASK, CUDA_MASK, ROCR_MASK) if name in masks)
    remedy = f"give indices like 0,2, and mind that the others count from 0 inside {ROCR_MASK}"
    yield judge_mask(inner, shown, visible, "ROCm", remedy)
    if masks.get(CUDA_MASK, inner) != inner:
        yield warning(f"{HIP_MASK} overrides {CUDA_MASK}, which differs", f"unset {CUDA_MASK}")
