"""Making a claim's budget the limit of the frameworks in its job."""

import dataclasses
import functools
import math
import os
import re
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence

from gpuselect._base.messages import say, say_once
from gpuselect._claims.peak import BUDGET_SLACK
from gpuselect._devices.gpu import ClaimedGpu, cuda_total
from gpuselect._pinning import pinned_claims as registry
from gpuselect._pinning.allocators import (
    CUPY_LIMIT,
    FRACTION_DIGITS,
    JAX_FRACTION,
    JAX_NEW_FRACTION,
    JAX_PREALLOCATE,
    TENSORFLOW_GROWTH,
    TORCH_CONF,
    TORCH_CUDA_CONF,
    TORCH_HIP_CONF,
    TORCH_OPTION,
    allocator_limit,
    apply_limits,
    fraction_of,
    limits_set_by_gpuselect,
    remember_as_ours,
)
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._pinning.startup import _gpuselect_torch
from gpuselect._pinning.variables import is_enforced
from gpuselect._scheduling.request import Request

# The variables from which a framework takes its limit as it starts.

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


def jax_variables(gpus: Sequence[ClaimedGpu], environment: Mapping[str, str]) -> dict[str, str]:
    """Those that limit JAX alone, and have it take only the memory that it needs."""
    limits = limit_variables(gpus, environment)
    variables = {name: limits[name] for name in (JAX_FRACTION, JAX_NEW_FRACTION) if name in limits}
    if fraction := limits_set_by_gpuselect(limits).get("jax"):
        # Later claims must not take it for the user's own limit. The last entry counts.
        earlier = environment.get(_gpuselect_torch.LIMITS_VARIABLE, "")
        variables[_gpuselect_torch.LIMITS_VARIABLE] = f"{earlier},jax={fraction}".lstrip(",")
    return variables | {JAX_PREALLOCATE: "false"}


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
        path = environment.get("PYTHONPATH")
        folders = path.split(os.pathsep) if path else []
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


# Which PyTorch a job will import, found without importing it.


@functools.cache
def torch_version(folders: tuple[str, ...]) -> str | None:
    for folder in folders:
        for entry in _entries(folder or "."):
            if entry.startswith("torch-") and entry.endswith((".dist-info", ".egg-info")):
                return entry.rpartition(".")[0].split("-")[1]
    return None


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def library_folders(command: Sequence[str], environment: Mapping[str, str]) -> tuple[str, ...]:
    """The job's likely sys.path, found without starting its Python."""
    folders = [folder for folder in environment.get("PYTHONPATH", "").split(":") if folder]
    python = _interpreter(command, environment)
    if python is None:
        return tuple(folders)
    real_python = os.path.realpath(python)
    venv = os.path.dirname(os.path.dirname(python))
    base = os.path.dirname(os.path.dirname(real_python))
    prefixes = [os.path.join(environment.get("HOME", "/"), ".local"), f"{base}/local", base]
    if settings := _head(f"{venv}/pyvenv.cfg"):
        prefixes = [venv, *prefixes] if "site-packages = true" in settings else [venv]
    # Following the links usually leads to a file named python3.X, which gives the version.
    versioned = re.match(r"python3\.\d+", os.path.basename(real_python))
    for prefix in prefixes:
        for entry in _entries(f"{prefix}/lib"):
            if entry.startswith(versioned[0] if versioned else "python3."):
                folders += [f"{prefix}/lib/{entry}/{kind}-packages" for kind in ("site", "dist")]
    return tuple(folders)


def _interpreter(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """The command if it is Python, else the Python on its #! line, else the first on PATH."""
    names = ["python", "python3"]
    if command and (program := _which(command[0], environment)):
        if os.path.basename(program).startswith("python"):
            return program
        if shebang := re.match(r"#!\s*(?:\S*/env\s+)?((?:\S*/)?python[\w.]*)\s", _head(program)):
            names = [shebang[1]]
    return next(filter(None, (_which(name, environment) for name in names)), None)


def _which(name: str, environment: Mapping[str, str]) -> str | None:
    path = shutil.which(name, path=os.pathsep.join(os.get_exec_path(environment)))
    return path and os.path.abspath(path)


def _head(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(1024))
    except OSError:
        return ""


# The budgets of all this process's claims, added up for each GPU.
#
# The driver counts memory by process, and a framework has one limit for each GPU. So where several
# threads or tasks share a GPU, only the sum of their budgets can be checked.


def enforce_in_process(held: PinnedClaim, request: Request, *_: object) -> None:
    """A budget that is only inherited is enforced and watched by the claim that asked for it."""
    with registry.lock:
        held.enforced = is_enforced(held.grant, request)
        # A thread's claim sets no other variable.
        held.set_variables(TENSORFLOW_GROWTH)
        held.after_unpinning.append(_enforce_budgets)
        _enforce_budgets()
    held.meter.on_sample = _excess_reporter(held)


def _enforce_budgets() -> None:
    """Limit the frameworks. An inner claim's budget takes the place of its outer claim's."""
    enforced = [held for held in registry.active if held.enforced]
    records = [held.grant.record for held in enforced]
    totals: dict[str, ClaimedGpu] = {}
    for held in enforced:
        inner = [record for record in records if held.grant.record.id in record.outer]
        for gpu in held.gpus:
            if not any(gpu.uuid in record.gpus for record in inner):
                before = totals[gpu.uuid].memory_budget if gpu.uuid in totals else 0
                total = (before or 0) + (gpu.memory_budget or 0)
                totals[gpu.uuid] = dataclasses.replace(gpu, memory_budget=total)
    apply_limits(list(totals.values()))


def _excess_reporter(held: PinnedClaim) -> Callable[[], None]:
    """A function to call after each sample. It says once that the process is over its budget."""
    has_told = False

    def report() -> None:
        nonlocal has_told
        excess = held.meter.excess
        if has_told or excess is None:
            return
        sharing = _outermost_claims_on(excess.gpu.uuid)
        total = sum(each.grant.record.budget(excess.gpu.uuid) or 0 for each in sharing)
        # The oldest claim speaks for them all.
        if sharing[:1] == [held] and excess.used > total + BUDGET_SLACK:
            has_told = True
            say(str(excess._replace(budget=total)))

    return report


def _outermost_claims_on(uuid: str) -> list[PinnedClaim]:
    claims = [held for held in list(registry.active) if uuid in held.grant.record.gpus]
    ids = {held.grant.record.id for held in claims}
    return [held for held in claims if ids.isdisjoint(held.grant.record.outer)]
