"""Why a GPU can never meet a request, however long one waits."""

from fnmatch import fnmatchcase

from gpuselect._devices.gpu import Gpu, capacity, cuda_total
from gpuselect._scheduling.request import Request
from gpuselect._scheduling.selectors import selects
from gpuselect._units import Percent, Size, format_size, size_in_bytes


def unfit_reason(gpu: Gpu, request: Request) -> str | None:
    if gpu.fault:
        return gpu.fault
    if request.only is not None and not any(selects(word, gpu) for word in request.only):
        return "not among `only`"
    if any(selects(word, gpu) for word in request.exclude):
        return "excluded"
    if gpu.compute_mode == "prohibited":
        return "its compute mode is prohibited"
    if not has_name(gpu, request.name):
        return f"its name lacks {request.name!r}"
    return _capability_reason(gpu, request)


def too_small_reason(gpu: Gpu, memory: Size | None, min_free: Size | None) -> str | None:
    whole = capacity(gpu)
    if whole is None:
        # With no memory figure a budget in bytes can still be granted, but it gets the whole GPU.
        unverifiable = isinstance(memory, Percent) or min_free
        return "the driver does not give its memory" if unverifiable else None
    # A desktop may free its memory later. Only what the driver reserves can never be had.
    most = cuda_total(gpu) or 0
    wanted = max(size_in_bytes(size or 0, whole) for size in (memory, min_free))
    if wanted > most:
        return f"it can give {format_size(most)}, not {format_size(wanted)}"
    return None


def has_name(gpu: Gpu, pattern: str | None) -> bool:
    name, pattern = gpu.name.casefold(), (pattern or "").casefold()
    return pattern in name or fnmatchcase(name, f"*{pattern}*")


def _capability_reason(gpu: Gpu, request: Request) -> str | None:
    if gpu.gfx_target:
        if request.min_cc:
            return f"AMD's GPUs have no compute capability, so use arch {gpu.gfx_target} instead"
        if request.arch is not None and not request.arch.runs_on(gpu.gfx_target):
            return f"{gpu.gfx_target} cannot run a build for {request.arch}"
        return None
    capability = gpu.compute_capability
    if capability is None:
        asked = request.min_cc or request.arch is not None
        return "its compute capability is unknown" if asked else None
    if request.min_cc and capability < request.min_cc:
        return f"compute capability {capability} is below {request.min_cc}"
    if request.arch is not None and not request.arch.runs_on(capability):
        return f"compute capability {capability} cannot run a build for {request.arch}"
    return None
