"""The nodes of KFD, the kernel's compute driver. A node is a CPU, a GPU or a partition of one."""

import errno
import os
import re
from collections import Counter
from typing import NamedTuple

from gpuselect._devices import sysfs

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
