"""Making a claim's budget the limit of PyTorch, JAX and CuPy.

A framework that has yet to start takes its limit from a variable, and one that is already imported
from its own calls. None is ever imported here.
"""

import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gpuselect._devices import cuda
from gpuselect._devices.current import current_context, restore_context
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._errors import CudaError
from gpuselect._messages import say_once
from gpuselect._units import MIB

# A bare context takes 526 MiB on an H200, and more as libraries load their kernels.
CONTEXT_ALLOWANCE = 768 * MIB

# The limits that gpuselect wrote, as "torch=0.1,cupy=1024", to tell them from the user's own.
_RECORD = "GPUSELECT_SET_LIMITS"
# PyTorch before 2.10 passes over the option in the first, but fails on it in the second.
# Where the second exists, even empty, PyTorch reads nothing else.
_TORCH_CONF = "PYTORCH_ALLOC_CONF"
_TORCH_CUDA_CONF = "PYTORCH_CUDA_ALLOC_CONF"
_TORCH_OPTION = "per_process_memory_fraction"
# JAX fails if both have a value. Every version reads the first, and scripts mostly set that one.
_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_NEW_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_CUPY_LIMIT = "CUPY_GPU_MEMORY_LIMIT"
_FRACTION_DIGITS = 6


def allocator_limit(budget: int) -> int:
    """What a budget leaves after the context. A small budget keeps a quarter, so that it runs."""
    return max(budget - CONTEXT_ALLOWANCE, budget // 4, 1)


def _fraction(limit: int, total: int) -> float:
    # Rounded up, so that a buffer of exactly the limit fits.
    scale: int = 10**_FRACTION_DIGITS
    return min(1.0, math.ceil(limit * scale / total) / scale)


def _cuda_total(gpu: ClaimedGpu) -> int | None:
    """Fractions are of CUDA's total, which leaves out what the driver reserves."""
    return gpu.memory_total - (gpu.memory_reserved or 0) if gpu.memory_total else None


def _read_record(environment: Mapping[str, str]) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\d+(?:\.\d+)?)", environment.get(_RECORD, "")))


def limit_variables(
    gpus: Sequence[ClaimedGpu],
    environment: Mapping[str, str],
    command: Sequence[str] | None = None,
) -> dict[str, str]:
    """The variables to set so that frameworks keep within the budget.

    `command` is the job. None means this interpreter, and an empty one whatever a shell starts.
    """
    limits = [(gpu, allocator_limit(gpu.memory_budget)) for gpu in gpus if gpu.memory_budget]
    if not limits:
        return {}
    outer = _read_record(environment)
    variables: dict[str, str] = {}
    record: dict[str, str] = {}

    # A variable holds one value for all GPUs, so the tightest counts.
    if environment.get(_CUPY_LIMIT) in (None, "", outer.get("cupy")):
        variables[_CUPY_LIMIT] = record["cupy"] = str(min(limit for _, limit in limits))

    fractions = [_fraction(limit, total) for gpu, limit in limits if (total := _cuda_total(gpu))]
    if fractions:
        fraction = f"{min(fractions):.{_FRACTION_DIGITS}f}"
        if environment.get(_JAX_FRACTION) in (None, "", outer.get("jax")):
            if not environment.get(_JAX_NEW_FRACTION):
                variables[_JAX_FRACTION] = record["jax"] = fraction
            elif environment.get(_JAX_FRACTION):
                variables[_JAX_FRACTION] = ""

        name = _TORCH_CUDA_CONF if _TORCH_CUDA_CONF in environment else _TORCH_CONF
        options = [option for option in environment.get(name, "").split(",") if option.strip()]
        kept = [option for option in options if option != f"{_TORCH_OPTION}:{outer.get('torch')}"]
        set_by_user = any(_TORCH_OPTION in option for option in kept)
        if not set_by_user and _torch_accepts_limit_in(name, environment, command):
            kept.append(f"{_TORCH_OPTION}:{fraction}")
            record["torch"] = fraction
        if kept != options or "torch" in record:
            variables[name] = ",".join(kept)
    else:
        say_once(
            "the driver does not give this GPU's size, so the budget cannot be passed to PyTorch "
            "or JAX as a fraction; set their limits in the job"
        )

    if record or outer:
        variables[_RECORD] = ",".join(f"{key}={value}" for key, value in record.items())
    if command is None:
        _torch.recognize(record)
        _cupy.recognize(record)
    return variables


def _torch_accepts_limit_in(
    variable: str, environment: Mapping[str, str], command: Sequence[str] | None
) -> bool:
    """Whether the option is safe to write. Says so where the budget will not bind."""
    if command is not None:
        version = _torch_version(_library_folders(command, environment))
    elif version := getattr(sys.modules.get("torch"), "__version__", None):
        # An old one gets its limit from `apply_limits`.
        return _has_fraction_option(version)
    else:
        version = _torch_version(tuple(sys.path))

    if version is None:
        if variable == _TORCH_CUDA_CONF:
            say_once(
                f"the budget will not limit PyTorch: its version is unknown, and old ones fail on "
                f"a limit in {_TORCH_CUDA_CONF}; move your options to {_TORCH_CONF}"
            )
        return variable == _TORCH_CONF
    if not _has_fraction_option(version):
        say_once(
            f"the budget will not limit PyTorch {version}; upgrade it to 2.10, or import torch "
            "before a claim_best_gpu(memory=...) in the job"
        )
    return _has_fraction_option(version)


def _has_fraction_option(version: str) -> bool:
    match = re.match(r"(\d+)\.(\d+)(\.0\.?(?:a|dev))?", version)
    if not match:
        return False
    release = int(match[1]), int(match[2])
    # Snapshots of 2.10, as in NVIDIA's containers, may predate the option.
    return release > (2, 10) or (release == (2, 10) and not match[3])


@functools.cache
def _torch_version(folders: tuple[str, ...]) -> str | None:
    for folder in folders:
        for entry in _entries(folder or "."):
            if entry.startswith("torch-") and entry.endswith((".dist-info", ".egg-info")):
                return entry.rpartition(".")[0].split("-")[1]
    return None


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _library_folders(command: Sequence[str], environment: Mapping[str, str]) -> tuple[str, ...]:
    """The job's likely sys.path, found without starting its Python."""
    folders = [folder for folder in environment.get("PYTHONPATH", "").split(":") if folder]
    python = _interpreter(command, environment)
    if python is None:
        return tuple(folders)
    real_python = os.path.realpath(python)
    venv = os.path.dirname(os.path.dirname(python))
    base = os.path.dirname(os.path.dirname(real_python))
    prefixes = [os.path.join(environment.get("HOME", "/"), ".local"), f"{base}/local", base]
    if settings := _head(f"{venv}/pyvenv.cfg"):
        prefixes = [venv, *prefixes] if "site-packages = true" in settings else [venv]
    # The interpreter's real name is python3.X, unless it is a copy.
    versioned = re.match(r"python3\.\d+", os.path.basename(real_python))
    for prefix in prefixes:
        for entry in _entries(f"{prefix}/lib"):
            if entry.startswith(versioned[0] if versioned else "python3."):
                folders += [f"{prefix}/lib/{entry}/{kind}-packages" for kind in ("site", "dist")]
    return tuple(folders)


def _interpreter(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """The command if it is Python, else the Python on its #! line, else the first on PATH."""
    names = ["python", "python3"]
    if command and (program := _which(command[0], environment)):
        if os.path.basename(program).startswith("python"):
            return program
        if shebang := re.match(r"#!\s*(?:\S*/env\s+)?((?:\S*/)?python[\w.]*)\s", _head(program)):
            names = [shebang[1]]
    return next(filter(None, (_which(name, environment) for name in names)), None)


def _which(name: str, environment: Mapping[str, str]) -> str | None:
    # shutil is slow to import.
    for folder in [""] if "/" in name else os.get_exec_path(environment):
        path = os.path.abspath(os.path.join(folder, name))
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    return None


def _head(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(1024))
    except OSError:
        return ""


class _Allocator:
    """What one framework's limits should be, and which values are gpuselect's to change."""

    def __init__(self, name: str, unlimited: float) -> None:
        inherited = _read_record(os.environ).get(name)
        self.name = name
        # Between claims, the limit of an ancestor's claim applies again.
        self.between_claims = float(inherited) if inherited else unlimited
        self.replaceable = {unlimited, self.between_claims}
        self.wanted: dict[int, float] = {}
        # The ordinals whose limit has yet to be lifted.
        self.limited: set[int] = set()

    def recognize(self, record: Mapping[str, str]) -> None:
        """The framework may read this variable at any time, and keep it past the claim."""
        if self.name in record:
            self.replaceable.add(float(record[self.name]))

    def update(self, ordinal: int, present: float | None, change: Callable[[float], None]) -> None:
        limit = self.wanted.get(ordinal, self.between_claims)
        if present != limit and (present is None or present in self.replaceable):
            self.replaceable.add(limit)
            change(limit)
        if ordinal in self.wanted:
            self.limited.add(ordinal)
        else:
            self.limited.discard(ordinal)

    def was_ever_limited(self) -> bool:
        return bool(self.wanted) or self.replaceable != {self.between_claims}


_torch = _Allocator("torch", unlimited=1.0)
_cupy = _Allocator("cupy", unlimited=0)
_torch_update_is_queued = False


def apply_limits(gpus: Sequence[ClaimedGpu]) -> None:
    """Bring imported frameworks in line with all the budgets that this process now holds.

    Calls must not overlap.
    """
    sizes: dict[int, float] = {}
    fractions: dict[int, float] = {}
    for gpu in gpus:
        if gpu.memory_budget and gpu.ordinal is not None:
            sizes[gpu.ordinal] = limit = allocator_limit(gpu.memory_budget)
            if total := _cuda_total(gpu):
                fractions[gpu.ordinal] = _fraction(limit, total)
    newly_limited = sizes.keys() - _cupy.wanted.keys()
    just_released = _cupy.wanted.keys() - sizes.keys()
    _torch.wanted, _cupy.wanted = fractions, sizes

    if sys.modules.get("torch") and _torch.was_ever_limited():
        with _reporting_failure("PyTorch"):
            _queue_torch_update()
    # Until CUDA starts, CuPy has made no pool, and will read its variable when it does.
    if sys.modules.get("cupy") and _cupy.was_ever_limited() and cuda.has_started():
        with _reporting_failure("CuPy"):
            _update_cupy(just_released)
    jax_backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())
    if newly_limited and "cuda" in jax_backends:
        say_once(
            "JAX has already started, and keeps the memory limit that it started with; "
            "claim before its first computation, or use `gpuselect run --memory`"
        )


@contextlib.contextmanager
def _reporting_failure(framework: str) -> Iterator[None]:
    # A custom allocator, or an import under way in another thread, must not break the claim.
    try:
        yield
    except (AttributeError, RuntimeError, CudaError) as error:
        cause = str(error).strip().partition("\n")[0]
        say_once(f"the budget cannot limit {framework} ({cause}); set its limit in the job")


def _queue_torch_update() -> None:
    """Update PyTorch now if it has started CUDA, and otherwise when it does."""
    global _torch_update_is_queued
    defer = sys.modules["torch"].cuda._lazy_call
    if not _torch_update_is_queued:
        _torch_update_is_queued = True
        defer(_update_torch)


def _update_torch() -> None:
    global _torch_update_is_queued
    _torch_update_is_queued = False
    torch = sys.modules["torch"]
    with _reporting_failure("PyTorch"):
        # torch.cuda.device_count() may still go by the mask, which can differ from CUDA's view.
        ordinals: Iterable[int] = range(torch._C._cuda_getDeviceCount())
        # Older allocators switch to each device that they are asked about, which makes a context.
        switches = not _has_fraction_option(torch.__version__) or (
            torch.cuda.get_allocator_backend() != "native"
        )
        if switches:
            ordinals = [n for n in ordinals if n in _torch.wanted or n in _torch.limited]
        # Before 2.6 a limit can be set but not read.
        read = getattr(torch.cuda, "get_per_process_memory_fraction", None)
        for ordinal in ordinals:
            with torch.cuda.device(ordinal) if switches else contextlib.nullcontext():
                present = round(read(ordinal), _FRACTION_DIGITS) if read else None
                change = torch.cuda.set_per_process_memory_fraction
                _torch.update(ordinal, present, functools.partial(change, device=ordinal))


def _update_cupy(just_released: set[int]) -> None:
    cupy = sys.modules["cupy"]
    pool = cupy.get_default_memory_pool()
    # The variable reaches every device, but only these can be visited without trespassing.
    ordinals = {cupy.cuda.runtime.getDevice(), *_cupy.wanted, *just_released}
    for ordinal in ordinals:
        with cupy_device(cupy, ordinal):
            _cupy.update(ordinal, pool.get_limit(), lambda size: pool.set_limit(size=int(size)))


@contextlib.contextmanager
def cupy_device(cupy: Any, ordinal: int) -> Iterator[None]:
    """Like cupy.cuda.Device, whose way back would make a context on the earlier device."""
    if cupy.cuda.runtime.getDevice() == ordinal:
        yield
        return
    context = current_context()
    cupy.cuda.runtime.setDevice(ordinal)
    try:
        yield
    finally:
        restore_context(context)
