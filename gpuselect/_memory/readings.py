"""How much memory a GPU has now. Readings come from the driver, and make no CUDA context."""

import logging
import os
import sys
import threading
from dataclasses import dataclass
from typing import Literal, TextIO

from gpuselect._base.config import described_machine
from gpuselect._base.errors import DriverError, NoSuchGpuError, UsageError
from gpuselect._base.messages import printable, say, say_once
from gpuselect._base.units import MIB, Size, format_size, parse_size, size_in_bytes
from gpuselect._claims.launchers import detect_rank
from gpuselect._devices.backend import Machine, backend_of, find_backend
from gpuselect._devices.gpu import ClaimedGpu, Gpu, cuda_total, short_name
from gpuselect._pinning.allocators import Cache, allocator_limit, read_caches
from gpuselect._pinning.pinned_claims import current_gpu, held_gpus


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


# Which GPU a caller means, found without starting CUDA.


def default_gpu() -> Gpu:
    """The caller's claimed GPU, else its current CUDA device, else the one CUDA would start on."""
    if claimed := current_gpu():
        return claimed
    backend = find_backend(None, described_machine())
    machine = backend.read()
    gpus = backend.visible_gpus(machine, os.environ)
    # Once CUDA has started, ask it: the mask may have changed since it was read.
    if seen := backend.runtime.gpus(machine):
        gpus = seen[backend.runtime.current_ordinal() or 0 :]
    if not gpus:
        raise NoSuchGpuError("this process can see no GPU", "run `gpuselect doctor` to learn why")
    return gpus[0]


# One-line memory reports that can stay in a program, since they cost nothing while off.

VARIABLE = "GPUSELECT_CHECKPOINTS"

Destination = logging.Logger | logging.LoggerAdapter | TextIO | None  # type: ignore[type-arg]

# None means that the environment variable decides.
_enabled: bool | None = None
_destination: Destination = None
_last_used: dict[str, int | None] = {}
_lock = threading.Lock()


def enable_memory_checkpoints(enabled: bool = True, *, to: Destination = None) -> None:
    """Turn checkpoints on or off. They go to a logger at INFO, a text stream, or stderr."""
    global _enabled, _destination
    if not isinstance(enabled, int):
        raise UsageError(f"{enabled!r} is not True or False", "give a logger or stream as to=...")
    _check(to)
    _enabled, _destination = bool(enabled), to


def memory_checkpoint(
    label: str = "", *, force: bool = False, to: Destination = None
) -> MemoryReading | None:
    """Log the current GPU's memory, and its change since the last checkpoint.

    Returns the reading, or None if checkpoints are off or there is no GPU.
    """
    if not (force or _is_enabled()):
        return None
    _check(to)
    try:
        reading = read_memory()
    except NoSuchGpuError:
        return None
    except DriverError as error:
        # A failed log line must not end the job.
        say_once(f"memory checkpoints are skipped: {error}")
        return None
    with _lock:
        before = _last_used.get(reading.gpu.uuid)
        _last_used[reading.gpu.uuid] = reading.used

    caller = sys._getframe(1)
    place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    if rank := detect_rank(os.environ):
        place += f", rank {rank.rank}"
    line = f"{label or 'checkpoint'} ({place}) {reading}"
    if before is not None and reading.used is not None:
        change = reading.used - before
        line += f"; change {'-' if change < 0 else '+'}{format_size(abs(change))}"
    _write(printable(line), _destination if to is None else to)
    return reading


def _is_enabled() -> bool:
    if _enabled is not None:
        return _enabled
    return os.environ.get(VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


def _check(to: object) -> None:
    is_logger = isinstance(to, logging.Logger | logging.LoggerAdapter)
    if not (to is None or is_logger or hasattr(to, "write")):
        raise UsageError(f"checkpoints cannot go to {to!r}", "give a logger or an open text file")


def _write(line: str, to: Destination) -> None:
    if to is None:
        say(line)
    elif isinstance(to, logging.Logger | logging.LoggerAdapter):
        # stacklevel makes the log record name the file and line of the checkpoint.
        to.info("%s", line, stacklevel=3)
    else:
        to.write(line + "\n")
        # Flush at once, so that the last line before a crash is not lost.
        to.flush()
