"""The calls into pyopencl. They run in a child process, since NVIDIA's platform starts CUDA."""

import ctypes
import struct
from typing import Any

from gpuselect._errors import DriverError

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
