"""Readings of a GPU, as plain data that never changes."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from gpuselect._base.errors import UsageError
from gpuselect._base.units import format_ranges

CapabilityLike = str | int | float | tuple[int, int]


class Capability(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def parse_capability(value: CapabilityLike) -> Capability:
    """Read 8.0, 8, 80, sm_80 or (8, 0)."""
    text = ".".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    text = re.sub(r"^(sm|compute|cc)[_ -]?", "", text.strip().lower())
    if match := re.fullmatch(r"(\d{1,2})[.,](\d)0?|([2-9]|\d\d)(\d)[af]?", text):
        return Capability(int(match[1] or match[3]), int(match[2] or match[4]))
    # 10 to 19 are majors: no supported GPU has capability 1.x.
    if re.fullmatch(r"1?\d", text):
        return Capability(int(text), 0)
    raise UsageError(f"{value!r} is not a compute capability", "write it like 8.0, 80 or sm_80")


ComputeMode = Literal["default", "exclusive-process", "prohibited"]

# The names of `nvidia-smi topo -m`, nearest first. A distance is a place in this tuple.
PCIE_PATHS = ("BOARD", "PIX", "PXB", "PHB", "NODE", "SYS")
FARTHEST = len(PCIE_PATHS) - 1
# The faults that somebody may have caused on purpose.
FORBIDDEN = "forbidden: this process may not open it"
NO_SLICES = "MIG is on, with no slices"
_MOST_REASONS = 4


class GpuProcess(NamedTuple):
    """A process on a GPU. The PID is the driver's, which in a container may not be ours."""

    pid: int
    memory: int | None
    graphics: bool = False


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One GPU or MIG slice at one moment. Sizes are bytes; what is unknown is None."""

    index: int
    uuid: str
    name: str
    compute_capability: Capability | None = None
    memory_total: int | None = None
    memory_free: int | None = None
    memory_reserved: int | None = field(default=None, repr=False)
    utilization: int | None = field(default=None, repr=False)
    compute_mode: ComputeMode | None = field(default=None, repr=False)
    processes: tuple[GpuProcess, ...] | None = field(default=None, repr=False)
    pci_bus_id: str | None = field(default=None, repr=False)
    mig_index: int | None = field(default=None, repr=False)
    # A slice's "GPU-<card's uuid>/<GPU instance>/<compute instance>".
    mig_path: str | None = field(default=None, repr=False)
    # "<platform>:<device>", as PYOPENCL_CTX takes it. Set by the OpenCL backend only.
    opencl_id: str | None = field(default=None, repr=False)
    # The UUID by which release 0.1 claims an AMD card under OpenCL. Without it, that release and
    # this one could hold the card together.
    _alias: str | None = field(default=None, repr=False, compare=False)
    # Why the GPU cannot be claimed. Its uuid is empty if the driver would not give one.
    fault: str | None = field(default=None, repr=False)
    # Whether its only faults are in its memory, so that CUDA still gives it its usual number.
    _keeps_number: bool = field(default=False, repr=False, compare=False)
    # Whether it has had memory errors that the driver has contained. It is then offered last.
    _has_had_errors: bool = field(default=False, repr=False, compare=False)
    # Whether it is the graphics part of a processor, and so far slower than a card beside it.
    _is_integrated: bool = field(default=False, repr=False, compare=False)
    # What an AMD GPU has in place of a compute capability, such as "gfx90a".
    gfx_target: str | None = field(default=None, repr=False)
    # Memory that no job can have for now: the MPS server's, or the host's on an integrated GPU.
    memory_overhead: int = field(default=0, repr=False)
    # Memory that ended processes left counted as used, and that a new job can have.
    memory_leftover: int = field(default=0, repr=False)
    # Whether the caller's jobs reach it through MPS, which lets them share it in any compute mode.
    mps: bool = field(default=False, repr=False)
    # The PIDs of the processes that reach it through any MPS server.
    _mps_clients: frozenset[int] = field(default=frozenset(), repr=False, compare=False)
    # The PID of each private MPS server on it, with the ID of the group that the server is for.
    _private_servers: tuple[tuple[int, str], ...] = field(default=(), repr=False, compare=False)
    # Whether a process that uses it can use no other GPU, as with MIG before driver R570.
    solitary: bool = field(default=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.uuid)

    @property
    def architecture(self) -> str:
        """Such as "Ampere" or "gfx90a", or "unknown"."""
        return self.gfx_target or architecture(self.compute_capability)

    def supports(self, feature: str) -> bool:
        """Whether its compute capability has a feature, such as "bf16" or "tensor_cores"."""
        return supports(self.compute_capability, feature)


@dataclass(frozen=True, kw_only=True)
class ClaimedGpu(Gpu):
    """A GPU as its holder sees it. The readings are from the moment of the claim."""

    # Its number for CUDA or HIP in this process. None under the OpenCL backend.
    ordinal: int | None
    # None for an exclusive claim.
    memory_budget: int | None = None

    __hash__ = Gpu.__hash__

    @property
    def torch_device(self) -> str:
        return "cpu" if self.ordinal is None else f"cuda:{self.ordinal}"


def with_readings(gpu: Gpu, **readings: object) -> Gpu:
    """Like dataclasses.replace, which takes ten times as long."""
    copy = object.__new__(type(gpu))
    vars(copy).update(vars(gpu), **readings)
    return copy


def short_name(gpu: Gpu) -> str:
    """The index, or index:slice for MIG."""
    return str(gpu.index) if gpu.mig_index is None else f"{gpu.index}:{gpu.mig_index}"


def name_gpus(gpus: Iterable[Gpu]) -> str:
    """Such as "0-3,5", or "0:1,0:2" for MIG slices."""
    gpus = list(gpus)
    if any(gpu.mig_index is not None for gpu in gpus):
        return ",".join(map(short_name, gpus))
    return format_ranges(gpu.index for gpu in gpus)


def summarize(reasons: Iterable[tuple[Gpu, str]]) -> str:
    """One line, in which GPUs with the same reason stand together."""
    groups: dict[str, list[Gpu]] = {}
    for gpu, reason in reasons:
        groups.setdefault(reason, []).append(gpu)
    parts = [f"GPU {name_gpus(gpus)}: {reason}" for reason, gpus in groups.items()]
    if len(parts) > _MOST_REASONS:
        parts[_MOST_REASONS - 1 :] = [f"and {len(parts) - _MOST_REASONS + 1} more"]
    return "; ".join(parts)


def uuid_key(uuid: str) -> str:
    """A UUID in the form that CUDA and OpenCL give: hex digits alone, without GPU- or MIG-."""
    return uuid[4:].replace("-", "").lower()


def cuda_total(gpu: Gpu) -> int | None:
    """The total as CUDA counts it, without what the driver reserves."""
    return gpu.memory_total and gpu.memory_total - (gpu.memory_reserved or 0)


def capacity(gpu: Gpu) -> int | None:
    """What the GPU can give to compute jobs: its total, less what the system uses itself."""
    total = cuda_total(gpu)
    if total is None:
        return None
    graphics = sum(process.memory or 0 for process in gpu.processes or () if process.graphics)
    return max(0, total - graphics - gpu.memory_overhead)


def takes_one_process(gpu: Gpu) -> bool:
    """Whether the driver refuses a second process on the GPU."""
    return gpu.compute_mode == "exclusive-process" and not gpu.mps


def gpu_instance(gpu: Gpu) -> str | None:
    """The MIG GPU instance that a slice lies in. All slices of one instance share its memory."""
    return gpu.mig_path and gpu.mig_path.rpartition("/")[0]


def sharing_memory_with(gpu: Gpu, gpus: Iterable[Gpu]) -> list[Gpu]:
    """The other compute instances of this slice's GPU instance."""
    instance = gpu_instance(gpu)
    if instance is None:
        return []
    return [each for each in gpus if each.uuid != gpu.uuid and gpu_instance(each) == instance]


class Topology(Protocol):
    """How GPUs are wired. Answers may be slow the first time, so ask only when they matter."""

    def nvlinks(self, a: Gpu, b: Gpu) -> int:
        """How many fast links join the two: NVLinks, or AMD's XGMI links."""

    def pcie_distance(self, a: Gpu, b: Gpu) -> int:
        """A place in PCIE_PATHS."""

    def cpus(self, gpu: Gpu) -> frozenset[int] | None:
        """The CPUs beside the GPU. None if they are unknown."""

    def numa_nodes(self, gpu: Gpu) -> tuple[int, ...]:
        """The NUMA nodes of the host memory beside the GPU. Empty if they are unknown."""

    def nics(self, gpu: Gpu) -> tuple[str, ...]:
        """The nearest active network cards, such as "mlx5_0:1" or "cxi0". Empty if unknown."""


# What a compute capability says about a GPU: its architecture, cores and features.

# The name and the FP32 cores of one SM, where they are known.
_ARCHITECTURES = {
    Capability(major, minor): (name, cores)
    for name, cores, major, minors in [
        ("Kepler", 192, 3, (0, 2, 5, 7)),
        ("Maxwell", 128, 5, (0, 2, 3)),
        ("Pascal", 64, 6, (0,)),
        ("Pascal", 128, 6, (1, 2)),
        ("Volta", 64, 7, (0, 2)),
        ("Turing", 64, 7, (5,)),
        ("Ampere", 64, 8, (0,)),
        ("Ampere", 128, 8, (6, 7)),
        ("Ada", 128, 8, (9,)),
        ("Hopper", 128, 9, (0,)),
        ("Blackwell", 128, 10, (0, 1, 3)),
        ("Rubin", None, 10, (7,)),
        ("Blackwell", 128, 11, (0,)),
        ("Blackwell", 128, 12, (0, 1)),
    ]
    for minor in minors
}

# NVIDIA's Tegra chips, as in Jetson boards. Thor was 10.1 until CUDA 13 renamed it 11.0.
TEGRA = {Capability(*each) for each in [(3, 2), (5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)]}
_GB10 = Capability(12, 1)

# The first capability that has each feature in hardware.
FEATURES = {
    "atomics": Capability(1, 1),
    "double": Capability(1, 3),
    "warp_shuffle": Capability(3, 0),
    "dynamic_parallelism": Capability(3, 5),
    "fp16": Capability(5, 3),
    "tensor_cores": Capability(7, 0),
    "bf16": Capability(8, 0),
    "tf32": Capability(8, 0),
    "fp8": Capability(8, 9),
}


def architecture(capability: Capability | None) -> str:
    return _ARCHITECTURES[capability][0] if capability in _ARCHITECTURES else "unknown"


def cores_per_sm(capability: Capability | None) -> int | None:
    return _ARCHITECTURES[capability][1] if capability in _ARCHITECTURES else None


def is_integrated(capability: Capability | None) -> bool:
    """Whether GPUs of this capability use the host's memory as their own."""
    return capability in TEGRA or capability == _GB10


def supports(capability: Capability | None, feature: str) -> bool:
    """Whether the capability has the feature. An unknown capability promises nothing."""
    first = FEATURES.get("_".join(str(feature).lower().replace("-", " ").split()))
    if first is None:
        raise UsageError(f"{feature!r} is not a feature", f"choose from {', '.join(FEATURES)}")
    return capability is not None and capability >= first
