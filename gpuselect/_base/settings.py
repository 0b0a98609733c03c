"""What a site can set, and how each value is checked. This module reads no file or variable."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from gpuselect._base.errors import UsageError
from gpuselect._base.units import Percent, Size, parse_duration, parse_gpu_names, parse_size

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
    # When a job over its memory budget is ended: if it takes from another's, never, or always.
    over_budget: Literal["protect", "warn", "end"] = "protect"
    # What happens to a shell or a Python claim that is past its time.
    overdue: Literal["warn", "end"] = "warn"
    # A shell or a reservation that has held no GPU memory for this long makes way for a waiter.
    idle: float | None = None
    # The longest that a reservation can last with its renewals.
    reservation_total: float | None = None


class Rules(NamedTuple):
    """Everyone's limits, and by name or number the keys that groups and users have set anew."""

    everyone: Limits = Limits()
    groups: Mapping[str, Mapping[str, Any]] = {}
    users: Mapping[str, Mapping[str, Any]] = {}

    def limits_of(self, user: Collection[str], groups: Collection[str]) -> Limits:
        values: dict[str, Any] = {}
        for name in self.groups.keys() & groups:
            for key, value in self.groups[name].items():
                values[key] = max(value, values.get(key, value), key=_generosity)
        for name in sorted(self.users.keys() & user):
            values |= self.users[name]
        return self.everyone._replace(**values)


def _generosity(value: Any) -> float:
    return {None: math.inf, "warn": 2, "protect": 1, "end": 0}.get(value, value)


class Settings(NamedTuple):
    dir: str = "/tmp/gpuselect"
    # GPUs that are never offered, written as for --exclude.
    exclude: tuple[str, ...] = ()
    policy: str = "memory"
    # An exclusive claim passes over a GPU of which others use more than this.
    threshold: Size = Percent(50)
    queue: Literal["turns", "fifo"] = "turns"
    # The limits of the user who has read the file.
    limits: Limits = Limits()
    rules: Rules = Rules()
    # The site file's absolute path, for messages. The file need not exist.
    file: str = DEFAULT_FILE
    # The described machine to use in place of the real one, from --machine or its variable.
    machine: str | None = None


def parse_policy(value: object) -> str:
    return _parse_choice(value, "a policy", POLICIES)


def _parse_choice(value: object, what: str, choices: Sequence[str]) -> str:
    name = str(value).strip().lower()
    if name not in choices:
        raise UsageError(f"{value!r} is not {what}", f"use {', '.join(choices)}")
    return name


def _parse_dir(value: object) -> str:
    if not (isinstance(value, str) and value.isprintable()):
        raise UsageError('dir must be a path in quotes, like "/var/tmp/gpuselect"')
    return value


def _parse_exclude(value: object) -> tuple[str, ...]:
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, int | str) for entry in entries):
        raise UsageError("exclude must list GPUs", 'write it like ["0", "GPU-3fa91c07"]')
    try:
        parse_gpu_names(map(str, entries))
    except UsageError as error:
        raise UsageError(f"exclude: {error.cause}", error.remedy) from None
    return tuple(map(str, entries))


def _parse_threshold(value: Any) -> Size:
    try:
        return parse_size(value)
    except UsageError:
        raise UsageError(
            f"the threshold cannot be {value!r}", 'write it like "50%" or "10GiB"'
        ) from None


def _parse_gpus_per_user(value: object) -> float:
    try:
        if 0 < (count := float(str(value))) <= _MOST_GPUS:
            return count
    except ValueError:
        pass
    raise UsageError(
        f"gpus_per_user cannot be {value!r}",
        "give a number above 0, or remove the line for no limit",
    )


def _parse_time_limit(key: str, value: object, may_be_zero: bool = False) -> float:
    # The unit is required: `time = 48`, meant as hours, would end every job after 48 seconds.
    try:
        has_unit = isinstance(value, str) and value.strip()[-1:].isalpha()
        seconds = parse_duration(str(value))
        if seconds <= _LONGEST_LIMIT and (has_unit if seconds else may_be_zero):
            return seconds
    except UsageError:
        pass
    raise UsageError(
        f"{key} cannot be {value!r}",
        'give a duration with its unit, like "48h" or "7d", or remove the line for no limit',
    )


def _or_unlimited(parse: Callable[[object], float]) -> Callable[[object], float | None]:
    """This word lifts a limit for a group or a user."""
    return lambda value: None if str(value).strip().lower() == "unlimited" else parse(value)


Parsers = dict[str, Callable[[Any], Any]]

TOP_KEYS: Parsers = {
    "dir": _parse_dir,
    "exclude": _parse_exclude,
    "policy": parse_policy,
    "threshold": _parse_threshold,
    "queue": lambda value: _parse_choice(value, "an order for the queue", ("turns", "fifo")),
}
LIMIT_KEYS: Parsers = {
    "gpus_per_user": _or_unlimited(_parse_gpus_per_user),
    "time": _or_unlimited(lambda value: _parse_time_limit("time", value)),
    "reservation": _or_unlimited(lambda value: _parse_time_limit("reservation", value, True)),
    "reservation_total": _or_unlimited(lambda value: _parse_time_limit("reservation_total", value)),
    "idle": _or_unlimited(lambda value: _parse_time_limit("idle", value)),
    "overdue": lambda value: _parse_choice(value, "a value of overdue", ("warn", "end")),
    "over_budget": lambda value: _parse_choice(
        value, "a value of over_budget", ("protect", "warn", "end")
    ),
}
