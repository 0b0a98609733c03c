"""Every property of a device: its name, its label for people, and where CUDA keeps it."""

# ruff: noqa: RUF009 (_row returns a dataclass field)

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gpuselect._devices.gpu import (
    FEATURES,
    Capability,
    ComputeMode,
    Gpu,
    architecture,
    cores_per_sm,
    supports,
)

Unit = Literal["", "bytes", "kHz", "bits", "flag", "extent"]
Extent = tuple[int, ...]


def _row(label: str, attribute: str = "", unit: Unit = "", axes: str = "") -> Any:
    """`attribute` is CUDA's name without CU_DEVICE_ATTRIBUTE_. Each of `axes` is a suffix."""
    attributes = [f"{attribute}_{axis}" for axis in axes.split()] or attribute.split()
    metadata = {"label": label, "attributes": attributes, "unit": "extent" if axes else unit}
    return field(default=None, repr=False, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class GpuProperties:
    """One device. Sizes are bytes, and whatever is unknown is None."""

    index: int
    name: str
    uuid: str | None = _row("UUID")
    mig_index: int | None = _row("MIG slice")
    fault: str | None = _row("Fault")
    pci_bus_id: str | None = _row("PCI address")

    opencl_id: str | None = _row("PYOPENCL_CTX")
    opencl_version: str | None = _row("OpenCL version")
    vendor: str | None = _row("Vendor")
    device_type: str | None = _row("Type")

    compute_capability: Capability | None = _row("Compute capability")
    architecture: str | None = _row("Architecture")
    features: tuple[str, ...] | None = _row("Features")
    multiprocessors: int | None = _row("Multiprocessors", "MULTIPROCESSOR_COUNT")
    cores_per_multiprocessor: int | None = _row("Cores per multiprocessor")
    cores: int | None = _row("Cores")
    clock_khz: int | None = _row("Highest clock", "CLOCK_RATE", "kHz")

    # NVML's total includes the driver's reservation. Global memory is what a program sees.
    memory_total: int | None = _row("Total memory", unit="bytes")
    global_memory: int | None = _row("Global memory", unit="bytes")
    largest_buffer: int | None = _row("Largest buffer", unit="bytes")
    memory_clock_khz: int | None = _row("Memory clock", "MEMORY_CLOCK_RATE", "kHz")
    memory_bus_width: int | None = _row("Memory bus width", "GLOBAL_MEMORY_BUS_WIDTH", "bits")
    l2_cache: int | None = _row("L2 cache", "L2_CACHE_SIZE", "bytes")
    constant_memory: int | None = _row("Constant memory", "TOTAL_CONSTANT_MEMORY", "bytes")
    shared_memory_per_block: int | None = _row(
        "Shared memory per block", "MAX_SHARED_MEMORY_PER_BLOCK", "bytes"
    )
    shared_memory_per_block_optin: int | None = _row(
        "Shared memory per block, opt-in", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", "bytes"
    )
    shared_memory_per_multiprocessor: int | None = _row(
        "Shared memory per multiprocessor", "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR", "bytes"
    )
    registers_per_block: int | None = _row("Registers per block", "MAX_REGISTERS_PER_BLOCK")
    registers_per_multiprocessor: int | None = _row(
        "Registers per multiprocessor", "MAX_REGISTERS_PER_MULTIPROCESSOR"
    )

    warp_size: int | None = _row("Warp size", "WARP_SIZE")
    max_threads_per_block: int | None = _row("Threads per block", "MAX_THREADS_PER_BLOCK")
    max_threads_per_multiprocessor: int | None = _row(
        "Threads per multiprocessor", "MAX_THREADS_PER_MULTIPROCESSOR"
    )
    max_blocks_per_multiprocessor: int | None = _row(
        "Blocks per multiprocessor", "MAX_BLOCKS_PER_MULTIPROCESSOR"
    )
    max_block: Extent | None = _row("Largest block", "MAX_BLOCK_DIM", axes="X Y Z")
    max_grid: Extent | None = _row("Largest grid", "MAX_GRID_DIM", axes="X Y Z")

    max_texture_1d: int | None = _row("Largest 1D texture", "MAXIMUM_TEXTURE1D_WIDTH")
    max_texture_2d: Extent | None = _row(
        "Largest 2D texture", "MAXIMUM_TEXTURE2D", axes="WIDTH HEIGHT"
    )
    max_texture_3d: Extent | None = _row(
        "Largest 3D texture", "MAXIMUM_TEXTURE3D", axes="WIDTH HEIGHT DEPTH"
    )
    max_texture_1d_layered: Extent | None = _row(
        "Largest 1D texture, by layers", "MAXIMUM_TEXTURE1D_LAYERED", axes="WIDTH LAYERS"
    )
    max_texture_2d_layered: Extent | None = _row(
        "Largest 2D texture, by layers", "MAXIMUM_TEXTURE2D_LAYERED", axes="WIDTH HEIGHT LAYERS"
    )
    max_pitch: int | None = _row("Largest pitch", "MAX_PITCH", "bytes")
    texture_alignment: int | None = _row("Texture alignment", "TEXTURE_ALIGNMENT", "bytes")
    surface_alignment: int | None = _row("Surface alignment", "SURFACE_ALIGNMENT", "bytes")

    copy_engines: int | None = _row("Copy engines", "ASYNC_ENGINE_COUNT")
    concurrent_copy: bool | None = _row("Copies beside kernels", "GPU_OVERLAP", "flag")
    concurrent_kernels: bool | None = _row("Concurrent kernels", "CONCURRENT_KERNELS", "flag")
    kernel_time_limit: bool | None = _row("Time limit on kernels", "KERNEL_EXEC_TIMEOUT", "flag")
    integrated: bool | None = _row("Shares the host's memory", "INTEGRATED", "flag")
    can_map_host_memory: bool | None = _row("Maps host memory", "CAN_MAP_HOST_MEMORY", "flag")
    ecc_enabled: bool | None = _row("ECC", "ECC_ENABLED", "flag")
    unified_addressing: bool | None = _row("Unified addressing", "UNIFIED_ADDRESSING", "flag")
    managed_memory: bool | None = _row("Managed memory", "MANAGED_MEMORY", "flag")
    memory_pools: bool | None = _row("Memory pools", "MEMORY_POOLS_SUPPORTED", "flag")
    compute_preemption: bool | None = _row("Preemption", "COMPUTE_PREEMPTION_SUPPORTED", "flag")
    cooperative_launch: bool | None = _row("Cooperative launch", "COOPERATIVE_LAUNCH", "flag")
    cooperative_multi_device_launch: bool | None = _row(
        "Cooperative launch across GPUs", "COOPERATIVE_MULTI_DEVICE_LAUNCH", "flag"
    )
    multi_gpu_board: bool | None = _row("On a multi-GPU board", "MULTI_GPU_BOARD", "flag")
    compute_mode: ComputeMode | None = _row("Compute mode")
    # The indices of the GPUs whose memory this one can reach.
    peers: tuple[int, ...] | None = _row("Peer access to GPUs")


@dataclass(frozen=True, kw_only=True)
class OpenClPlatform:
    """Devices are named by their `opencl_id`."""

    name: str
    vendor: str
    version: str
    devices: tuple[str, ...]
    default_device: str | None


@dataclass(frozen=True, kw_only=True)
class Query:
    gpus: tuple[GpuProperties, ...]
    driver_version: str | None = None
    cuda_driver_version: str | None = None
    cuda_runtime_version: str | None = None
    platforms: tuple[OpenClPlatform, ...] = ()
    # The `opencl_id` of the default device of the first platform that has one.
    default_device: str | None = None
    # Why devices or properties are missing.
    note: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """What `gpuselect query --json` prints."""
        document = dataclasses.asdict(self)
        for gpu in document["gpus"]:
            gpu["compute_capability"] = gpu["compute_capability"] and str(gpu["compute_capability"])
        return document


def properties_of(gpu: Gpu, answers: Mapping[str, Any]) -> GpuProperties:
    """Join a Gpu's own readings with the driver's other answers, and add what follows."""
    values: dict[str, Any] = {
        key: tuple(each) if isinstance(each, list) else each for key, each in answers.items()
    }
    numbers = gpu.compute_capability or values.get("compute_capability")
    capability = Capability(*numbers) if numbers else None
    cores = cores_per_sm(capability)
    features = [name for name in FEATURES if supports(capability, name)]
    values |= {
        "uuid": gpu.uuid or None,
        "mig_index": gpu.mig_index,
        "fault": gpu.fault,
        "pci_bus_id": gpu.pci_bus_id,
        "opencl_id": gpu.opencl_id,
        "memory_total": gpu.memory_total,
        "compute_mode": gpu.compute_mode or values.get("compute_mode"),
        "compute_capability": capability,
        "architecture": gpu.gfx_target or architecture(capability),
        "features": tuple(features) if capability else None,
        "cores_per_multiprocessor": cores,
        "cores": (cores or 0) * (values.get("multiprocessors") or 0) or None,
    }
    return GpuProperties(index=gpu.index, name=gpu.name, **values)
