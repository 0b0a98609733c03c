"""The back ends without real GPUs: a machine that exists only as a JSON file, and no GPU at all."""

import functools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, get_args

from gpuselect._base import features
from gpuselect._base.errors import DriverError, Finding, Problem, UsageError, ok
from gpuselect._base.messages import plural, say_once
from gpuselect._base.units import MIB, format_ranges, parse_bytes, parse_ranges
from gpuselect._devices.backend import (
    NO_GPU,
    NO_GPU_MASKS,
    NO_GPU_VARIABLES,
    Backend,
    Checks,
    Machine,
    Runtime,
    all_backends,
    find_backend,
)
from gpuselect._devices.gpu import (
    FARTHEST,
    PCIE_PATHS,
    ComputeMode,
    Gpu,
    GpuProcess,
    Topology,
    parse_capability,
)
from gpuselect._devices.locality import SysfsTopology

# The back end for a described machine.

# A script that has told its user about the machine sets this to its name, to silence the notice.
_ANNOUNCED_VARIABLE = "GPUSELECT_MACHINE_ANNOUNCED"
# CUDA and HIP stop reading a mask at an entry that is no GPU, so after this one they see none.
_NO_GPU = "-1,"


class DescribedBackend(Backend):
    """Reads its GPUs from a file, and reads and writes masks as the back end that it imitates."""

    description: str
    is_real = False
    # Claims on imaginary GPUs stay apart from real ones, even if the UUIDs are the same.
    subfolder = "described"

    def __init__(self, machine: str, imitated: Backend | None) -> None:
        self.description = resolve_description(machine)
        self._imitated = imitated or _backend_for(self.description)
        self.name = self._imitated.name
        self.has_ordinals = self._imitated.has_ordinals
        self.mask_names = self._imitated.mask_names
        self.runtime = _RealRuntime(self.description)

    def can_use(self, gpu: Gpu) -> bool:
        return self._imitated.can_use(gpu)

    def why_no_gpu(self) -> Problem:
        return Problem(
            f"no GPU was found in the described machine {self.description} for the {self.name} "
            "backend",
            "describe one, or try --machine dgx-a100",
        )

    def read(self, timeout: float | None = None) -> Machine:
        gpus, topology = load_description(self.description)
        announced = os.environ.get(_ANNOUNCED_VARIABLE)
        if not announced or resolve_description(announced) != self.description:
            say_once(f"using the described machine {self.description}, not real GPUs")
        return Machine(tuple(filter(self.can_use, gpus)), topology, self)

    def read_again(self, gpu: Gpu) -> Gpu:
        return next((each for each in self.read().gpus if each.uuid == gpu.uuid), gpu)

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return self._imitated.visible_gpus(machine, _as_described(environment))

    def narrowest_mask(self, machine: Machine, environment: Mapping[str, str]) -> str:
        return self._imitated.narrowest_mask(machine, _as_described(environment))

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        masks = self._imitated.mask_variables(gpus, machine, ids, environment)
        if not _real_backend():
            return masks
        say_once("this job sees none of the real GPUs here; to use them, unset GPUSELECT_MACHINE")
        return masks | {
            name: _NO_GPU + masks[name] if name in masks else "" for name in NO_GPU_MASKS
        }

    def driver_obstacle(self) -> str | None:
        # No job holds memory on a described GPU, so stopping it is enough.
        return None

    def query(self) -> "features.properties.Query":
        return features.properties.Query(
            gpus=tuple(features.properties.properties_of(gpu, {}) for gpu in self.read().gpus),
            note="a described machine has only the properties in its description",
        )

    def checks(self, source: Backend) -> Checks:
        return self._imitated.checks(source) | {"driver": self._check_file}

    def _check_file(self) -> Iterator[Finding]:
        count = plural(len(self.read().gpus), "GPU")
        yield ok(f"not checked: the described machine {self.description} has {count}")


class _RealRuntime(Runtime):
    """No mask can hide the real GPUs from a thread, or from CUDA once it has started."""

    def __init__(self, description: str) -> None:
        self._description = description

    def gpus(self, machine: Machine, start: bool = False) -> None:
        real = _real_backend()
        if real and (start or (real.runtime.has_started() and real.runtime.gpus(real.read()))):
            raise UsageError(
                f"this claim is on the described machine {self._description}, but its work would "
                "run on a real GPU",
                "unset GPUSELECT_MACHINE",
            )


@functools.cache
def _real_backend() -> Backend | None:
    """That of this machine's own GPUs, on which a described machine's job must not land."""
    backend = find_backend(None, None)
    try:
        return backend if backend.read().gpus else None
    except DriverError:
        return backend
    finally:
        backend.close()


def _as_described(environment: Mapping[str, str]) -> Mapping[str, str]:
    masks = {name: environment[name] for name in NO_GPU_MASKS if name in environment}
    return {**environment, **{name: mask.removeprefix(_NO_GPU) for name, mask in masks.items()}}


def _backend_for(description: str) -> Backend:
    """The first back end that can use one of the file's GPUs."""
    backends = all_backends()
    try:
        gpus = load_description(description).gpus
    except UsageError:
        # `read` reports what is wrong with the file.
        gpus = ()
    return next((each for each in backends if any(map(each.can_use, gpus))), backends[0])


# Machines as data. `gpuselect status --json` writes the format that --machine reads.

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


# Writing a GPU in the format that --machine reads.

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


# The back end of work that needs no GPU, so that it can have a claim and a supervisor too.


class NoGpuBackend(Backend):
    name = NO_GPU
    mask_names = tuple(NO_GPU_MASKS)
    is_real = False
    # Its claims are kept apart, where no queue and no view meets them.
    subfolder = "no-gpu"

    def can_use(self, gpu: Gpu) -> bool:
        return False

    def why_no_gpu(self) -> Problem:
        return Problem(f"the backend {self.name} has no GPUs", "name another")

    def read(self, timeout: float | None = None) -> Machine:
        return Machine((), SysfsTopology(), self)

    def read_again(self, gpu: Gpu) -> Gpu:
        return gpu

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        return []

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        return NO_GPU_VARIABLES

    def query(self) -> NoReturn:
        raise UsageError(*self.why_no_gpu())

    def checks(self, source: Backend) -> Checks:
        return {}
