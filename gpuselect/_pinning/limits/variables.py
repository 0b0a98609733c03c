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
from gpuselect._pinning.limits.names import (
    CUPY_LIMIT,
    JAX_FRACTION,
    JAX_NEW_FRACTION,
    TORCH_CONF,
    TORCH_CUDA_CONF,
    TORCH_HIP_CONF,
    TORCH_OPTION,
)
from gpuselect._pinning.limits.startup import _gpuselect_torch
from gpuselect._pinning.limits.torch_version import library_folders, torch_version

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
    size = min(limit for _, limit in limits)
    totals = [total for gpu, _ in limits if (total := cuda_total(gpu))]
    users = _users_limit(environment, CUPY_LIMIT, outer.get("cupy"))
    if not _is_kept(CUPY_LIMIT, users, _cupy_bytes(users, max(totals, default=0)), size):
        variables[CUPY_LIMIT] = ours["cupy"] = str(size)

    fractions = [fraction_of(limit, total) for gpu, limit in limits if (total := cuda_total(gpu))]
    if fractions:
        most, fraction = min(fractions), _as_text(min(fractions))
        name = JAX_NEW_FRACTION if environment.get(JAX_NEW_FRACTION) else JAX_FRACTION
        users = _users_limit(environment, name, outer.get("jax"))
        if not _is_kept(name, users, _number(users), most):
            variables[name] = ours["jax"] = fraction
        if name != JAX_FRACTION and environment.get(JAX_FRACTION):
            variables[JAX_FRACTION] = ""

        name = _torch_variable(environment, is_amd=any(gpu.gfx_target for gpu in gpus))
        options, users = _torch_options(environment.get(name, ""), outer.get("torch"))
        if not _is_kept(f"{TORCH_OPTION} in {name}", users, _number(users), most):
            ours["torch"] = fraction
            variables |= _torch_variables(name, options, fraction, environment, command)
        elif outer.get("torch"):
            variables[name] = ",".join([*options, f"{TORCH_OPTION}:{users}"])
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


def _users_limit(environment: Mapping[str, str], name: str, outer_limit: str | None) -> str:
    """The variable's value, unless an outer claim set it."""
    value = environment.get(name, "")
    return "" if value == outer_limit else value.strip()


def _is_kept(name: str, text: str, users_limit: float, our_limit: float) -> bool:
    """Of the user's limit and the budget's, the smaller binds."""
    if text and not 0 < users_limit <= our_limit:
        say_once(f"{name} is {text}, which is more than the budget allows, so it is lowered")
    return 0 < users_limit <= our_limit


def _number(text: str) -> float:
    """Zero, which stands for no limit, if the text is no number."""
    try:
        return float(text)
    except ValueError:
        return 0.0


def _cupy_bytes(text: str, total: int) -> float:
    return _number(text[:-1]) / 100 * total if text.endswith("%") else _number(text)


def _torch_variable(environment: Mapping[str, str], is_amd: bool) -> str:
    names = (TORCH_CUDA_CONF, TORCH_HIP_CONF) if is_amd else (TORCH_CUDA_CONF,)
    return next((name for name in names if name in environment), TORCH_CONF)


def _torch_options(text: str, outer_limit: str | None) -> tuple[list[str], str]:
    """The allocator's options other than its limit, and the limit if the user set one."""
    options, limit = [], ""
    for option in filter(str.strip, text.split(",")):
        key, _, value = map(str.strip, option.partition(":"))
        if key != TORCH_OPTION:
            options.append(option)
        elif value != outer_limit:
            limit = value
    return options, limit


def _torch_variables(
    name: str,
    options: list[str],
    fraction: str,
    environment: Mapping[str, str],
    command: Sequence[str] | None,
) -> dict[str, str]:
    """Pass the limit on in two ways, since each reaches jobs that the other does not."""
    variables = {}
    if _torch_accepts_limit_in(name, environment, command):
        options = [*options, f"{TORCH_OPTION}:{fraction}"]
    if ",".join(options) != environment.get(name, ""):
        variables[name] = ",".join(options)
    # A shell's variables are put back when its claim ends. That would undo whatever its user had
    # added to PYTHONPATH in the meantime, so a shell's is left alone.
    if not _is_shell(command):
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
        accepts = variable == TORCH_CONF
        problem = (
            f"the budget will not limit PyTorch: its version is unknown, and old ones fail on "
            f"a limit in {variable}; move your options to {TORCH_CONF}"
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


def restore_search_path(earlier: str | None) -> None:
    """Take out only our own folder, because the block may have added folders for later use."""
    folders = os.environ["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in os.environ else []
    kept = [folder for folder in folders if folder != _gpuselect_torch.FOLDER]
    if _gpuselect_torch.FOLDER in (earlier or "").split(os.pathsep):
        # An outer claim needs it.
        kept.insert(0, _gpuselect_torch.FOLDER)
    if kept or earlier == "":
        os.environ["PYTHONPATH"] = os.pathsep.join(kept)
    else:
        os.environ.pop("PYTHONPATH", None)
