"""A claimed GPU's memory pool: CUDA's stream-ordered allocator, limited to the claim's budget."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from gpuselect._base.errors import CudaError, MemoryLimitError, UsageError
from gpuselect._base.messages import say
from gpuselect._base.units import MIB, format_size, parse_bytes, parse_size, size_in_bytes
from gpuselect._devices.gpu import ClaimedGpu, short_name
from gpuselect._devices.nvidia import cuda
from gpuselect._memory.ledger import BOOKS_LOCK, UNTAGGED, MemoryLedger
from gpuselect._pinning.allocators import allocator_limit
from gpuselect._pinning.pinned_claims import current_gpu, on_release

# The driver grows a pool in steps of this size.
_GROWTH_STEP = 32 * MIB
_KEEP_EVERYTHING = 2**64 - 1

# Keyed by id() of the ClaimedGpu, because two claims on one card each have their own pool.
_pools: dict[int, "MemoryPool"] = {}
_pools_lock = threading.Lock()


def memory_pool(
    gpu: ClaimedGpu | None = None,
    *,
    initial_size: int | str = 0,
    ledger: MemoryLedger | None = None,
) -> "MemoryPool":
    """The pool of a claimed GPU, by default the caller's. The first call makes it."""
    if gpu is None:
        gpu = current_gpu()
    if not isinstance(gpu, ClaimedGpu) or gpu.ordinal is None:
        raise UsageError("a pool needs a claimed CUDA GPU", "ask inside `with claim_best_gpu():`")
    if id(gpu) not in _pools:
        # This also refuses a GPU whose claim has ended.
        on_release(gpu, lambda: _close_pool_of(gpu))
    with _pools_lock:
        pool = _pools.get(id(gpu))
        if pool is None or pool.closed:
            pool = _pools[id(gpu)] = MemoryPool(gpu, initial_size, ledger)
        elif initial_size or ledger not in (None, pool.ledger):
            raise UsageError(
                f"GPU {short_name(gpu)} already has its pool",
                "give initial_size and ledger in the first call only, or close the pool first",
            )
        return pool


def _close_pool_of(gpu: ClaimedGpu) -> None:
    with _pools_lock:
        pool = _pools.pop(id(gpu), None)
    try:
        if pool:
            pool.close()
    except CudaError as error:
        # Once a kernel has crashed, every CUDA call fails. Raising would hide the job's own error.
        say(f"the pool of GPU {short_name(gpu)} did not close cleanly: {error}")


def _own_ledger(gpu: ClaimedGpu, limit: int | None) -> MemoryLedger:
    """A ledger with the pool's limit, or with that of GPUSELECT_LEDGER_LIMITS if it is lower."""
    ledger = MemoryLedger()
    if limit:
        ledger.set_limit(gpu, min(limit, ledger.limit(gpu) or limit))
    return ledger


class _Allocation(NamedTuple):
    pointer: int
    size: int
    tag: str
    stream: int


class MemoryPool:
    """Get one from `memory_pool`. It closes when its claim ends."""

    def __init__(
        self, gpu: ClaimedGpu, initial_size: int | str, ledger: MemoryLedger | None
    ) -> None:
        self.gpu = gpu
        self.limit = allocator_limit(gpu.memory_budget) if gpu.memory_budget else None
        self.ledger = ledger or _own_ledger(gpu, self.limit)
        self.used = 0
        self.closed = False
        # Keyed by serial number and not by address, because the driver reuses addresses.
        self._allocations: dict[int, _Allocation] = {}
        self._serials = itertools.count()

        initial = size_in_bytes(parse_size(initial_size), self.limit or gpu.memory_total or 0)
        self._check_limit(initial)
        with contextlib.ExitStack() as undo:
            device = cuda.call("cuDeviceGet", self._start_cuda())
            self._context = cuda.call("cuDevicePrimaryCtxRetain", device)
            undo.callback(cuda.call, "cuDevicePrimaryCtxRelease", device)
            with self._in_context():
                self._handle = cuda.call("cuMemPoolCreate", self._properties())
                undo.callback(cuda.call, "cuMemPoolDestroy", self._handle)
                self._keep_freed_memory()
                if initial:
                    self._fill(initial)
            self._driver_resources = undo.pop_all()

    def allocate(self, size: int | str, tag: str = UNTAGGED, *, stream: int = 0) -> "PoolBuffer":
        """Allocate a buffer, or raise MemoryLimitError. `stream` is a CUDA stream's handle."""
        amount = parse_bytes(size)
        if amount <= 0:
            raise UsageError(f"cannot allocate {size!r} bytes", "give a size above zero")
        with BOOKS_LOCK:
            if self.closed:
                raise UsageError("this pool is closed", "get another from memory_pool() in a claim")
            self._check_limit(amount)
            self.ledger.add(self.gpu, amount, tag)
            try:
                with self._in_context():
                    pointer = self._take(amount, stream)
            except BaseException:
                self.ledger.remove(self.gpu, amount, tag)
                raise
            serial = next(self._serials)
            self._allocations[serial] = allocation = _Allocation(pointer, amount, tag, stream)
            self.used += amount
            return PoolBuffer(self, serial, allocation)

    def close(self) -> None:
        """Wait for the GPU, free every buffer that is left, and give the memory back."""
        with BOOKS_LOCK:
            if self.closed:
                return
            self.closed = True
            left, self._allocations = self._allocations, {}
            for allocation in left.values():
                self._unbook(allocation)
        with self._driver_resources, self._in_context():
            # The buffers' streams may have been destroyed. Once all work is done, the buffers can
            # be freed on the default stream instead.
            cuda.call("cuCtxSynchronize")
            for allocation in left.values():
                cuda.call("cuMemFreeAsync", allocation.pointer, 0)
            # Until the frees are done, destroying the pool gives nothing back.
            cuda.call("cuCtxSynchronize")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start_cuda(self) -> int:
        if self.gpu.gfx_target:
            raise UsageError("memory_pool needs an NVIDIA GPU", "use your framework's allocator")
        ordinal = cuda.ordinal_of(self.gpu.uuid)
        if ordinal is None:
            raise UsageError(
                f"CUDA cannot see the claimed GPU {short_name(self.gpu)}",
                "leave CUDA_VISIBLE_DEVICES as the claim set it, and GPUSELECT_MACHINE unset",
            )
        return ordinal

    def _properties(self) -> Any:
        driver = cuda.driver()
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = int(cuda.call("cuCtxGetDevice"))
        # Our count of bytes misses the gaps between buffers. From CUDA 12.2 the driver can limit
        # the pool's real size.
        if self.limit and cuda.call("cuDriverGetVersion") >= 12020:
            # Round up, or padding would keep the caller from ever using the whole limit.
            properties.maxSize = (self.limit // _GROWTH_STEP + 1) * _GROWTH_STEP
        return properties

    def _keep_freed_memory(self) -> None:
        # By default a pool empties itself at every synchronisation.
        driver = cuda.driver()
        threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        everything = driver.cuuint64_t(_KEEP_EVERYTHING)
        cuda.call("cuMemPoolSetAttribute", self._handle, threshold, everything)

    def _fill(self, size: int) -> None:
        free, _ = cuda.call("cuMemGetInfo")
        if size > free:
            raise MemoryLimitError(
                f"the pool's initial size, {format_size(size)}, is more than the "
                f"{format_size(free)} free on GPU {short_name(self.gpu)}",
                "start smaller",
            )
        cuda.call("cuMemFreeAsync", self._take(size, 0), 0)
        cuda.call("cuCtxSynchronize")

    def _check_limit(self, size: int) -> None:
        if self.limit and self.used + size > self.limit:
            raise MemoryLimitError(
                f"{format_size(size)} does not fit in the pool of GPU {short_name(self.gpu)}, "
                f"with {format_size(self.used)} in use and a limit of {format_size(self.limit)} "
                "(the budget less the CUDA context)",
                "free buffers, or claim more memory",
            )

    def _take(self, size: int, stream: int) -> int:
        try:
            return int(cuda.call("cuMemAllocFromPoolAsync", size, self._handle, stream))
        except CudaError as error:
            if error.name != "CUDA_ERROR_OUT_OF_MEMORY":
                raise
            raise MemoryLimitError(
                f"the driver has no room for {format_size(size)} in the pool of GPU "
                f"{short_name(self.gpu)}",
                "free buffers, or see who uses it in `gpuselect status`",
            ) from error

    def _free(self, serial: int) -> None:
        with BOOKS_LOCK:
            if allocation := self._allocations.pop(serial, None):
                self._unbook(allocation)
                with self._in_context():
                    cuda.call("cuMemFreeAsync", allocation.pointer, allocation.stream)

    def _unbook(self, allocation: _Allocation) -> None:
        self.used -= allocation.size
        self.ledger.remove(self.gpu, allocation.size, allocation.tag)

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """Make the pool's GPU current for the block, and then restore the thread's own device."""
        cuda.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            cuda.call("cuCtxPopCurrent")


class PoolBuffer:
    """GPU memory that is freed by `close`, by garbage collection, or when its pool closes."""

    def __init__(self, pool: MemoryPool, serial: int, allocation: _Allocation) -> None:
        self.size = allocation.size
        self.tag = allocation.tag
        self._pool = pool
        self._allocation = allocation
        self._finalizer = weakref.finalize(self, pool._free, serial)
        # At exit the driver frees everything, and may already have shut down.
        self._finalizer.atexit = False

    @property
    def closed(self) -> bool:
        return self._pool.closed or not self._finalizer.alive

    @property
    def pointer(self) -> int:
        if self.closed:
            raise UsageError("this buffer has been freed", "use it only while its claim lasts")
        return self._allocation.pointer

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Lets torch.as_tensor and cupy.asarray view the bytes without a copy."""
        return {
            "version": 3,
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.pointer, False),
            # The protocol writes the default stream as 1.
            "stream": self._allocation.stream or 1,
        }

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
