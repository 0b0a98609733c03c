"""OpenCL's devices as Gpus. A card that its vendor's back end shows too keeps that identity."""

import dataclasses
import functools
import importlib.util
import os
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gpuselect._devices import child, sysfs
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu, Machine, uuid_key
from gpuselect._devices.locality import SysfsTopology
from gpuselect._devices.opencl import driver
from gpuselect._errors import DriverError, UsageError

_NVIDIA = 0x10DE
MASKS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")

# As `driver.list_platforms` gives them.
Platforms = Sequence[dict[str, Any]]


def read(cards: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """One Gpu for each device, by index. Of several platforms that show it, the first is used."""
    gpus: dict[str, Gpu] = {}
    for gpu in identify(platforms(), cards):
        gpus.setdefault(gpu.uuid, gpu)
    return tuple(sorted(gpus.values(), key=lambda gpu: (gpu.index, gpu.mig_index or 0)))


def read_cards(vendor_backend: Backend, timeout: float | None = None) -> Machine:
    """The cards as their vendor's own driver shows them."""
    try:
        return vendor_backend.read(timeout)
    except DriverError:
        # Without NVML, an NVIDIA card would get a second identity, and so a second claim.
        devices = (device for platform in platforms() for device in platform["devices"])
        if any(device["vendor_id"] == _NVIDIA for device in devices):
            raise
        return Machine((), SysfsTopology(), vendor_backend)


def platforms() -> Platforms:
    return _ask_platforms(*map(os.environ.get, MASKS))


def identify(listed: Platforms, cards: Sequence[Gpu]) -> list[Gpu]:
    """Give each device the UUID of its card, or one of its own if no other back end shows it.

    A claim through OpenCL and a claim through CUDA then exclude each other.
    """
    gpus = []
    first_index = max((card.index for card in cards), default=-1) + 1
    indices: dict[str, int] = {}
    for platform in listed:
        twins: Counter[str] = Counter()
        for device in platform["devices"]:
            matches = _matching_cards(device, cards)
            # The name must not depend on the order of platforms, which varies between processes.
            key = device["pci_bus_id"] or device["uuid"] or f"{platform['name']}/{device['name']}"
            twins[key] += 1
            name = f"OCL-{uuid.uuid5(uuid.NAMESPACE_OID, f'{key}/{twins[key]}')}"
            if len(matches) == 1:
                card = dataclasses.replace(matches[0], opencl_id=device["opencl_id"])
                gpus.append(dataclasses.replace(card, _alias=name) if card.gfx_target else card)
                continue
            gpus.append(
                Gpu(
                    index=indices.setdefault(name, first_index + len(indices)),
                    uuid=name,
                    name=device["name"],
                    memory_total=device["properties"]["global_memory"],
                    pci_bus_id=device["pci_bus_id"],
                    opencl_id=device["opencl_id"],
                    fault="OpenCL does not say which MIG slice or partition it is"
                    if matches
                    else None,
                )
            )
    return gpus


def _matching_cards(device: dict[str, Any], cards: Sequence[Gpu]) -> list[Gpu]:
    address = device["pci_bus_id"] and sysfs.pci_address(device["pci_bus_id"])
    return [card for card in cards if uuid_key(card.uuid) == device["uuid"]] or [
        card for card in cards if address and sysfs.pci_address(card.pci_bus_id or "") == address
    ]


@functools.cache
def _ask_platforms(*_masks: str | None) -> Platforms:
    """The vendors' platforms obey their masks, so the answer is kept for these masks only."""
    if importlib.util.find_spec("pyopencl") is None:
        raise UsageError("the OpenCL backend needs pyopencl", "run `pip install pyopencl`")
    try:
        return list(child.ask(driver.list_platforms))
    except DriverError as error:
        raise DriverError(f"OpenCL lists no devices ({error})", "check that clinfo works") from None
