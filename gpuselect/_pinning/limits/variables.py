"""The variables from which a framework takes its limit as it starts."""

import math
import os
import sys
from collections.abc import Mapping, Sequence

from gpuselect._devices.gpu import ClaimedGpu, cuda_total
from gpuselect._messages import say_once
from gpuselect._pinning.limits.amounts import (
    FRACTION_DIGITS,
    allocator_limit,
    fraction_of,
    limits_set_by_gpuselect,
)
from gpuselect._pinning.limits.calls import remember_as_ours
from gpuselect._pinning.limits.startup import _gpuselect_torch
from gpuselect._pinning.limits.torch_version import library_folders, torch_version

# PyTorch before 2.10 ignores the limit in the first variable, but fails on it in the second.
# Where the second exists, even empty, PyTorch reads nothing else.
_TORCH_CONF = "PYTORCH_ALLOC_CONF"
_TORCH_CUDA_CONF = "PYTORCH_CUDA_ALLOC_CONF"
_TORCH_OPTION = "per_process_memory_fraction"
# JAX fails if both have a value. Every version reads the first, and scripts mostly set that one.
_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_NEW_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_CUPY_LIMIT = "CUPY_GPU_MEMORY_LIMIT"
FRACTION_VARIABLE = "GPUSELECT_MEMORY_FRACTION"


def fraction_variable(gpus: Sequence[ClaimedGpu]) -> dict[str, str]:
    """For a server that fills a fraction of its GPU: the fraction that fits the budget."""
    fractions = [
        allocator_limit(gpu.memory_budget) / total
        for gpu in gpus
        if gpu.memory_budget and (total := cuda_total(gpu))
    ]
    if not fractions:
        return {}
    # Rounded down, so that a server that fills all of it is within its framework's limit.
    scale = 10**FRACTION_DIGITS
    return {FRACTION_VARIABLE: _as_text(max(1, math.floor(min(1, *fractions) * scale)) / scale)}


def limit_variables(
    gpus: Sequence[ClaimedGpu],
    environment: Mapping[str, str],
    command: Sequence[str] | None = None,
) -> dict[str, str]:
    """The variables to set so that frameworks keep within the budget.

    `command` is the job. None means this Python process, and an empty list means a shell.
    """
    limits = [(gpu, allocator_limit(gpu.memory_budget)) for gpu in gpus if gpu.memory_budget]
    if not limits:
        return {}
    outer = limits_set_by_gpuselect(environment)
    variables: dict[str, str] = {}
    ours: dict[str, str] = {}

    # A variable holds one value for all GPUs, so the lowest limit is used.
    if environment.get(_CUPY_LIMIT) in (None, "", outer.get("cupy")):
        variables[_CUPY_LIMIT] = ours["cupy"] = str(min(limit for _, limit in limits))

    fractions = [fraction_of(limit, total) for gpu, limit in limits if (total := cuda_total(gpu))]
    if fractions:
        fraction = _as_text(min(fractions))
        if environment.get(_JAX_FRACTION) in (None, "", outer.get("jax")):
            if not environment.get(_JAX_NEW_FRACTION):
                variables[_JAX_FRACTION] = ours["jax"] = fraction
            elif environment.get(_JAX_FRACTION):
                variables[_JAX_FRACTION] = ""
        if not any(_TORCH_OPTION in option for option in _users_torch_options(environment)):
            ours["torch"] = fraction
        variables |= _torch_variables(ours.get("torch"), environment, command)
    else:
        say_once(
            "the driver does not give this GPU's size, so the budget cannot be passed to PyTorch "
            "or JAX as a fraction; set their limits in the job"
        )

    if ours or outer:
        written = ",".join(f"{framework}={limit}" for framework, limit in ours.items())
        variables[_gpuselect_torch.LIMITS_VARIABLE] = written
    if command is None:
        remember_as_ours(ours)
    return variables


def _as_text(fraction: float) -> str:
    return f"{fraction:.{FRACTION_DIGITS}f}"


def _torch_variable(environment: Mapping[str, str]) -> str:
    return _TORCH_CUDA_CONF if _TORCH_CUDA_CONF in environment else _TORCH_CONF


def _users_torch_options(environment: Mapping[str, str]) -> list[str]:
    """The allocator's options, without the limit that an outer claim added."""
    outer_limit = f"{_TORCH_OPTION}:{limits_set_by_gpuselect(environment).get('torch')}"
    options = environment.get(_torch_variable(environment), "").split(",")
    return [option for option in options if option.strip() and option != outer_limit]


def _torch_variables(
    fraction: str | None, environment: Mapping[str, str], command: Sequence[str] | None
) -> dict[str, str]:
    """Pass the limit on in two ways, since each reaches jobs that the other does not.

    `fraction` is None where the user has set a limit, which is then the only one.
    """
    variables = {}
    name, options = _torch_variable(environment), _users_torch_options(environment)
    if fraction and _torch_accepts_limit_in(name, environment, command):
        options.append(f"{_TORCH_OPTION}:{fraction}")
    if ",".join(options) != environment.get(name, ""):
        variables[name] = ",".join(options)
    # A shell's variables are put back when its claim ends. That would undo whatever its user had
    # added to PYTHONPATH in the meantime, so a shell's is left alone.
    if fraction and not _is_shell(command):
        folders = (
            environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
        )
        others = [folder for folder in folders if folder != _gpuselect_torch.FOLDER]
        variables["PYTHONPATH"] = os.pathsep.join([_gpuselect_torch.FOLDER, *others])
    return variables


def _is_shell(command: Sequence[str] | None) -> bool:
    return command is not None and not command


def _torch_accepts_limit_in(
    variable: str, environment: Mapping[str, str], command: Sequence[str] | None
) -> bool:
    """Whether the job's PyTorch accepts the limit in this variable.

    If not, a shell gets a warning, because it has no other way to pass the limit on.
    """
    if command is not None:
        version = torch_version(library_folders(command, environment))
    else:
        imported = getattr(sys.modules.get("torch"), "__version__", None)
        version = imported or torch_version(tuple(sys.path))

    if version is None:
        accepts = variable == _TORCH_CONF
        problem = (
            f"the budget will not limit PyTorch: its version is unknown, and old ones fail on "
            f"a limit in {_TORCH_CUDA_CONF}; move your options to {_TORCH_CONF}"
        )
    else:
        accepts = _gpuselect_torch.has_fraction_option(version)
        problem = (
            f"the budget will not limit PyTorch {version} in this shell; upgrade it to 2.10, or "
            "start the job with `gpuselect run --memory`"
        )
    if not accepts and _is_shell(command):
        say_once(problem)
    return accepts
