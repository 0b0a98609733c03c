"""The back end for OpenCL devices: pyopencl lists them, and PYOPENCL_CTX selects them."""

import ctypes
import dataclasses
import functools
import importlib.util
import os
import struct
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuselect._base.errors import DriverError, Finding, Problem, UsageError, fault, ok
from gpuselect._base.helpers import ask_child
from gpuselect._base.messages import plural
from gpuselect._devices import sysfs
from gpuselect._devices.backend import Backend, Checks, Machine, Mps, find_backend
from gpuselect._devices.gpu import Gpu, uuid_key
from gpuselect._devices.locality import SysfsTopology
from gpuselect._devices.properties import OpenClPlatform, Query, properties_of

_CONTEXT_VARIABLE = "PYOPENCL_CTX"
_PROBE_TIMEOUT = 30


class OpenClBackend(Backend):
    """OpenCL reports no memory use, so readings come from the back end of the cards' vendor."""

    name = "opencl"
    mask_names = (_CONTEXT_VARIABLE,)
    has_ordinals = False
    mps = Mps("MPS is a part of CUDA, and the backend is opencl")

    def masks_that_limit_reading(self) -> tuple[str, ...]:
        return MASKS

    def can_use(self, gpu: Gpu) -> bool:
        return gpu.opencl_id is not None

    def why_no_gpu(self) -> Problem:
        return Problem("no GPU was found through OpenCL", "run `gpuselect doctor --backend opencl`")

    def read(self, timeout: float | None = None) -> Machine:
        cards = read_cards(timeout)
        return Machine(read_devices(cards.gpus), cards.topology, self)

    def read_again(self, gpu: Gpu) -> Gpu:
        return _vendor_backend().read_again(gpu)

    def free_memory(self, gpu: Gpu) -> int | None:
        return _vendor_backend().free_memory(gpu)

    def utilization(self, gpu: Gpu) -> int | None:
        return _vendor_backend().utilization(gpu)

    def probe(self, gpu: Gpu) -> str | None:
        if gpu.fault:
            return gpu.fault
        try:
            ask_child(make_context, gpu.opencl_id, timeout=_PROBE_TIMEOUT)
        except DriverError as error:
            return f"it gives no context: {error}"
        return None

    def close(self) -> None:
        _vendor_backend().close()

    def needs_reset(self) -> bool:
        return _vendor_backend().needs_reset()

    def visible_gpus(self, machine: Machine, environment: Mapping[str, str]) -> list[Gpu]:
        # A vendor's platform applies that vendor's mask itself, before it lists its devices.
        return list(machine.gpus)

    def mask_variables(
        self, gpus: Sequence[Gpu], machine: Machine, ids: str | None, environment: Mapping[str, str]
    ) -> dict[str, str]:
        # A context cannot span platforms, so it takes the devices of the first one's platform.
        places = [(gpu.opencl_id or "").partition(":") for gpu in gpus]
        platform = places[0][0]
        devices = ",".join(device for each, _, device in places if each == platform)
        return {_CONTEXT_VARIABLE: f"{platform}:{devices}"}

    def query(self) -> "Query":
        return _query(read_cards().gpus)

    def checks(self, source: Backend) -> Checks:
        return {"opencl": lambda: _check_devices(source.read())}


@functools.cache
def _vendor_backend() -> Backend:
    return find_backend(None, None)


def _check_devices(machine: Machine) -> Iterator[Finding]:
    if machine.gpus:
        yield ok(f"OpenCL shows {plural(len(machine.gpus), 'device')}")
    else:
        yield fault("OpenCL shows no device", "install your GPU's OpenCL driver")


# OpenCL's devices as Gpus. A card that its vendor's back end shows too keeps that identity.

_NVIDIA = 0x10DE
MASKS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")

# As `list_platforms` gives them.
Platforms = Sequence[dict[str, Any]]


def read_devices(cards: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """One Gpu for each device, by index. Of several platforms that show it, the first is used."""
    gpus: dict[str, Gpu] = {}
    for gpu in identify(cached_platforms(), cards):
        gpus.setdefault(gpu.uuid, gpu)
    return tuple(sorted(gpus.values(), key=lambda gpu: (gpu.index, gpu.mig_index or 0)))


def read_cards(timeout: float | None = None) -> Machine:
    """The cards as their vendor's own driver shows them."""
    try:
        return _vendor_backend().read(timeout)
    except DriverError:
        # Without NVML, an NVIDIA card would get a second identity, and so a second claim.
        devices = (device for platform in cached_platforms() for device in platform["devices"])
        if any(device["vendor_id"] == _NVIDIA for device in devices):
            raise
        return Machine((), SysfsTopology(), _vendor_backend())


def cached_platforms() -> Platforms:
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
        return list(ask_child(list_platforms))
    except DriverError as error:
        raise DriverError(f"OpenCL lists no devices ({error})", "check that clinfo works") from None


# The calls into pyopencl. They run in a child process, since NVIDIA's platform starts CUDA.

_DEVICE_UUID_KHR = 0x106A
_PCI_BUS_INFO_KHR = 0x410F
_PCI_BUS_NV, _PCI_SLOT_NV, _PCI_DOMAIN_NV = 0x4008, 0x4009, 0x400A


def list_platforms() -> list[dict[str, Any]]:
    """Every platform with its devices, in the order by which PYOPENCL_CTX counts."""
    import pyopencl

    try:
        platforms = pyopencl.get_platforms()
    except pyopencl.Error as error:
        if error.code == pyopencl.status_code.PLATFORM_NOT_FOUND_KHR:
            return []
        raise DriverError(str(error)) from None
    return [_describe_platform(platform, number) for number, platform in enumerate(platforms)]


def make_context(opencl_id: str) -> None:
    import pyopencl

    platform, device = map(int, opencl_id.split(":"))
    try:
        context = pyopencl.Context([pyopencl.get_platforms()[platform].get_devices()[device]])
        pyopencl.CommandQueue(context).finish()
    except IndexError:
        raise DriverError(f"OpenCL has no device {opencl_id}") from None
    except pyopencl.Error as error:
        raise DriverError(str(error)) from None


def raw_info(device: Any, parameter: int, layout: str) -> tuple[Any, ...] | None:
    """A device property unpacked by `struct`, for those that pyopencl refuses to ask for."""
    from pyopencl import _cl

    # Looking the function up in pyopencl's library finds the OpenCL loader that pyopencl uses.
    get_info = ctypes.CDLL(_cl.__file__).clGetDeviceInfo
    value = ctypes.create_string_buffer(struct.calcsize(layout))
    size = ctypes.c_size_t(len(value))
    failed = get_info(ctypes.c_void_p(device.int_ptr), parameter, size, value, None)
    return None if failed else struct.unpack(layout, value.raw)


def _describe_platform(platform: Any, number: int) -> dict[str, Any]:
    import pyopencl

    def devices_of(kind: int) -> list[Any]:
        # A platform whose hardware is absent must not hide the others.
        try:
            return list(platform.get_devices(kind))
        except pyopencl.Error:
            return []

    devices = devices_of(pyopencl.device_type.ALL)
    defaults = [each for each in devices_of(pyopencl.device_type.DEFAULT) if each in devices]
    default = devices.index(defaults[0]) if defaults else 0
    return {
        "name": platform.name.strip(),
        "vendor": platform.vendor.strip(),
        "version": platform.version.strip(),
        "default_device": f"{number}:{default}" if devices else None,
        "devices": [
            _describe_device(device, f"{number}:{place}") for place, device in enumerate(devices)
        ],
    }


def _describe_device(device: Any, opencl_id: str) -> dict[str, Any]:
    import pyopencl

    extensions = device.extensions.split()
    uuid = raw_info(device, _DEVICE_UUID_KHR, "16s") if "cl_khr_device_uuid" in extensions else None
    kinds = ("GPU", "CPU", "ACCELERATOR")
    kind = next((k for k in kinds if device.type & getattr(pyopencl.device_type, k)), "OTHER")
    return {
        "opencl_id": opencl_id,
        "name": device.name.strip(),
        "vendor_id": device.vendor_id,
        "uuid": uuid[0].hex() if uuid and any(uuid[0]) else None,
        "pci_bus_id": _pci_bus_id(device, extensions),
        # The keys are the names of GpuProperties' fields.
        "properties": {
            "device_type": kind.lower(),
            "vendor": device.vendor.strip(),
            "opencl_version": device.version.strip(),
            "global_memory": device.global_mem_size,
            "largest_buffer": device.max_mem_alloc_size,
            "multiprocessors": device.max_compute_units,
            "clock_khz": device.max_clock_frequency * 1000 or None,
            "constant_memory": device.max_constant_buffer_size,
            "shared_memory_per_block": device.local_mem_size,
            "max_threads_per_block": device.max_work_group_size,
            "ecc_enabled": bool(device.error_correction_support),
        },
    }


def _pci_bus_id(device: Any, extensions: list[str]) -> str | None:
    """The address as NVML writes it."""
    address = None
    if "cl_khr_pci_bus_info" in extensions:
        address = raw_info(device, _PCI_BUS_INFO_KHR, "4I")
    if address is None and "cl_nv_device_attribute_query" in extensions:
        bus, slot = raw_info(device, _PCI_BUS_NV, "I"), raw_info(device, _PCI_SLOT_NV, "I")
        domain = raw_info(device, _PCI_DOMAIN_NV, "I") or (0,)
        if bus and slot:
            address = (*domain, *bus, *divmod(slot[0], 8))
    return None if address is None else "{:08X}:{:02X}:{:02X}.{:X}".format(*address)


# Everything that OpenCL says about its platforms and devices.


def _query(cards: Sequence[Gpu]) -> Query:
    listed = cached_platforms()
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
