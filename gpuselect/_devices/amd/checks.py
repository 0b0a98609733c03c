"""What `gpuselect doctor` checks about AMD's driver, GPUs and masks."""

import os
from collections.abc import Iterator

from gpuselect._devices.amd.mask import CUDA_MASK, HIP_MASK, ROCR_MASK, visible_gpus
from gpuselect._devices.amd.nodes import open_error
from gpuselect._devices.gpu import Machine, name_gpus
from gpuselect._devices.mask_check import judge_mask
from gpuselect._errors import Finding, fault, ok, warning
from gpuselect._messages import plural

_ACCESS = "join the group that owns it, usually render; in a container, add --device /dev/kfd"


def check_driver(machine: Machine) -> Iterator[Finding]:
    if not machine.gpus:
        yield fault(*machine.backend.why_no_gpu())
    elif error := open_error("dev/kfd"):
        yield fault(f"/dev/kfd cannot be opened ({os.strerror(error)})", _ACCESS)
    else:
        yield ok(f"AMD's driver amdgpu shows {plural(len(machine.gpus), 'GPU')}")


def check_gpus(machine: Machine) -> Iterator[Finding]:
    for reason in dict.fromkeys(gpu.fault for gpu in machine.gpus):
        names = name_gpus(gpu for gpu in machine.gpus if gpu.fault == reason)
        yield fault(f"GPU {names}: {reason}", _ACCESS) if reason else ok(f"GPU {names}: usable")
    if unmeasured := [gpu for gpu in machine.gpus if gpu.memory_free is None]:
        yield warning(
            f"GPU {name_gpus(unmeasured)}: its free memory is unknown, so jobs cannot share it",
            "in a container, mount the host's /sys and point GPUSELECT_SYSROOT at it",
        )


def check_mask(machine: Machine) -> Iterator[Finding]:
    masks = {
        name: os.environ[name] for name in (ROCR_MASK, HIP_MASK, CUDA_MASK) if name in os.environ
    }
    if not masks:
        yield ok(f"{ROCR_MASK}, {HIP_MASK} and {CUDA_MASK} are not set")
        return
    shown = " with ".join(f"{name}={mask!r}" for name, mask in masks.items())
    visible = visible_gpus(machine.gpus, masks)
    inner = next(masks[name] for name in (HIP_MASK, CUDA_MASK, ROCR_MASK) if name in masks)
    remedy = f"give indices like 0,2, and mind that the others count from 0 inside {ROCR_MASK}"
    yield judge_mask(inner, shown, visible, "ROCm", remedy)
    if masks.get(CUDA_MASK, inner) != inner:
        yield warning(f"{HIP_MASK} overrides {CUDA_MASK}, which differs", f"unset {CUDA_MASK}")
