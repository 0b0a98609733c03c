"""How much memory a GPU has now. Readings come from the driver, and make no CUDA context."""

import os
from dataclasses import dataclass
from typing import Literal

from gpuselect._config import described_machine
from gpuselect._devices.backend import backend_of, find_backend
from gpuselect._devices.gpu import ClaimedGpu, Gpu, Machine, cuda_total, short_name
from gpuselect._errors import NoSuchGpuError, UsageError
from gpuselect._memory.places import default_gpu
from gpuselect._pinning.caches import Cache, read_caches
from gpuselect._pinning.limits.amounts import allocator_limit
from gpuselect._pinning.pinned_claims import held_gpus
from gpuselect._units import MIB, Size, format_size, parse_size, size_in_bytes


@dataclass(frozen=True, kw_only=True)
class MemoryReading:
    """One GPU's memory at one moment. Sizes are bytes; what the driver withholds is None."""

    gpu: Gpu
    # As cuMemGetInfo gives them: the total leaves out what the driver keeps for itself.
    free: int | None
    total: int | None
    # What the caller can still allocate. That is the free memory or what is left of its budget,
    # whichever is less, plus `cached` and minus the `reserve` that it asked to keep back.
    available: int | None
    # Memory that PyTorch and CuPy hold but do not use. Both are None without count_cache=True.
    cached: int | None = None
    largest_cached_block: int | None = None

    @property
    def used(self) -> int | None:
        return None if self.free is None or self.total is None else max(0, self.total - self.free)

    @property
    def percent_used(self) -> float | None:
        return None if self.used is None or not self.total else 100 * self.used / self.total

    def capacity(self, ratio: float) -> int | None:
        """`ratio` times the available memory. For example, capacity(0.8) can size a cache."""
        if not isinstance(ratio, int | float) or not 0 <= ratio <= 1:
            raise UsageError(f"{ratio!r} is not a ratio", "give a number from 0 to 1, such as 0.8")
        return None if self.available is None else int(self.available * ratio)

    def format(self, unit: Literal["best", "MiB"] = "best") -> str:
        if unit not in ("best", "MiB"):
            raise UsageError(f"{unit!r} is not a unit for readings", "use 'best' or 'MiB'")

        def show(size: int | None) -> str:
            return format_size(size) if unit == "best" or size is None else f"{size // MIB} MiB"

        percent = "" if self.percent_used is None else f" ({self.percent_used:.0f}%)"
        text = (
            f"GPU {short_name(self.gpu)}: {show(self.used)} used{percent}, "
            f"{show(self.free)} free of {show(self.total)}"
        )
        if self.cached:
            text += f", {show(self.cached)} cached"
        if self.available != self.free:
            text += f", {show(self.available)} available"
        return text

    def __str__(self) -> str:
        return self.format()


def read_memory(
    gpu: Gpu | int | None = None, *, reserve: int | str = 0, count_cache: bool = False
) -> MemoryReading:
    """Read one GPU: a GPU object, an nvidia-smi index, or by default the caller's current GPU."""
    kept_back = parse_size(reserve)
    if isinstance(gpu, bool) or not isinstance(gpu, Gpu | int | None):
        raise UsageError(f"{gpu!r} is not a GPU", "give a GPU object or its nvidia-smi index")
    if isinstance(gpu, int):
        gpu = _gpu_at(gpu)
    elif gpu is None:
        gpu = default_gpu()
    machine = _read_machine(backend_of(gpu).name)
    fresh = next((each for each in machine.gpus if each.uuid == gpu.uuid), None)
    if fresh is None:
        raise NoSuchGpuError(
            f"{gpu.name} is not among this machine's GPUs", "see `gpuselect status`"
        )
    return _reading(fresh, _budget(gpu), kept_back, count_cache)


def read_all_memory(*, reserve: int | str = 0, count_cache: bool = False) -> list[MemoryReading]:
    """Read every GPU inside the mask. Empty on a machine with none."""
    kept_back = parse_size(reserve)
    machine = _read_machine()
    gpus = machine.backend.visible_gpus(machine, os.environ)
    return [_reading(gpu, _budget(gpu), kept_back, count_cache) for gpu in gpus]


def _read_machine(backend: str | None = None) -> Machine:
    return find_backend(backend, described_machine()).read()


def _gpu_at(index: int) -> Gpu:
    gpus = [gpu for gpu in _read_machine().gpus if gpu.index == index]
    if not gpus:
        raise NoSuchGpuError(f"this machine has no GPU {index}", "see `gpuselect status`")
    if len(gpus) > 1:
        raise UsageError(f"GPU {index} is split by MIG", "give one of its slices from list_gpus()")
    return gpus[0]


def _budget(gpu: Gpu) -> int | None:
    if isinstance(gpu, ClaimedGpu):
        return gpu.memory_budget
    return next((held.memory_budget for held in held_gpus() if held.uuid == gpu.uuid), None)


def _reading(gpu: Gpu, budget: int | None, reserve: Size, count_cache: bool) -> MemoryReading:
    total = cuda_total(gpu)
    cache = read_caches(gpu, find_largest=count_cache) if budget or count_cache else Cache()
    available = gpu.memory_free
    if available is not None:
        available += gpu.memory_leftover
        if budget:
            available = min(available, allocator_limit(budget) - cache.held)
        if count_cache:
            available += cache.idle
        available = max(0, available - size_in_bytes(reserve, total or 0))
    return MemoryReading(
        gpu=gpu,
        free=gpu.memory_free,
        total=total,
        available=available,
        cached=cache.idle if count_cache else None,
        largest_cached_block=cache.largest_idle_block if count_cache else None,
    )
