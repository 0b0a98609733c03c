"""How NVIDIA's GPUs are wired. NVML is slow to answer, so each answer is read once, on demand."""

import functools
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from gpuselect._devices.gpu import FARTHEST, Gpu, Topology
from gpuselect._devices.nvidia import nvml

T = TypeVar("T")

_SWITCH = "NVSwitch"
_REMOTE_IS_SWITCH = 2
_SWITCH_LINKS_FIELD = 147
_MOST_LINKS = 36


# By UUID, what the driver has answered so far. Wiring does not change while a process runs.
_peers: dict[str, Counter[str]] = {}
_distances: dict[frozenset[str], int] = {}
_cpus: dict[str, frozenset[int] | None] = {}


class NvmlTopology:
    def __init__(self, timeout: float | None) -> None:
        """`timeout` is that of the reading which this belongs to, and covers its questions too."""
        self._deadline = None if timeout is None else time.monotonic() + timeout

    def nvlinks(self, a: Gpu, b: Gpu) -> int:
        for gpu in (a, b):
            if gpu.uuid not in _peers:
                _peers[gpu.uuid] = self._ask(functools.partial(_read_peers, gpu))
        from_a, from_b = _peers[a.uuid], _peers[b.uuid]
        return from_a[(b.pci_bus_id or "").lower()] + min(from_a[_SWITCH], from_b[_SWITCH])

    def pcie_distance(self, a: Gpu, b: Gpu) -> int:
        pair = frozenset((a.uuid, b.uuid))
        if pair not in _distances:
            _distances[pair] = self._ask(lambda: _read_distance(a, b))
        return _distances[pair]

    def cpus(self, gpu: Gpu) -> frozenset[int] | None:
        if gpu.uuid not in _cpus:
            _cpus[gpu.uuid] = self._ask(lambda: _read_cpus(gpu)) or self._sysfs.cpus(gpu)
        return _cpus[gpu.uuid]

    def numa_nodes(self, gpu: Gpu) -> tuple[int, ...]:
        return self._sysfs.numa_nodes(gpu)

    def nics(self, gpu: Gpu) -> tuple[str, ...]:
        return self._sysfs.nics(gpu)

    def _ask(self, question: Callable[[], T]) -> T:
        left = None if self._deadline is None else self._deadline - time.monotonic()
        return nvml.WATCHDOG.call(question, left)

    @functools.cached_property
    def _sysfs(self) -> Topology:
        # Most claims never ask, and need not pay for the import.
        from gpuselect._devices.locality import SysfsTopology

        return SysfsTopology()


def _read_peers(gpu: Gpu) -> Counter[str]:
    """How many NVLinks lead to each PCI address, or to the switch."""
    peers: Counter[str] = Counter()
    if gpu.mig_index is not None:
        return peers
    # One call answers for a whole NVSwitch node; walking the links takes dozens.
    fields = nvml.ask(gpu.uuid, "nvmlDeviceGetFieldValues", [_SWITCH_LINKS_FIELD])
    if fields and not fields[0].nvmlReturn and fields[0].value.uiVal:
        return Counter({_SWITCH: fields[0].value.uiVal})
    for link in range(_MOST_LINKS):
        if not nvml.ask(gpu.uuid, "nvmlDeviceGetNvLinkState", link):
            continue
        if nvml.ask(gpu.uuid, "nvmlDeviceGetNvLinkRemoteDeviceType", link) == _REMOTE_IS_SWITCH:
            peers[_SWITCH] += 1
        elif remote := nvml.ask(gpu.uuid, "nvmlDeviceGetNvLinkRemotePciInfo", link):
            peers[remote.busId.lower()] += 1
    return peers


def _read_distance(a: Gpu, b: Gpu) -> int:
    if a.index == b.index:
        return 0
    other = nvml.handle(b.uuid)
    level = (
        None if other is None else nvml.ask(a.uuid, "nvmlDeviceGetTopologyCommonAncestor", other)
    )
    return FARTHEST if level is None else min(int(level) // 10, FARTHEST)


def _read_cpus(gpu: Gpu) -> frozenset[int] | None:
    # A container may count fewer CPUs than the machine has, so there is room for 1024 at least.
    word_count = max(16, os.sysconf("SC_NPROCESSORS_CONF") // 64 + 1)
    words = nvml.ask(gpu.uuid, "nvmlDeviceGetCpuAffinity", word_count) or ()
    cpus = (64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1)
    return frozenset(cpus) or None
