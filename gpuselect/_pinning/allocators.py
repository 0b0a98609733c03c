"""The memory allocators of PyTorch, JAX and CuPy. None of those is imported here."""

import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuselect._base.errors import CudaError, GpuSelectError
from gpuselect._base.messages import say_once
from gpuselect._base.units import MIB
from gpuselect._devices.backend import Backend, backend_of
from gpuselect._devices.gpu import ClaimedGpu, Gpu, cuda_total
from gpuselect._pinning.pinned_claims import on_main_thread
from gpuselect._pinning.startup._gpuselect_torch import (
    LIMITS_VARIABLE,
    AfterImport,
    limit_needs_context,
    present_fraction,
)

# The names under which frameworks take a memory limit from the environment.

# PyTorch before 2.10 ignores the limit in the first variable, but fails on it in the second.
# Where the second exists, even empty, PyTorch reads nothing else. Its builds for AMD's GPUs treat
# the third like the second, if that is not set.
TORCH_CONF = "PYTORCH_ALLOC_CONF"
TORCH_CUDA_CONF = "PYTORCH_CUDA_ALLOC_CONF"
TORCH_HIP_CONF = "PYTORCH_HIP_ALLOC_CONF"
TORCH_OPTION = "per_process_memory_fraction"
# JAX fails if both have a value. Every version reads the first, and scripts mostly set that one.
JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
JAX_NEW_FRACTION = "XLA_CLIENT_MEM_FRACTION"
JAX_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
CUPY_LIMIT = "CUPY_GPU_MEMORY_LIMIT"

# TensorFlow reads no limit from the environment, and by itself takes the whole GPU as it starts.
TENSORFLOW_GROWTH = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}


# From a budget to the limit that a framework's allocator gets.

# A bare context takes 526 MiB on an H200, and more as libraries load their kernels.
_CONTEXT_ALLOWANCE = 768 * MIB

FRACTION_DIGITS = 6


def allocator_limit(budget: int) -> int:
    """What is left of a budget after the CUDA context.

    It is at least a quarter of the budget, so that a job with a small budget can still run.
    """
    return max(budget - _CONTEXT_ALLOWANCE, budget // 4, 1)


def fraction_of(limit: int, total: int) -> float:
    # Rounded up, so that a buffer of exactly the limit fits.
    scale: int = 10**FRACTION_DIGITS
    return min(1.0, math.ceil(limit * scale / total) / scale)


def limits_set_by_gpuselect(environment: Mapping[str, str]) -> dict[str, str]:
    """Each framework's limit in this environment, if a claim set it and not the user."""
    return dict(re.findall(r"(\w+)=(\d+(?:\.\d+)?)", environment.get(LIMITS_VARIABLE, "")))


# Setting and lifting the limits of the frameworks in this process, by calling them.

_TORCH_VARIABLES = (TORCH_CONF, TORCH_CUDA_CONF, TORCH_HIP_CONF)


class _Allocator:
    """What one framework's limits should be, and which values are gpuselect's to change."""

    def __init__(self, name: str, unlimited: float, is_exported: bool) -> None:
        inherited = limits_set_by_gpuselect(os.environ).get(name)
        self.name = name
        # The limit while this process holds no claim of its own: that of a parent process's claim.
        self.between_claims = float(inherited) if inherited else unlimited
        # A limit with any other value was set by the user.
        self.replaceable = {unlimited, self.between_claims}
        # One from a call is meant for this job, and is kept. One from a variable yields to a claim.
        self.may_lower = is_exported and not inherited
        # By ordinal, the user's limits that a claim has lowered. They come back after it.
        self.lowered: dict[int, float] = {}
        # By ordinal, the limits that this process's claims ask for.
        self.wanted: dict[int, float] = {}
        # The ordinals whose limit has yet to be lifted.
        self.limited: set[int] = set()

    def update(self, ordinal: int, present: float | None, change: Callable[[float], None]) -> None:
        limit = self.wanted.get(ordinal, self.between_claims)
        users = self.lowered.pop(ordinal, None)
        if present is not None and present not in self.replaceable:
            users = present
        if users is not None and self.may_lower and ordinal in self.wanted and users > limit:
            self.lowered[ordinal] = users
        elif users is not None:
            limit = users
        if present != limit:
            if limit != users:
                self.replaceable.add(limit)
            change(limit)
        if ordinal in self.wanted:
            self.limited.add(ordinal)
        else:
            self.limited.discard(ordinal)

    def was_ever_limited(self) -> bool:
        return bool(self.wanted) or self.replaceable != {self.between_claims}


_torch = _Allocator(
    "torch",
    unlimited=1.0,
    is_exported=any(TORCH_OPTION in os.environ.get(each, "") for each in _TORCH_VARIABLES),
)
_cupy = _Allocator("cupy", unlimited=0, is_exported=bool(os.environ.get(CUPY_LIMIT)))
_torch_update_is_queued = False
# The back end of the GPUs that were limited last. It is still needed to lift their limits.
_backend: Backend | None = None


def remember_as_ours(limits: Mapping[str, str]) -> None:
    """Note the limits that were put in this process's variables, so that they can be lifted.

    A framework may read its variable at any time, and would keep that limit after the claim.
    """
    for allocator in (_torch, _cupy):
        if allocator.name in limits:
            allocator.replaceable.add(float(limits[allocator.name]))


def apply_limits(gpus: Sequence[ClaimedGpu]) -> None:
    """Bring imported frameworks in line with all the budgets that this process now holds.

    Calls must not overlap.
    """
    global _backend
    sizes: dict[int, float] = {}
    fractions: dict[int, float] = {}
    for gpu in gpus:
        if gpu.memory_budget and gpu.ordinal is not None:
            _backend = backend_of(gpu)
            sizes[gpu.ordinal] = limit = allocator_limit(gpu.memory_budget)
            if total := cuda_total(gpu):
                fractions[gpu.ordinal] = fraction_of(limit, total)
    newly_limited = sizes.keys() - _cupy.wanted.keys()
    just_released = _cupy.wanted.keys() - sizes.keys()
    _torch.wanted, _cupy.wanted = fractions, sizes

    if sys.modules.get("torch") and _torch.was_ever_limited():
        _queue_torch_update()
    elif fractions and _torch_import_hook not in sys.meta_path:
        sys.meta_path.insert(0, _torch_import_hook)
    # Until CUDA starts, CuPy has made no pool, and will read its variable when it does.
    if sys.modules.get("cupy") and _backend and _backend.runtime.has_started():
        with _reporting_failure("CuPy"):
            _update_cupy(_backend, just_released)
    jax_backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())
    if newly_limited and not {"cuda", "rocm"}.isdisjoint(jax_backends):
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
    with _reporting_failure("PyTorch"):
        defer = sys.modules["torch"].cuda._lazy_call
        if not _torch_update_is_queued:
            _torch_update_is_queued = True
            defer(_update_torch)


# For a PyTorch that is first imported inside a claim.
_torch_import_hook = AfterImport("torch", _queue_torch_update)


def _update_torch() -> None:
    global _torch_update_is_queued
    _torch_update_is_queued = False
    torch = sys.modules["torch"]
    with _reporting_failure("PyTorch"):
        # torch.cuda.device_count() may still go by the mask, which can differ from CUDA's view.
        ordinals: Iterable[int] = range(torch._C._cuda_getDeviceCount())
        needs_context = limit_needs_context(torch)
        if needs_context:
            ordinals = [n for n in ordinals if n in _torch.wanted or n in _torch.limited]
        for ordinal in ordinals:
            with torch.cuda.device(ordinal) if needs_context else contextlib.nullcontext():
                present = present_fraction(torch, ordinal)
                present = present and round(present, FRACTION_DIGITS)
                change = torch.cuda.set_per_process_memory_fraction
                _torch.update(ordinal, present, functools.partial(change, device=ordinal))


def _update_cupy(backend: Backend, just_released: set[int]) -> None:
    cupy = sys.modules["cupy"]
    pool = cupy.get_default_memory_pool()
    # CuPy applies its variable to every GPU. Only these are updated, because switching to a GPU
    # makes a context on it, and the others may be someone else's.
    ordinals = {cupy.cuda.runtime.getDevice(), *_cupy.wanted, *just_released}
    for ordinal in ordinals:
        with cupy_device(cupy, backend, ordinal):
            _cupy.update(ordinal, pool.get_limit(), lambda size: pool.set_limit(size=int(size)))


@contextlib.contextmanager
def cupy_device(cupy: Any, backend: Backend, ordinal: int) -> Iterator[None]:
    """Switch CuPy to a GPU. Leaving cupy.cuda.Device would make a context on the earlier one."""
    if cupy.cuda.runtime.getDevice() == ordinal:
        yield
        return
    switch_back = backend.runtime.remember_current()
    cupy.cuda.runtime.setDevice(ordinal)
    try:
        yield
    finally:
        switch_back()


# The memory that PyTorch and CuPy cache in this process. Neither is imported here.


class Cache(NamedTuple):
    # All that the framework has taken from the driver, whether it is in use or idle.
    held: int = 0
    idle: int = 0
    largest_idle_block: int | None = 0


def read_caches(gpu: Gpu, *, find_largest: bool) -> Cache:
    ordinal = _ordinal_if_in_use(gpu)
    if ordinal is None:
        return Cache()
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    caches = [Cache()]
    if torch and torch.cuda.is_initialized():
        caches.append(_torch_cache(torch, ordinal, find_largest))
    if cupy:
        caches.append(_cupy_cache(cupy, gpu, ordinal))
    held, idle, largest = zip(*caches, strict=True)
    return Cache(sum(held), sum(idle), None if None in largest else max(largest))


def return_idle_memory(gpu: Gpu) -> None:
    """Give the driver back what the frameworks have cached on a GPU and are not using."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    # A framework that has failed, as after an illegal memory access, must not fail a release too.
    with contextlib.suppress(AttributeError, RuntimeError, GpuSelectError):
        ordinal = _ordinal_if_in_use(gpu)
        with contextlib.ExitStack() as undo:
            if ordinal is not None:
                # Freeing memory in a thread that has no current device makes a context on device 0.
                undo.callback(backend_of(gpu).runtime.make_current(ordinal))
            # The main thread has its device already, so there it is always safe to ask PyTorch.
            if torch and torch.cuda.is_initialized() and (ordinal is not None or on_main_thread()):
                torch.cuda.empty_cache()
            if cupy and ordinal is not None:
                cupy.get_default_memory_pool().free_all_blocks()


def _ordinal_if_in_use(gpu: Gpu) -> int | None:
    """None if this process has no context on the GPU.

    Nothing is cached there then, and asking CuPy about it would create a context.
    """
    has_framework = sys.modules.get("torch") or sys.modules.get("cupy")
    return backend_of(gpu).runtime.ordinal_in_use(gpu) if has_framework else None


def _torch_cache(torch: Any, ordinal: int, find_largest: bool) -> Cache:
    try:
        statistics = torch.cuda.memory_stats(ordinal)
    except RuntimeError:  # A custom allocator keeps no statistics.
        return Cache()
    held = statistics.get("reserved_bytes.all.current", 0)
    idle = held - statistics.get("active_bytes.all.current", 0)
    # Listing the blocks is slow, and only the native allocator can.
    if not find_largest or torch.cuda.get_allocator_backend() != "native":
        return Cache(held, idle, None)
    sizes = (
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == ordinal
        for block in segment["blocks"]
        if block["state"] == "inactive"
    )
    return Cache(held, idle, max(sizes, default=0))


def _cupy_cache(cupy: Any, gpu: Gpu, ordinal: int) -> Cache:
    pool = cupy.get_default_memory_pool()
    with cupy_device(cupy, backend_of(gpu), ordinal):
        idle = pool.free_bytes()
        # CuPy counts its idle blocks but does not list them.
        return Cache(pool.total_bytes(), idle, idle if pool.n_free_blocks() <= 1 else None)
