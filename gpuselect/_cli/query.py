"""Show every property of each device.

examples:
  gpuselect query
  gpuselect query --short
  gpuselect query --json | jq '.gpus[].multiprocessors'
  gpuselect query --backend opencl
"""

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gpuselect._messages import plural, printable, say
from gpuselect._units import KIB, format_size

if TYPE_CHECKING:
    from gpuselect._devices.properties import GpuProperties, Query

_LABEL_WIDTH = 34


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--short", action="store_true", help="print one line for each device")
    parser.add_argument("--json", action="store_true", help="print every property as JSON")


def main(options: argparse.Namespace) -> int:
    import json

    from gpuselect._devices.query import query_gpus

    query = query_gpus(machine=options.machine, backend=options.backend)
    if options.json:
        print(json.dumps(query.as_dict(), indent=2))
    else:
        for line in map(_summary, query.gpus) if options.short else _report(query):
            print(printable(line))
    if query.note:
        say(query.note)
    return 0


def _title(gpu: "GpuProperties") -> str:
    part = "" if gpu.mig_index is None else f":{gpu.mig_index}"
    return f"GPU {gpu.index}{part}: {gpu.name}"


def _summary(gpu: "GpuProperties") -> str:
    memory = gpu.memory_total or gpu.global_memory
    unit = "SM" if gpu.compute_capability and not gpu.opencl_id else "compute unit"
    parts = [
        _title(gpu),
        gpu.fault,
        _generation(gpu),
        memory and format_size(memory),
        gpu.multiprocessors and plural(gpu.multiprocessors, unit),
        gpu.cores and plural(gpu.cores, "core"),
        gpu.opencl_id and f"OpenCL device {gpu.opencl_id}",
        gpu.uuid,
    ]
    return ", ".join(str(part) for part in parts if part)


def _generation(gpu: "GpuProperties") -> str | None:
    if gpu.compute_capability:
        return f"{gpu.compute_capability} ({gpu.architecture})"
    return None if gpu.architecture == "unknown" else gpu.architecture


def _report(query: "Query") -> Iterator[str]:
    import dataclasses

    if query.driver_version:
        yield (
            f"Driver {query.driver_version}, "
            f"CUDA driver {query.cuda_driver_version or 'unknown'}, "
            f"CUDA runtime {query.cuda_runtime_version or 'unknown'}"
        )
    for number, platform in enumerate(query.platforms):
        yield f"Platform {number}: {platform.name}"
        yield _row("Vendor", platform.vendor)
        yield _row("Version", platform.version)
        yield _row("Devices", platform.devices)
    if query.default_device:
        yield f"Default device: {query.default_device}"
    for gpu in query.gpus:
        yield from ("", _title(gpu))
        for field in dataclasses.fields(gpu):
            value = getattr(gpu, field.name)
            if field.metadata and value is not None:
                yield _row(field.metadata["label"], value, field.metadata["unit"])


def _row(label: str, value: Any, unit: str = "") -> str:
    return f"  {label:<{_LABEL_WIDTH}}{_format(value, unit)}"


def _format(value: Any, unit: str) -> str:
    if unit == "flag":
        return "yes" if value else "no"
    if unit == "bytes":
        return f"{format_size(value)} ({value} bytes)" if value >= KIB else f"{value} bytes"
    if unit == "kHz":
        return f"{value / 1000:.0f} MHz"
    # A Capability is a tuple too, but prints itself.
    if type(value) is tuple:
        return (" x " if unit == "extent" else ", ").join(map(str, value)) or "none"
    return f"{value} {unit}".rstrip()
