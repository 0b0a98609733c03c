"""The doctor's judgement of a mask, which is the same for every maker's GPUs."""

import os
from collections.abc import Sequence

from gpuselect._devices.backend import no_gpu_remedy
from gpuselect._devices.gpu import Gpu, name_gpus
from gpuselect._errors import Finding, fault, ok, warning


def judge_mask(mask: str, shown: str, visible: Sequence[Gpu], runtime: str, remedy: str) -> Finding:
    """`shown` is the mask as messages name it, and `visible` is what the runtime makes of it."""
    if not visible:
        return fault(f"{shown} hides every GPU", no_gpu_remedy(mask, os.environ) or remedy)
    if len(visible) < len(mask.rstrip(", ").split(",")):
        return warning(f"{runtime} reads {shown} only as GPU {name_gpus(visible)}", remedy)
    return ok(f"{shown} keeps claims to GPU {name_gpus(visible)}")
