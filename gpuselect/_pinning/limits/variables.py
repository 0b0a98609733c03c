"""The variables from which a framework takes its limit as it starts."""

import sys
from collections.abc import Mapping, Sequence

from gpuselect._devices.gpu import ClaimedGpu, cuda_total
from gpuselect._messages import say_once
from gpuselect._pinning.limits.amounts import (
    FRACTION_DIGITS,
    RECORD,
    allocator_limit,
    fraction_of,
    read_record,
)
from gpuselect._pinning.limits.calls import recognize
from gpuselect._pinning.limits.torch_version import (
    has_fraction_option,
    library_folders,
    torch_version,
)

# PyTorch before 2.10 passes over the option in the first, but fails on it in the second.
# Where the second exists, even empty, PyTorch reads nothing else.
_TORCH_CONF = "PYTORCH_ALLOC_CONF"
_TORCH_CUDA_CONF = "PYTORCH_CUDA_ALLOC_CONF"
_TORCH_OPTION = "per_process_memory_fraction"
# JAX fails if both have a value. Every version reads the first, and scripts mostly set that one.
_JAX_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_JAX_NEW_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_CUPY_LIMIT = "CUPY_GPU_MEMORY_LIMIT"


def limit_variables(
    gpus: Sequence[ClaimedGpu],
    environment: Mapping[str, str],
    command: Sequence[str] | None = None,
) -> dict[str, str]:
    """The variables to set so that frameworks keep within the budget.

    `command` is the job. None means this interpreter, and an empty one whatever a shell starts.
    """
    limits = [(gpu, allocator_limit(gpu.memory_budget)) for gpu in gpus if gpu.memory_budget]
    if not limits:
        return {}
    outer = read_record(environment)
    variables: dict[str, str] = {}
    record: dict[str, str] = {}

    # A variable holds one value for all GPUs, so the tightest counts.
    if environment.get(_CUPY_LIMIT) in (None, "", outer.get("cupy")):
        variables[_CUPY_LIMIT] = record["cupy"] = str(min(limit for _, limit in limits))

    fractions = [fraction_of(limit, total) for gpu, limit in limits if (total := cuda_total(gpu))]
    if fractions:
        fraction = f"{min(fractions):.{FRACTION_DIGITS}f}"
        if environment.get(_JAX_FRACTION) in (None, "", outer.get("jax")):
            if not environment.get(_JAX_NEW_FRACTION):
                variables[_JAX_FRACTION] = record["jax"] = fraction
            elif environment.get(_JAX_FRACTION):
                variables[_JAX_FRACTION] = ""

        name = _TORCH_CUDA_CONF if _TORCH_CUDA_CONF in environment else _TORCH_CONF
        options = [option for option in environment.get(name, "").split(",") if option.strip()]
        kept = [option for option in options if option != f"{_TORCH_OPTION}:{outer.get('torch')}"]
        set_by_user = any(_TORCH_OPTION in option for option in kept)
        if not set_by_user and _torch_accepts_limit_in(name, environment, command):
            kept.append(f"{_TORCH_OPTION}:{fraction}")
            record["torch"] = fraction
        if kept != options or "torch" in record:
            variables[name] = ",".join(kept)
    else:
        say_once(
            "the driver does not give this GPU's size, so the budget cannot be passed to PyTorch "
            "or JAX as a fraction; set their limits in the job"
        )

    if record or outer:
        variables[RECORD] = ",".join(f"{key}={value}" for key, value in record.items())
    if command is None:
        recognize(record)
    return variables


def _torch_accepts_limit_in(
    variable: str, environment: Mapping[str, str], command: Sequence[str] | None
) -> bool:
    """Whether the option is safe to write. Says so where the budget will not bind."""
    if command is not None:
        version = torch_version(library_folders(command, environment))
    elif version := getattr(sys.modules.get("torch"), "__version__", None):
        # An old one gets its limit from `apply_limits`.
        return has_fraction_option(version)
    else:
        version = torch_version(tuple(sys.path))

    if version is None:
        if variable == _TORCH_CUDA_CONF:
            say_once(
                f"the budget will not limit PyTorch: its version is unknown, and old ones fail on "
                f"a limit in {_TORCH_CUDA_CONF}; move your options to {_TORCH_CONF}"
            )
        return variable == _TORCH_CONF
    if not has_fraction_option(version):
        say_once(
            f"the budget will not limit PyTorch {version}; upgrade it to 2.10, or import torch "
            "before a claim_best_gpu(memory=...) in the job"
        )
    return has_fraction_option(version)
