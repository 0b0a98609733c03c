"""From a budget to the limit that a framework's allocator gets."""

import math
import re
from collections.abc import Mapping

from gpuselect._pinning.limits.startup._gpuselect_torch import LIMITS_VARIABLE
from gpuselect._units import MIB

# A bare context takes 526 MiB on an H200, and more as libraries load their kernels.
_CONTEXT_ALLOWANCE = 768 * MIB

FRACTION_DIGITS = 6


def allocator_limit(budget: int) -> int:
    """What is left of a budget after the CUDA context.

    It is at least a quarter of the budget, so that a job with a small budget can still run.
    """
    return max(budget - _CONTEXT_ALLOWANCE, budget // 4, 1)


def fraction_of(limit: int, total: int) -> float:
    # Rounded up, so that a buffer of exactly the limit fits.
    scale: int = 10**FRACTION_DIGITS
    return min(1.0, math.ceil(limit * scale / total) / scale)


def limits_set_by_gpuselect(environment: Mapping[str, str]) -> dict[str, str]:
    """Each framework's limit in this environment, if a claim set it and not the user."""
    return dict(re.findall(r"(\w+)=(\d+(?:\.\d+)?)", environment.get(LIMITS_VARIABLE, "")))
