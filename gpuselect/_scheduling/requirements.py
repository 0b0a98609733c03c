"""A request held against this machine: which GPUs could ever meet it, and what it needs of them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

from gpuselect._base.errors import NoSuchGpuError
from gpuselect._base.messages import plural
from gpuselect._base.records import ClaimRecord, Requirements, Terms
from gpuselect._base.settings import Settings
from gpuselect._base.units import Percent, Size, format_duration, format_size, size_in_bytes
from gpuselect._devices.gpu import Gpu, capacity, cuda_total, gpu_instance, takes_one_process
from gpuselect._scheduling.availability import fraction_of, least_room
from gpuselect._scheduling.request import Request, never_offered, selected, selects

if TYPE_CHECKING:
    from gpuselect._scheduling.rank_map import LocalRanks


class Eligibility(NamedTuple):
    requires: Requirements
    # Why each of the other GPUs can never meet the request.
    unfit: dict[Gpu, str]
    is_over_outer_budget: bool


def find_eligible(
    request: Request,
    gpus: Sequence[Gpu],
    ruled_out: Mapping[str, str],
    outer: ClaimRecord | None,
    ranks: "LocalRanks | None",
    settings: Settings,
    is_reservation: bool = False,
    most_mps_clients: int | None = None,
) -> Eligibility:
    """`ruled_out` has a reason for each UUID that the caller cannot use, as one behind its mask."""
    excluded = selected(never_offered(settings), gpus)
    reasons = {
        gpu: gpu.fault
        or (outer and gpu.uuid not in outer.gpus and f"outside the outer claim {outer.id}")
        or ruled_out.get(gpu.uuid)
        or (request.idle and outer and _shared_reason(outer))
        or (gpu in excluded and "never offered at this site")
        or unfit_reason(gpu, request)
        or _size_reason(gpu, request.memory, request, outer)
        for gpu in gpus
    }
    unfit = {gpu: reason for gpu, reason in reasons.items() if reason}
    if outer is None:
        for gpu in _unnamed_integrated(request, gpus, ruled_out, ranks):
            unfit.setdefault(gpu, "it is integrated, so beside a card it has to be named")
    eligible = [gpu for gpu in gpus if gpu not in unfit]

    count, memory = request.gpu_count or 1, request.memory
    if ranks and eligible:
        count, mapped, sharers = ranks.demand(request.gpu_count, eligible)
        memory = _times(memory, sharers)
        for gpu in eligible:
            if gpu not in mapped:
                unfit[gpu] = "not in the map"
            elif sharers > 1 and takes_one_process(gpu):
                unfit[gpu] = f"in exclusive-process mode, so {sharers} ranks cannot share it"
            elif most_mps_clients and sharers > most_mps_clients:
                unfit[gpu] = f"its MPS server takes {most_mps_clients} clients, and not {sharers}"
            elif reason := _size_reason(gpu, memory, request, outer):
                unfit[gpu] = f"{reason}, for {sharers} ranks"

    in_budget = (gpu for gpu in gpus if outer and outer.budgets and gpu.uuid in outer.gpus)
    is_over_outer_budget = any(_size_reason(gpu, memory, request, outer) for gpu in in_budget)
    if memory is None and outer and outer.budgets:
        memory = min(outer.budgets)
    if any(gpu.solitary or gpu.mig_path for gpu in eligible):
        unfit |= cannot_go_together(
            [gpu for gpu in eligible if gpu not in unfit],
            count,
            1 if is_reservation else _gpus_per_process(count, ranks),
            lambda gpu: least_room(memory, request.min_free, capacity(gpu) or 0),
        )
    says_nothing_of_memory = memory is None and request.min_free is None and outer is None
    requires = Requirements(
        count,
        tuple(gpu.uuid for gpu in eligible if gpu not in unfit),
        memory,
        request.min_free,
        settings.threshold if says_nothing_of_memory else None,
        request.idle,
    )
    return Eligibility(requires, unfit, is_over_outer_budget)


def _shared_reason(outer: ClaimRecord) -> str | None:
    is_shared = outer.budgets is not None or outer.fraction < 1
    return (
        f"never sure to be idle, since the outer claim {outer.id} shares it" if is_shared else None
    )


def _unnamed_integrated(
    request: Request, gpus: Sequence[Gpu], ruled_out: Mapping[str, str], ranks: "LocalRanks | None"
) -> list[Gpu]:
    """A mask or a `name` that leaves no card names the integrated GPUs too."""
    integrated = [gpu for gpu in gpus if gpu._is_integrated]
    cards = (gpu for gpu in gpus if gpu not in integrated and gpu.uuid not in ruled_out)
    if not integrated or not any(has_name(gpu, request.name) for gpu in cards):
        return []
    mapped = ranks.layout.map if ranks else None
    named = selected([*(request.only or ()), *request.prefer, *(mapped or ())], integrated)
    return [gpu for gpu in integrated if gpu not in named]


def time_limit(request: Request, settings: Settings, is_limited: bool) -> float | None:
    """The request's own `time`, or else the site's."""
    return settings.limits.time if request.time is None and is_limited else request.time


def refuse_long_time(seconds: float | None, terms: Terms, settings: Settings) -> None:
    longest = settings.limits.time
    if terms.is_limited and seconds is not None and longest is not None and seconds > longest:
        raise NoSuchGpuError(
            f"a time of {format_duration(seconds)} is more than the limit time = "
            f'"{format_duration(longest)}" in {settings.file}',
            "ask for less",
        )


def refuse_long_reservation(seconds: float, settings: Settings, age: float = 0.0) -> None:
    """`age` is how long a reservation that is being renewed has lasted."""
    longest, total = settings.limits.reservation, settings.limits.reservation_total
    if longest == 0:
        raise NoSuchGpuError(
            f'reservations are turned off (reservation = "0s" in {settings.file})',
            "start the work itself with `gpuselect run` or `gpuselect submit`",
        )
    if total is not None and age + seconds > total:
        remedy = f"ask for at most {format_duration(total - age)}"
        raise NoSuchGpuError(
            f"the reservation would last {format_duration(age + seconds)} in all, which is more "
            f'than the limit reservation_total = "{format_duration(total)}" in {settings.file}',
            remedy if total - age >= 1 else "make a new one, which waits its turn",
        )
    if longest is not None and seconds > longest:
        raise NoSuchGpuError(
            f"a reservation for {format_duration(seconds)} is longer than the limit reservation = "
            f'"{format_duration(longest)}" in {settings.file}',
            "ask for less",
        )


def refuse_too_many(requires: Requirements, gpus: Sequence[Gpu], settings: Settings) -> None:
    """Refuse a request that is over the site's limit for one user all by itself."""
    most = settings.limits.gpus_per_user
    if most is None:
        return
    fractions = sorted(
        fraction_of(gpu, requires.memory) for gpu in gpus if gpu.uuid in requires.gpus
    )
    if round(sum(fractions[: requires.gpu_count]), 6) > most:
        raise NoSuchGpuError(
            f"a request for {plural(requires.gpu_count, 'GPU')} is over the limit gpus_per_user = "
            f"{most:g} in {settings.file}",
            "ask for less",
        )


def _gpus_per_process(count: int, ranks: "LocalRanks | None") -> int:
    """How many of the claim's GPUs each of its processes must be able to use."""
    return count if ranks is None or ranks.layout.mask == "job" else ranks.layout.gpus_per_rank


def _size_reason(
    gpu: Gpu, memory: Size | None, request: Request, outer: ClaimRecord | None
) -> str | None:
    if memory is None and request.min_free is None:
        return None
    budget = outer.budget(gpu.uuid) if outer else None
    if budget is None:
        return too_small_reason(gpu, memory, request.min_free)
    wanted = least_room(memory, request.min_free, capacity(gpu) or 0)
    if wanted > budget:
        return f"the outer claim's budget is {format_size(budget)}, not {format_size(wanted)}"
    return None


def _times(size: Size | None, factor: int) -> Size | None:
    if isinstance(size, Percent):
        return Percent(size.value * factor)
    return None if size is None else size * factor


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


def cannot_go_together(
    gpus: Sequence[Gpu], count: int, per_process: int, least_room: Callable[[Gpu], int]
) -> dict[Gpu, str]:
    """The slices to leave out, so that any `count` of the other GPUs make a set that works."""
    unfit: dict[Gpu, str] = {}
    kept: Counter[str] = Counter()
    for gpu in gpus if count > 1 else ():
        instance = gpu_instance(gpu)
        if per_process > 1 and gpu.solitary:
            unfit[gpu] = "before driver R570, a process that uses a MIG slice can use nothing else"
        elif instance is None:
            continue
        elif per_process > 1 and kept[instance]:
            unfit[gpu] = "a process can use only one slice of each GPU instance"
        elif 0 < kept[instance] < count and (kept[instance] + 1) * least_room(gpu) > (
            capacity(gpu) or 0
        ):
            unfit[gpu] = "it shares its memory with another slice, and there is too little for both"
        else:
            kept[instance] += 1
    return unfit
