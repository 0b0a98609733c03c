"""Everything that OpenCL says about its platforms and devices."""

from collections.abc import Sequence

from gpuselect._devices.gpu import Gpu
from gpuselect._devices.opencl.devices import identify
from gpuselect._devices.opencl.devices import platforms as list_platforms
from gpuselect._devices.properties import OpenClPlatform, Query, properties_of


def query(cards: Sequence[Gpu]) -> Query:
    listed = list_platforms()
    devices = {device["opencl_id"]: device for each in listed for device in each["devices"]}
    platforms = tuple(
        OpenClPlatform(
            name=each["name"],
            vendor=each["vendor"],
            version=each["version"],
            devices=tuple(device["opencl_id"] for device in each["devices"]),
            default_device=each["default_device"],
        )
        for each in listed
    )
    return Query(
        gpus=tuple(
            properties_of(gpu, devices[gpu.opencl_id]["properties"])
            for gpu in identify(listed, cards)
        ),
        platforms=platforms,
        default_device=next((each.default_device for each in platforms if each.devices), None),
        note=None if devices else "OpenCL finds no device; install a driver for it, such as PoCL",
    )
