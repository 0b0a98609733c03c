"""The memory that PyTorch and CuPy cache in this process. Neither is imported here."""

import contextlib
import sys
from typing import Any, NamedTuple

from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia import cuda, current
from gpuselect._errors import CudaError
from gpuselect._pinning.callers import on_main_thread
from gpuselect._pinning.limits.calls import cupy_device


class Cache(NamedTuple):
    # Taken from the driver, in use or not.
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
        caches.append(_cupy_cache(cupy, ordinal))
    held, idle, largest = zip(*caches, strict=True)
    return Cache(sum(held), sum(idle), None if None in largest else max(largest))


def return_idle_memory(gpu: Gpu) -> None:
    """Give the driver back what the frameworks have cached on a GPU and are not using."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    # A framework that has failed, as after an illegal memory access, must not fail a release too.
    with contextlib.suppress(AttributeError, RuntimeError, CudaError):
        ordinal = _ordinal_if_in_use(gpu)
        with contextlib.ExitStack() as undo:
            if ordinal is not None:
                # Freeing memory in a thread that has no current device makes a context on device 0.
                undo.callback(current.restore_context, current.current_context())
                current.set_device(ordinal)
            # On the main thread PyTorch is asked in any case, since it may be using AMD's driver.
            if torch and torch.cuda.is_initialized() and (ordinal is not None or on_main_thread()):
                torch.cuda.empty_cache()
            if cupy and ordinal is not None:
                cupy.get_default_memory_pool().free_all_blocks()


def _ordinal_if_in_use(gpu: Gpu) -> int | None:
    """The GPU's ordinal, if a framework is imported and this process has a context there."""
    if not (sys.modules.get("torch") or sys.modules.get("cupy")) or not cuda.has_started():
        return None
    ordinal = cuda.ordinal_of(gpu.uuid)
    if ordinal is None:
        return None
    # Without a context nothing is cached, and asking CuPy would make one.
    _, has_context = cuda.call("cuDevicePrimaryCtxGetState", cuda.call("cuDeviceGet", ordinal))
    return ordinal if has_context else None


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
