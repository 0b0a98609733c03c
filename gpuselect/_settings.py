"""What a site can set, and how each value is checked. This module reads no file or variable."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from gpuselect._errors import UsageError
from gpuselect._units import Percent, Size, parse_duration, parse_gpu_names, parse_size

DEFAULT_FILE = "/etc/gpuselect.toml"
POLICIES = ("memory", "capability", "pack")
_MOST_GPUS = 1_000_000
_LONGEST_LIMIT = 100 * 365 * 86400


class Limits(NamedTuple):
    """The [limits] section. None means no limit, and durations are seconds."""

    # A share counts as its fraction of a GPU.
    gpus_per_user: float | None = None
    # The largest `time` that a request may give, and the one that it gets if it gives none.
    time: float | None = None
    reservation: float | None = None
    # What happens to a command that stays over its memory budget.
    over_budget: Literal["warn", "end"] = "warn"


class Settings(NamedTuple):
    dir: str = "/tmp/gpuselect"
    # GPUs that are never offered, written as for --exclude.
    exclude: tuple[str, ...] = ()
    policy: str = "memory"
    # An exclusive claim passes over a GPU of which others use more than this.
    threshold: Size = Percent(50)
    queue: Literal["turns", "fifo"] = "turns"
    limits: Limits = Limits()
    # The site file's absolute path, for messages. The file need not exist.
    file: str = DEFAULT_FILE
    # The described machine to use in place of the real one, from --machine or its variable.
    machine: str | None = None


def parse_policy(value: object) -> str:
    return _parse_choice(value, "a policy", POLICIES)


def _parse_choice(value: object, what: str, choices: Sequence[str]) -> str:
    name = str(value).strip().lower()
    if name not in choices:
        raise UsageError(f"{value!r} is not {what}; use {', '.join(choices)}")
    return name


def _parse_dir(value: object) -> str:
    if not (isinstance(value, str) and value.isprintable()):
        raise UsageError('dir must be a path in quotes, like "/var/tmp/gpuselect"')
    return value


def _parse_exclude(value: object) -> tuple[str, ...]:
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, int | str) for entry in entries):
        raise UsageError('exclude must list GPUs; write it like ["0", "GPU-3fa91c07"]')
    try:
        parse_gpu_names(map(str, entries))
    except UsageError as error:
        raise UsageError(f"exclude: {error}") from None
    return tuple(map(str, entries))


def _parse_threshold(value: Any) -> Size:
    try:
        return parse_size(value)
    except UsageError:
        raise UsageError(
            f'the threshold cannot be {value!r}; write it like "50%" or "10GiB"'
        ) from None


def _parse_gpus_per_user(value: object) -> float:
    try:
        if 0 < (count := float(str(value))) <= _MOST_GPUS:
            return count
    except ValueError:
        pass
    raise UsageError(
        f"gpus_per_user cannot be {value!r}; give a number above 0, or remove the line for no limit"
    )


def _parse_time_limit(key: str, value: object) -> float:
    # The unit is required: `time = 48`, meant as hours, would end every job after 48 seconds.
    try:
        has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()
        if has_unit and 0 < (seconds := parse_duration(str(value))) <= _LONGEST_LIMIT:
            return seconds
    except UsageError:
        pass
    raise UsageError(
        f'{key} cannot be {value!r}; give a duration with its unit, like "48h" or "7d", '
        "or remove the line for no limit"
    )


Parsers = dict[str, Callable[[Any], Any]]

TOP_KEYS: Parsers = {
    "dir": _parse_dir,
    "exclude": _parse_exclude,
    "policy": parse_policy,
    "threshold": _parse_threshold,
    "queue": lambda value: _parse_choice(value, "an order for the queue", ("turns", "fifo")),
}
LIMIT_KEYS: Parsers = {
    "gpus_per_user": _parse_gpus_per_user,
    "time": lambda value: _parse_time_limit("time", value),
    "reservation": lambda value: _parse_time_limit("reservation", value),
    "over_budget": lambda value: _parse_choice(value, "a value of over_budget", ("warn", "end")),
}
