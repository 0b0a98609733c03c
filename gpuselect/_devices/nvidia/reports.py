"""What `gpuselect query` and `gpuselect doctor` say about NVIDIA's GPUs."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from gpuselect._base.errors import CudaError, DriverError, Finding, fault, ok, warning
from gpuselect._base.helpers import ask_child
from gpuselect._base.messages import plural
from gpuselect._devices.backend import Backend, Machine, judge_mask
from gpuselect._devices.gpu import FORBIDDEN, NO_SLICES, Gpu, name_gpus, short_name, uuid_key
from gpuselect._devices.nvidia import cuda, nvml
from gpuselect._devices.nvidia.backend import ORDER, visible_gpus
from gpuselect._devices.nvidia.cuda import MASK
from gpuselect._devices.nvidia.nvml import Ailment, pynvml
from gpuselect._devices.properties import GpuProperties, Query, properties_of

# Everything that NVML and CUDA say about the GPUs, without starting CUDA in the caller.


def query(machine: Machine) -> Query:
    gpus = machine.gpus
    working = {uuid_key(gpu.uuid): gpu for gpu in gpus if not gpu.fault}
    answer: dict[str, Any] = {}
    found: dict[str, dict[str, Any]] = {}
    note = None if gpus else str(machine.backend.why_no_gpu())
    try:
        if working:
            answer = _ask_cuda(None)
            found |= answer["devices"]
        # A process may not see all MIG slices at once, so the others are asked one by one.
        if any(gpu.mig_index is not None for gpu in gpus):
            for key in working.keys() - found.keys():
                found |= _ask_cuda(working[key].uuid)["devices"]
        if unseen := [short_name(gpu) for key, gpu in working.items() if key not in found]:
            note = f"CUDA does not show GPU {', '.join(unseen)}, so only NVML's view is given"
    except DriverError as error:
        note = f"only NVML's view is given: {error}"

    def properties(gpu: Gpu) -> GpuProperties:
        values = dict(found.get(uuid_key(gpu.uuid), {}))
        if values:
            values["peers"] = sorted({working[k].index for k in values["peers"] if k in working})
        return properties_of(gpu, values)

    return Query(
        gpus=tuple(map(properties, gpus)),
        driver_version=nvml.WATCHDOG.call(nvml.driver_version),
        cuda_driver_version=answer.get("driver"),
        cuda_runtime_version=answer.get("runtime"),
        note=note,
    )


@functools.cache
def _ask_cuda(mask: str | None) -> dict[str, Any]:
    environment = {name: value for name, value in os.environ.items() if name != MASK}
    if mask is not None:
        environment[MASK] = mask
    return dict(ask_child(read_cuda_properties, environment=environment))


# Reading GpuProperties from CUDA. This starts CUDA, so it runs in a child process.

_COMPUTE_MODES: dict[int | None, str] = {0: "default", 2: "prohibited", 3: "exclusive-process"}


def read_cuda_properties() -> dict[str, Any]:
    """CUDA's versions, and the devices by `uuid_key`, with no context. Raises CudaError."""
    keys = cuda.visible_devices()
    devices = {key: cuda.call("cuDeviceGet", ordinal) for ordinal, key in enumerate(keys)}
    return {
        "driver": _version_text(_optional("cuDriverGetVersion")),
        "runtime": _version_text(_runtime_version()),
        "devices": {key: _read_device(key, devices) for key in keys},
    }


def _read_device(key: str, devices: Mapping[str, Any]) -> dict[str, Any]:
    device = devices[key]
    values: dict[str, Any] = {
        "global_memory": _optional("cuDeviceTotalMem", device),
        "compute_capability": _attributes(
            device, "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"
        ),
        "compute_mode": _COMPUTE_MODES.get(_attribute(device, "COMPUTE_MODE")),
        "peers": [
            other
            for other in devices
            if other != key and _optional("cuDeviceCanAccessPeer", device, devices[other])
        ],
    }
    for field in dataclasses.fields(GpuProperties):
        names, unit = field.metadata.get("attributes"), field.metadata.get("unit")
        if names and (found := _attributes(device, *names)):
            single = bool(found[0]) if unit == "flag" else found[0]
            values[field.name] = found if unit == "extent" else single
    return values


def _attributes(device: Any, *names: str) -> list[int | None] | None:
    values = [_attribute(device, name) for name in names]
    return None if None in values else values


def _attribute(device: Any, name: str) -> int | None:
    """None if either the binding or the driver is too old or too new to know the name."""
    attribute = getattr(cuda.driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}", None)
    return None if attribute is None else _optional("cuDeviceGetAttribute", attribute, device)


def _optional(function: str, *arguments: Any) -> int | None:
    try:
        return int(cuda.call(function, *arguments))
    except CudaError:
        return None


def _runtime_version() -> int | None:
    """The version of the installed libcudart. cuda-bindings may be built against another."""
    try:
        from cuda.bindings import runtime

        status, version = runtime.getLocalRuntimeVersion()
    except (ImportError, RuntimeError):
        return None
    return None if status else int(version)


def _version_text(version: int | None) -> str | None:
    return f"{version // 1000}.{version % 1000 // 10}" if version else None


# Checks of the driver, its libraries, the GPUs and the mask.

# Without persistence mode, CUDA takes seconds for each GPU.
_CUDA_PATIENCE = 45
_IN_A_CONTAINER = "in a container, start it with --gpus all"


def check_driver(machine: Machine) -> Iterator[Finding]:
    count = plural(len(machine.gpus), "GPU")
    version = nvml.WATCHDOG.call(nvml.driver_version)
    if machine.gpus:
        yield ok(f"NVIDIA driver {version or 'of unknown version'}, {count}")
    elif version:
        yield fault(f"driver {version} shows no GPU", f"see `nvidia-smi`; {_IN_A_CONTAINER}")
    elif cuda.lacks_nvml():
        yield fault(*machine.backend.why_no_gpu())
    else:
        yield fault(
            "no NVIDIA driver is loaded, or libnvidia-ml.so.1 is not on the library path",
            f"install the driver; {_IN_A_CONTAINER}; to try without GPUs, add --machine dgx-a100",
        )


def check_libraries(backend: Backend) -> Iterator[Finding]:
    for package in ("nvidia-ml-py", "cuda-bindings"):
        try:
            yield ok(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            yield fault(f"{package} is not installed", f"run `pip install {package}`")
    if backend.is_real:
        yield from _check_cuda([gpu for gpu in backend.read().gpus if not gpu.fault])


def _check_cuda(gpus: list[Gpu]) -> Iterator[Finding]:
    if not gpus:
        return
    unmasked = {name: value for name, value in os.environ.items() if name != MASK}
    try:
        seen = ask_child(cuda.visible_devices, environment=unmasked, timeout=_CUDA_PATIENCE)
    except DriverError as error:
        yield fault(
            f"CUDA does not start: {error}",
            "check that libcuda.so.1 is the driver's own, not a stub on LD_LIBRARY_PATH, that "
            "nvidia_uvm is loaded, and that nvidia-fabricmanager runs on an NVSwitch machine",
        )
        return
    # A process may not see all MIG slices at once.
    has_slices = any(gpu.mig_index is not None for gpu in gpus)
    unseen = [gpu for gpu in gpus if uuid_key(gpu.uuid) not in seen]
    if unseen and not (has_slices and seen):
        yield fault(
            f"NVML shows GPU {name_gpus(unseen)}, but CUDA does not",
            "check the permissions of /dev/nvidia*, and look in `dmesg` for Xid errors",
        )
    else:
        yield ok(f"CUDA starts, and sees {plural(len(seen), 'GPU')}")


def check_gpus(machine: Machine) -> Iterator[Finding]:
    well = []
    for gpu in machine.gpus:
        findings = list(_check_gpu(gpu, is_real=machine.backend.is_real))
        yield from (each._replace(text=f"GPU {short_name(gpu)}: {each.text}") for each in findings)
        if not findings:
            well.append(gpu)
    if well:
        yield ok(f"GPU {name_gpus(well)}: no fault is reported")


def _check_gpu(gpu: Gpu, is_real: bool) -> Iterator[Finding]:
    faults, repairs = nvml.WATCHDOG.call(lambda: _read_ailments(gpu)) if is_real else ([], [])
    if gpu.fault == FORBIDDEN:
        yield warning(gpu.fault, "unless a scheduler means it so, check access to /dev/nvidia*")
    elif gpu.fault == NO_SLICES:
        yield warning(gpu.fault, "make slices with `nvidia-smi mig -cgi`, or turn MIG off")
    elif gpu.fault:
        unknown = "look in `dmesg` for Xid errors, then reset the GPU or reboot"
        remedies = dict.fromkeys(each.remedy.format(index=gpu.index) for each in faults)
        yield fault(gpu.fault, ", and ".join(remedies) or unknown)
    for each in repairs:
        yield warning(each.text, each.remedy.format(index=gpu.index))
    if gpu.compute_mode == "prohibited":
        yield warning(
            "its compute mode is prohibited, so it is never chosen",
            f"run `nvidia-smi -c DEFAULT -i {gpu.index}` as root",
        )


def _read_ailments(gpu: Gpu) -> tuple[list[Ailment], list[Ailment]]:
    """The card's faults, and the repairs that are pending."""
    card = nvml.handle(gpu.mig_path.partition("/")[0] if gpu.mig_path else gpu.uuid)
    if card is not None:
        with contextlib.suppress(pynvml.NVMLError):
            return list(nvml.faults(card)), list(nvml.pending_repairs(card))
    return [], []


def check_mask(backend: Backend) -> Iterator[Finding]:
    mask = os.environ.get(MASK)
    if mask is None:
        yield ok(f"{MASK} is not set")
        return
    machine = backend.read()
    visible = visible_gpus(machine, os.environ)
    remedy = f"unset {MASK}, or give each GPU once, by index or by UUID, like 0,2"
    yield judge_mask(mask, f"{MASK}={mask!r}", visible, "CUDA", remedy)
    mixed = len({gpu.name for gpu in machine.gpus if not gpu.fault}) > 1
    if mixed and mask.strip()[:1].isdigit() and os.environ.get(ORDER) != "PCI_BUS_ID":
        yield warning(
            "the GPUs differ, so CUDA may number them otherwise than nvidia-smi does",
            f"export {ORDER}=PCI_BUS_ID",
        )


def check_mps(backend: Backend) -> Iterator[Finding]:
    """Few need MPS, so its absence is no warning."""
    gpus = backend.read().gpus
    if gpus:
        obstacle = backend.mps.obstacle(gpus, os.environ)
        yield ok(f"--mps would have no effect: {obstacle}" if obstacle else "--mps can be used")
    for gpu in (each for each in gpus if each._private_servers):
        servers = ", ".join(f"pid {pid} for {group}" for pid, group in gpu._private_servers)
        count = plural(len(gpu._private_servers), "private MPS server")
        yield ok(f"GPU {short_name(gpu)} has {count}: {servers}")
