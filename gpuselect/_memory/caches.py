"""What the caching allocators of PyTorch and CuPy hold in this process. Neither is imported."""

import sys
from typing import Any, NamedTuple

from gpuselect._devices import cuda
from gpuselect._devices.gpu import Gpu
from gpuselect._pinning.limits.calls import cupy_device


class Cache(NamedTuple):
    # Taken from the driver, in use or not.
    held: int = 0
    idle: int = 0
    largest_idle_block: int | None = 0


def read_caches(gpu: Gpu, *, find_largest: bool) -> Cache:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if not (torch or cupy) or not cuda.has_started():
        return Cache()
    ordinal = cuda.ordinal_of(gpu.uuid)
    if ordinal is None:
        return Cache()
    # Without a context nothing is cached, and asking CuPy would make one.
    _, has_context = cuda.call("cuDevicePrimaryCtxGetState", cuda.call("cuDeviceGet", ordinal))
    if not has_context:
        return Cache()

    caches = [Cache()]
    if torch and torch.cuda.is_initialized():
        caches.append(_torch_cache(torch, ordinal, find_largest))
    if cupy:
        caches.append(_cupy_cache(cupy, ordinal))
    held, idle, largest = zip(*caches, strict=True)
    return Cache(sum(held), sum(idle), None if None in largest else max(largest))


def _torch_cache(torch: Any, ordinal: int, find_largest: bool) -> Cache:
    try:
        statistics = torch.cuda.memory_stats(ordinal)
    except RuntimeError:  # A custom allocator keeps none.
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


def _cupy_cache(cupy: Any, ordinal: int) -> Cache:
    pool = cupy.get_default_memory_pool()
    with cupy_device(cupy, ordinal):
        idle = pool.free_bytes()
        # CuPy counts its idle blocks but does not list them.
        return Cache(pool.total_bytes(), idle, idle if pool.n_free_blocks() <= 1 else None)
