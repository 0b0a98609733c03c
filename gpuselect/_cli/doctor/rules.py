"""Checks of the site's limits: whether they make sense, and who is past them."""

import grp
import pwd
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpuselect._claims.overview import read_overview
from gpuselect._claims.planning import Site
from gpuselect._claims.wording import describe_drain, name_holder
from gpuselect._config import load_settings
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import name_gpus
from gpuselect._errors import Finding, ok, warning
from gpuselect._settings import Limits
from gpuselect._units import format_duration, format_size


def check_limits() -> Iterator[Finding]:
    settings = load_settings()
    rules, unset = settings.rules, Limits()._asdict()
    everyone = {key: each for key, each in rules.everyone._asdict().items() if each != unset[key]}
    if everyone:
        yield ok(f"limits: {_describe(everyone)}")
    applied = {"": rules.everyone}
    kinds = (("group", rules.groups, grp.getgrnam), ("user", rules.users, pwd.getpwnam))
    for kind, sections, look_up in kinds:
        for name, values in sections.items():
            yield ok(f"limits for {kind} {name}: {_describe(values)}")
            if "time" in values:
                applied[f" for {kind} {name}"] = rules.everyone._replace(**values)
            if not _exists(name, look_up):
                yield warning(
                    f"there is no {kind} {name!r}, so its limits bind nobody",
                    f"correct the name in {settings.file}",
                )
    for whom, limits in applied.items():
        if limits.time and limits.reservation is None and limits.reservation_total is None:
            yield warning(
                f"time is limited{whom} but reservations are not, so one can keep GPUs for ever",
                f'set reservation_total in {settings.file}, or reservation = "0s" to turn them off',
            )
            break


def _describe(values: Mapping[str, Any]) -> str:
    def word(key: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or "unlimited"
        return f"{value:g}" if key == "gpus_per_user" else format_duration(value)

    return ", ".join(f"{key} {word(key, value)}" for key, value in values.items())


def _exists(name: str, look_up: Callable[[str], object]) -> bool:
    try:
        return name.isdecimal() or bool(look_up(name))
    except (KeyError, ValueError):
        return False


def check_claims(backend: Backend) -> Iterator[Finding]:
    overview = read_overview(Site(load_settings(), backend))
    for record, drain in overview.drains():
        gpus = name_gpus(gpu for gpu in overview.machine.gpus if gpu.uuid in record.gpus)
        yield ok(f"drain {record.id}: GPU {gpus} {describe_drain(drain)}")
    for holding in overview.holdings:
        record = holding.record
        faults = [f"over the site's limit ({each})" for each in holding.broken_limits]
        if holding.flags()["overdue"]:
            faults.append(f"overdue by {format_duration(holding.seconds_overdue)}")
        if holding.flags()["over_budget"]:
            budget, used = format_size(record.largest_budget()), format_size(holding.most_used())
            faults.append(f"over its budget of {budget} with {used}")
        if faults:
            yield warning(
                f"claim {record.id} of {name_holder(record)} is {' and '.join(faults)}",
                f"ask its owner, or as root run `gpuselect cancel {record.id} --reason TEXT`",
            )
