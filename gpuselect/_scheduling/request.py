"""The words of a request. Each is declared here, and its keyword, flag, help and check follow."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypedDict

from gpuselect._base import features
from gpuselect._base.errors import UsageError
from gpuselect._base.messages import nearest
from gpuselect._base.records import Policy
from gpuselect._base.settings import Limits, Settings, parse_policy
from gpuselect._base.units import Size, TimeDelta, parse_duration, parse_gpu_names, parse_size
from gpuselect._devices.backend import parse_backend, parse_ids
from gpuselect._devices.gpu import Capability, CapabilityLike, Gpu, parse_capability, short_name

if TYPE_CHECKING:
    from gpuselect._devices.builds import Build

Selectors = int | str | Gpu | Iterable[int | str | Gpu]


def parse_selectors(value: Selectors) -> tuple[str, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return parse_gpu_names(item.uuid if isinstance(item, Gpu) else str(item) for item in items)


def selects(word: str, gpu: Gpu) -> bool:
    """Whether the word names this GPU or, for a slice, its card."""
    # Four digits or more are the start of a UUID, since no machine has a thousand GPUs.
    if ":" in word[:3] or (word.isdigit() and len(word) <= 3):
        return word in (str(gpu.index), short_name(gpu))
    uuids = (gpu.uuid.lower(), (gpu.mig_path or "").lower())
    return any(uuid.startswith(word) or uuid[4:].startswith(word) for uuid in uuids)


def selected(words: Iterable[str], gpus: Sequence[Gpu]) -> list[Gpu]:
    """The GPUs that the words name, each once, in the order of the words."""
    return list(dict.fromkeys(gpu for word in words for gpu in gpus if selects(word, gpu)))


MOST = 1024
_LONGEST_LABEL = 1000
_HIGHEST_PRIORITY = 10**9
_LONGEST_TIME = 100 * 365 * 86400


class Word(NamedTuple):
    # Turns what the user gave into the value in `Request`, or raises UsageError.
    parse: Callable[[Any], Any]
    # How --help shows the flag's value. None for a flag that takes no value.
    metavar: str | None = None
    # None for a word that has no flag among the request's.
    help: str | None = None
    # Whether the flag may be given several times, to make one list.
    repeats: bool = False
    # Whether a pool hands the word on to the claim of each worker.
    for_workers: bool = False


def parse_count(value: Any, what: str) -> int:
    count = whole_number(value)
    if count is None or not 1 <= count <= MOST:
        raise UsageError(f"{what} cannot be {value!r}", f"give a whole number from 1 to {MOST}")
    return count


def whole_number(value: Any) -> int | None:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        return None
    return None if isinstance(value, bool) else number


def _parse_priority(value: Any) -> int:
    priority = whole_number(value)
    if priority is None or abs(priority) > _HIGHEST_PRIORITY:
        raise UsageError(f"it cannot be {value!r}", "give a whole number, such as 10 or -1")
    return priority


def _parse_time(value: Any) -> float:
    seconds = parse_duration(value)
    if not 0 < seconds <= _LONGEST_TIME:
        raise UsageError(f"{value!r} is out of range", "give more than 0, or omit it for no limit")
    return seconds


def _parse_arch(value: Any) -> "Build":
    return features.builds.Build(value)


def _parse_label(value: object) -> str:
    if len(str(value)) > _LONGEST_LABEL:
        raise UsageError("it is too long", f"keep it to {_LONGEST_LABEL} characters")
    return str(value)


def _parse_policy(value: Any) -> Policy:
    return value if callable(value) else parse_policy(value)


_Size = int | str | None
_Duration = float | str | TimeDelta | None


# fmt: off
class RequestOptions(TypedDict, total=False):
    """The keywords of a request. docs/reference.md says what each means."""

    memory: Annotated[_Size, Word(
        parse_size, "SIZE", "share a GPU with others, and use at most this: 20GiB, 25%")]
    min_free: Annotated[_Size, Word(
        parse_size, "SIZE", "only a GPU with this much free; this sets no budget")]
    min_cc: Annotated[CapabilityLike | None, Word(
        parse_capability, "X.Y", "lowest compute capability")]
    arch: Annotated[str | Iterable[str] | None, Word(
        _parse_arch, "LIST", "only GPUs that can run a build for these: sm_80,compute_90",
        repeats=True)]
    name: Annotated[str | None, Word(
        lambda name: str(name).strip(), "TEXT", "part of the model name, or a glob")]
    only: Annotated[Selectors | None, Word(
        parse_selectors, "GPUS", "nvidia-smi indices, ranges (0,2-3) or UUID prefixes",
        repeats=True)]
    exclude: Annotated[Selectors | None, Word(
        parse_selectors, "GPUS", "never these GPUs", repeats=True)]
    prefer: Annotated[Selectors | None, Word(
        parse_selectors, "GPUS", "these GPUs first if they are free, in this order", repeats=True)]
    idle: Annotated[bool, Word(
        bool, None, "only GPUs on which nobody else computes")]
    policy: Annotated[Policy | None, Word(
        _parse_policy, "NAME", "memory (the default), capability or pack")]
    timeout: Annotated[_Duration, Word(
        parse_duration, "TIME", "the longest wait for GPUs: 10m; 0 never waits",
        for_workers=True)]
    priority: Annotated[int | None, Word(
        _parse_priority, "N", "among your own waiting requests, the highest goes first")]
    time: Annotated[_Duration, Word(
        _parse_time, "TIME", "the longest run once it has GPUs: 2h; a command is then ended")]
    preemptible: Annotated[bool, Word(
        bool, None, "use GPUs that nobody else wants, and be paused when somebody does")]
    pause_idle: Annotated[_Duration, Word(parse_duration)]
    label: Annotated[str | None, Word(
        _parse_label, "TEXT", "shown in status and history", for_workers=True)]
    reservation: Annotated[str | None, Word(
        lambda text: str(text).strip().lower(), "ID", "claim inside this reservation of yours")]
    ids: Annotated[str | None, Word(
        parse_ids, "index|uuid", "how CUDA_VISIBLE_DEVICES names the GPUs", for_workers=True)]
    enforce: Annotated[bool, Word(
        bool, None, "do not make the budget the limit of PyTorch, JAX and CuPy", for_workers=True)]
    verify: Annotated[bool, Word(
        bool, None, "try CUDA on each GPU first, and pass over one that fails")]
    backend: Annotated[str | None, Word(parse_backend, for_workers=True)]
    bind_cpu: Annotated[bool, Word(
        bool, None, "bind the job to the CPUs beside its GPUs", for_workers=True)]
    bind_memory: Annotated[bool, Word(
        bool, None, "prefer the host memory beside its GPUs", for_workers=True)]
    bind_nic: Annotated[bool, Word(
        bool, None, "have MPI use the network card nearest its GPU", for_workers=True)]
# fmt: on


WORDS: dict[str, Word] = {
    key: annotation.__metadata__[0] for key, annotation in RequestOptions.__annotations__.items()
}


class Request(NamedTuple):
    """The checked value of each word, with its default. Sizes are bytes, and times seconds."""

    # None means one GPU, or as many as the rank map needs.
    gpu_count: int | None = None
    memory: Size | None = None
    min_free: Size | None = None
    min_cc: Capability | None = None
    arch: "Build | None" = None
    name: str | None = None
    only: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    prefer: tuple[str, ...] = ()
    idle: bool = False
    policy: Policy = "memory"
    timeout: float | None = None
    priority: int = 0
    time: float | None = None
    preemptible: bool = False
    pause_idle: float | None = None
    label: str | None = None
    reservation: str | None = None
    ids: str | None = None
    enforce: bool = True
    verify: bool = False
    backend: str | None = None
    bind_cpu: bool = False
    bind_memory: bool = False
    bind_nic: bool = False
    # Not a word, because only holders that start new processes can have it. See `with_mps`.
    mps: bool = False

    def asks_for_placement(self) -> bool:
        return self.bind_cpu or self.bind_memory or self.bind_nic

    def has_limits(self, site: Limits) -> bool:
        """Whether it has a time limit, or a budget that it can be ended for."""
        return bool(self.time or site.time or (self.memory and site.over_budget == "end"))

    def for_worker(self) -> "Request":
        """The part of a pool's request that applies to each of its workers too."""
        return Request(**{key: getattr(self, key) for key in WORDS if WORDS[key].for_workers})


def parse_request(
    count: object,
    options: Mapping[str, object],
    settings: Settings,
    spell: Callable[[str], str] = str,
) -> Request:
    """Check a request. `spell` gives a keyword as the user wrote it, for error messages."""
    values: dict[str, Any] = {"policy": settings.policy}
    for key, value in options.items():
        if key not in WORDS:
            meant = nearest(key, WORDS)
            hint = f"did you mean {meant!r}?" if meant else f"the options are {', '.join(WORDS)}"
            raise UsageError(f"a request has no option {key!r}", hint)
        try:
            if value is not None:
                values[key] = WORDS[key].parse(value)
        except UsageError as error:
            raise UsageError(f"{spell(key)}: {error.cause}", error.remedy) from None
    return Request(None if count is None else parse_count(count, "the number of GPUs"), **values)


def with_mps(request: Request, is_wanted: object, spell: Callable[[str], str] = str) -> Request:
    if is_wanted and request.preemptible:
        raise UsageError(
            f"the driver cannot pause a job under MPS, so {spell('mps')} cannot go with "
            f"{spell('preemptible')}",
            "leave out one of them",
        )
    return request._replace(mps=bool(is_wanted))


def never_offered(settings: Settings) -> tuple[str, ...]:
    """The selectors of the GPUs that the site excludes."""
    return parse_selectors(settings.exclude)
