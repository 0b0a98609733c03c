"""Machines as data. `gpuselect status --json` writes the format that --machine reads."""

import functools
import json
import os
import re
from typing import Any, NamedTuple, get_args

from gpuselect._devices.gpu import (
    FARTHEST,
    PCIE_PATHS,
    ComputeMode,
    Gpu,
    GpuProcess,
    Topology,
    parse_capability,
)
from gpuselect._errors import UsageError
from gpuselect._units import MIB, parse_bytes, parse_ranges

_BUNDLED = os.path.join(os.path.dirname(__file__), "machines")
_LARGEST_FILE = 4 * MIB
_MOST_GPUS = 256
_LARGEST_NUMBER = 2**60
_LARGEST_INDEX = 1023
_LONGEST_TEXT = 500
_LONGEST_LIST = 1024
_NAME = r"(?a)[\w/:.-]{1,80}"

# The fields of a Gpu that are saved under their own names, by how they are read back.
TEXT_KEYS = ("pci_bus_id", "mig_path", "opencl_id", "fault", "gfx_target")
FLAG_KEYS = ("mps", "solitary")
ZERO_BY_DEFAULT_KEYS = ("memory_overhead", "memory_leftover")
SIZE_KEYS = ("memory_total", "memory_free", "memory_reserved")


class _Wiring(NamedTuple):
    """One GPU's place in the machine. Peers are named by index."""

    nvlinks: dict[int, int]
    distances: dict[int, int]
    # Kept as text, since a few bytes of ranges can stand for thousands of CPUs.
    cpus: str
    numa_nodes: tuple[int, ...]
    nics: tuple[str, ...]


class _DescribedTopology(NamedTuple):
    wiring: dict[str, _Wiring]

    def nvlinks(self, a: Gpu, b: Gpu) -> int:
        return max(self.wiring[x.uuid].nvlinks.get(y.index, 0) for x, y in ((a, b), (b, a)))

    def pcie_distance(self, a: Gpu, b: Gpu) -> int:
        if a.index == b.index:
            return 0
        return min(
            self.wiring[x.uuid].distances.get(y.index, FARTHEST) for x, y in ((a, b), (b, a))
        )

    def cpus(self, gpu: Gpu) -> frozenset[int] | None:
        cpus = self.wiring[gpu.uuid].cpus
        return frozenset(parse_ranges(cpus)) if cpus else None

    def numa_nodes(self, gpu: Gpu) -> tuple[int, ...]:
        return self.wiring[gpu.uuid].numa_nodes

    def nics(self, gpu: Gpu) -> tuple[str, ...]:
        return self.wiring[gpu.uuid].nics


class Description(NamedTuple):
    gpus: tuple[Gpu, ...]
    topology: Topology


def bundled_names() -> list[str]:
    return sorted(name.removesuffix(".json") for name in os.listdir(_BUNDLED))


def resolve_description(name: str) -> str:
    """A bundled machine's name, or a path that stays right in another directory."""
    return name.lower() if name.lower() in bundled_names() else os.path.abspath(name)


def load_description(name: str) -> Description:
    resolved = resolve_description(name)
    path = resolved if os.path.isabs(resolved) else os.path.join(_BUNDLED, f"{resolved}.json")
    try:
        stat = os.stat(path)
        return _load(path, (stat.st_ino, stat.st_mtime_ns, stat.st_size))
    except OSError as error:
        raise UsageError(
            f"cannot read the machine {name!r}: {error.strerror}",
            "give a file saved from `gpuselect status --json`, or one of "
            f"{', '.join(bundled_names())}",
        ) from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{name} is not a machine description: {error!s:.300}",
            "save one with `gpuselect status --json`",
        ) from None


@functools.lru_cache(maxsize=4)
def _load(path: str, _version: tuple[int, ...]) -> Description:
    with open(path, "rb") as file:
        content = file.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise ValueError("it is over 4 MiB")
    document = json.loads(content)
    entries = document.get("gpus") if isinstance(document, dict) else None
    if not isinstance(entries, list) or len(entries) > _MOST_GPUS:
        raise ValueError(f'it needs a list "gpus" of at most {_MOST_GPUS}')
    gpus, wiring = [], {}
    for position, entry in enumerate(entries):
        try:
            gpu = _parse_gpu(entry, position)
            if gpu.uuid and gpu.uuid in wiring:
                raise ValueError(f"the uuid {gpu.uuid} appears twice")
            wiring[gpu.uuid] = _parse_wiring(entry)
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f'in entry {position} of "gpus", {error}') from None
        gpus.append(gpu)
    gpus.sort(key=lambda gpu: (gpu.index, gpu.mig_index or 0))
    if len({(gpu.index, gpu.mig_index) for gpu in gpus}) < len(gpus):
        raise ValueError("two GPUs have the same index")
    return Description(tuple(gpus), _DescribedTopology(wiring))


def _whole_number(entry: dict[str, Any], key: str, most: int = _LARGEST_NUMBER) -> int | None:
    value = entry.get(key)
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        number = parse_bytes(value)
    except UsageError:
        number = -1
    if not 0 <= number <= most:
        raise ValueError(f"{key} is {value!r:.40}, not a whole number from 0 to {most}")
    return number


def _text(entry: dict[str, Any], key: str) -> str | None:
    text = " ".join(str(entry.get(key) or "").split())
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"{key} is over {_LONGEST_TEXT} characters")
    # JSON can hold half of a surrogate pair, which no output can encode.
    return text.encode(errors="replace").decode() or None


def _list(entry: dict[str, Any], key: str) -> list[Any]:
    items = entry.get(key) or []
    if not isinstance(items, list) or len(items) > _LONGEST_LIST:
        raise ValueError(f"{key} is not a list of at most {_LONGEST_LIST} entries")
    return items


def _parse_gpu(entry: object, position: int) -> Gpu:
    if not isinstance(entry, dict):
        raise ValueError("the entry is not an object")
    uuid = str(entry.get("uuid") or "").strip()
    if not re.fullmatch(_NAME, uuid) and (uuid or not entry.get("fault")):
        raise ValueError('"uuid" is missing, or not like GPU-1a2b')
    if entry.get("compute_mode") not in (None, *get_args(ComputeMode)):
        raise ValueError(f"compute_mode is none of {', '.join(get_args(ComputeMode))}")
    index = _whole_number(entry, "index", _LARGEST_INDEX)
    capability = entry.get("compute_capability")
    processes = tuple(map(_parse_process, _list(entry, "processes")))
    optional: dict[str, Any] = {
        **{key: _text(entry, key) for key in TEXT_KEYS},
        **{key: _whole_number(entry, key) for key in SIZE_KEYS},
        **{key: _whole_number(entry, key) or 0 for key in ZERO_BY_DEFAULT_KEYS},
        **{key: bool(entry.get(key)) for key in FLAG_KEYS},
    }
    if not re.fullmatch(r"gfx[0-9]{2,3}[0-9a-f]", optional["gfx_target"] or "gfx000"):
        raise ValueError("gfx_target is not like gfx90a")
    for key in ("memory_free", "memory_reserved"):
        if optional["memory_total"] and (optional[key] or 0) > optional["memory_total"]:
            raise ValueError(f"{key} is more than memory_total")
    return Gpu(
        index=position if index is None else index,
        uuid=uuid,
        name=_text(entry, "name") or "unknown",
        compute_capability=None if capability is None else parse_capability(capability),
        compute_mode=entry.get("compute_mode"),
        utilization=_whole_number(entry, "utilization", 100),
        mig_index=_whole_number(entry, "mig_index", _LARGEST_INDEX),
        processes=None if entry.get("processes", []) is None else processes,
        **optional,
    )


def _parse_process(entry: dict[str, Any]) -> GpuProcess:
    pid, memory = _whole_number(entry, "pid", 2**31 - 1), _whole_number(entry, "memory")
    return GpuProcess(pid or 0, memory, bool(entry.get("graphics")))


def _parse_wiring(entry: dict[str, Any]) -> _Wiring:
    links = entry.get("nvlinks") or {}
    paths = {peer: str(path).strip().upper() for peer, path in (entry.get("pcie") or {}).items()}
    if not all(path in PCIE_PATHS for path in paths.values()):
        raise ValueError(f"pcie takes only {', '.join(PCIE_PATHS)}")
    nodes, nics = _list(entry, "numa_nodes"), _list(entry, "nics")
    if not all(type(node) is int and 0 <= node <= _LARGEST_INDEX for node in nodes):
        raise ValueError("numa_nodes is not a list like [0]")
    if not all(isinstance(nic, str) and re.fullmatch(_NAME, nic) for nic in nics):
        raise ValueError('nics is not a list like ["mlx5_0:1"]')
    cpus = entry.get("cpus")
    return _Wiring(
        {int(peer): _whole_number(links, peer, _LARGEST_INDEX) or 0 for peer in links},
        {int(peer): PCIE_PATHS.index(path) for peer, path in paths.items()},
        "" if cpus in (None, "") else _checked_ranges(str(cpus)),
        tuple(nodes),
        tuple(nics),
    )


def _checked_ranges(text: str) -> str:
    parse_ranges(text)
    return text
