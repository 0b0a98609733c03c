"""The memory that PyTorch and CuPy cache in this process. Neither is imported here."""

import contextlib
import sys
from typing import Any, NamedTuple

from gpuselect._devices.backend import backend_of
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import GpuSelectError
from gpuselect._pinning.limits.calls import cupy_device
from gpuselect._pinning.pinned_claims import on_main_thread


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
