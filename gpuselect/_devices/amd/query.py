"""The properties of AMD's GPUs that KFD lists."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpuselect._devices import sysfs
from gpuselect._devices.amd.nodes import Node
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.properties import Query, properties_of
from gpuselect._units import KIB


def query(gpus: Sequence[Gpu], nodes: Mapping[str, Node], no_gpu_message: str) -> Query:
    return Query(
        gpus=tuple(properties_of(gpu, _answers(nodes[gpu.uuid].properties)) for gpu in gpus),
        # Only a driver that was installed apart from the kernel has a version of its own.
        driver_version=sysfs.read_text(sysfs.path("sys/module/amdgpu/version")) or None,
        note=None if gpus else no_gpu_message,
    )


def _answers(kfd: Mapping[str, int]) -> dict[str, Any]:
    """KFD's figures under their names in GpuProperties. A multiprocessor is a compute unit."""
    per_unit = kfd.get("simd_per_cu")
    return {
        "vendor": "AMD",
        "multiprocessors": kfd["simd_count"] // per_unit if per_unit else None,
        "clock_khz": kfd.get("max_engine_clk_fcompute", 0) * 1000 or None,
        "warp_size": kfd.get("wave_front_size"),
        "shared_memory_per_block": kfd.get("lds_size_in_kb", 0) * KIB or None,
    }
