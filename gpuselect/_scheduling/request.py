"""A request for GPUs, checked and in one form, whether it came from Python or from flags."""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from gpuselect._config import Settings, parse_policy
from gpuselect._devices.backend import parse_backend, parse_ids
from gpuselect._devices.capability import Capability, CapabilityLike, parse_capability
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import UsageError
from gpuselect._scheduling.selectors import Selectors, parse_selectors
from gpuselect._units import Percent, Size, TimeDelta, parse_duration, parse_size

if TYPE_CHECKING:
    from gpuselect._devices.builds import Build

Policy = str | Callable[[Gpu], Any]
MOST = 1024
_LONGEST_LABEL = 1000


class RequestOptions(TypedDict, total=False):
    """The keywords of a request. docs/choosing.md says what each means."""

    memory: int | str | None
    min_free: int | str | None
    min_cc: CapabilityLike | None
    arch: str | Iterable[str] | None
    name: str | None
    only: Selectors | None
    exclude: Selectors | None
    idle: bool
    policy: Policy | None
    timeout: float | str | TimeDelta | None
    label: str | None
    reservation: str | None
    ids: str | None
    enforce: bool
    verify: bool
    backend: str | None
    bind_cpu: bool


class Request(NamedTuple):
    # None leaves it to the rank map, or means one.
    gpu_count: int | None = None
    memory: Size | None = None
    min_free: Size | None = None
    min_cc: Capability | None = None
    arch: "Build | None" = None
    name: str | None = None
    only: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    idle: bool = False
    policy: Policy = "memory"
    timeout: float | None = None
    label: str | None = None
    reservation: str | None = None
    ids: str | None = None
    enforce: bool = True
    verify: bool = False
    backend: str | None = None
    bind_cpu: bool = False
    threshold: Size = Percent(50)
    never_offered: tuple[str, ...] = ()


def parse_count(value: Any, what: str) -> int:
    try:
        count = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        count = 0
    if isinstance(value, bool) or not 1 <= count <= MOST:
        raise UsageError(f"{what} cannot be {value!r}; give a whole number from 1 to {MOST}")
    return count


def _parse_arch(value: Any) -> "Build":
    from gpuselect._devices.builds import Build

    return Build(value)


def _parse_label(value: object) -> str:
    if len(str(value)) > _LONGEST_LABEL:
        raise UsageError(f"it is too long; keep it to {_LONGEST_LABEL} characters")
    return str(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "memory": parse_size,
    "min_free": parse_size,
    "min_cc": parse_capability,
    "arch": _parse_arch,
    "name": lambda name: str(name).strip(),
    "only": parse_selectors,
    "exclude": parse_selectors,
    "idle": bool,
    "policy": lambda policy: policy if callable(policy) else parse_policy(policy),
    "timeout": parse_duration,
    "label": _parse_label,
    "reservation": lambda claim_id: str(claim_id).strip().lower(),
    "ids": parse_ids,
    "enforce": bool,
    "verify": bool,
    "backend": parse_backend,
    "bind_cpu": bool,
}


def parse_request(
    count: object,
    options: Mapping[str, object],
    settings: Settings,
    spell: Callable[[str], str] = str,
) -> Request:
    """Check a request. `spell` gives a keyword as the user wrote it, for error messages."""
    values: dict[str, Any] = {"policy": settings.policy}
    for key, value in options.items():
        if key not in _PARSERS:
            from difflib import get_close_matches

            nearest = get_close_matches(key, _PARSERS, n=1, cutoff=0)[0]
            raise UsageError(f"a request has no option {key!r}; did you mean {nearest!r}?")
        try:
            if value is not None:
                values[key] = _PARSERS[key](value)
        except UsageError as error:
            raise UsageError(f"{spell(key)}: {error}") from None
    try:
        never_offered = parse_selectors(settings.exclude)
    except UsageError as error:
        raise UsageError(f"exclude in the configuration file: {error}") from None
    return Request(
        None if count is None else parse_count(count, "the number of GPUs"),
        threshold=settings.threshold,
        never_offered=never_offered,
        **values,
    )
