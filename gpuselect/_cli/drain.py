"""`gpuselect drain`."""

import argparse
import contextlib
import os
import re
from datetime import datetime, time, timedelta

from gpuselect._base import clock
from gpuselect._base.errors import NoSuchGpuError, UsageError
from gpuselect._base.messages import say
from gpuselect._base.records import Drain
from gpuselect._base.units import parse_duration
from gpuselect._claims.changes import add_drain
from gpuselect._claims.site import read_contents
from gpuselect._claims.wording import describe_drain, name_holders
from gpuselect._cli import flags
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import Gpu, name_gpus
from gpuselect._scheduling.load import claims_inside
from gpuselect._scheduling.request import parse_selectors, selected
from gpuselect._store.privacy import refuse_if_private

_DRAIN_HELP = """\
Take GPUs out of service, now or later. This is for root.

No job is ended and no waiting request fails. A request whose time would run into the drain waits.
It prints the drain's ID, and `gpuselect release ID` ends the drain.

examples:
  gpuselect drain --only 3 --reason "ECC errors"
  gpuselect drain --at "fri 18:00" --for 4h --reason "driver upgrade"
"""

_LONGEST = 366 * 86400


def _add_drain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", action="append", metavar="GPUS", help="these GPUs: 0,2-3 (default: all)"
    )
    parser.add_argument(
        "--at", metavar="WHEN", help='2h, 18:00, "fri 18:00" or "2027-01-08 18:00" (default: now)'
    )
    parser.add_argument(
        "--for", dest="duration", metavar="TIME", help="4h, 2d (default: until it is released)"
    )
    parser.add_argument("--reason", metavar="TEXT", help="shown in status, and to those who wait")


def _drain_command(options: argparse.Namespace) -> int:
    if os.geteuid() != 0:
        raise UsageError(
            "only root can drain GPUs", "use sudo, or keep some with `gpuselect reserve`"
        )
    delay, duration = _read_delay(options.at), _read_duration(options.duration)
    starts, reason = clock.now().plus(delay), flags.read_reason(options.reason)
    site = flags.read_site(options)
    machine = site.backend.read()
    gpus = _read_gpus(options.only, machine)
    if site.backend.is_real:
        refuse_if_private(site.path)
    with site.open(create=True) as folder:
        record = add_drain(folder, machine, gpus, starts, duration, reason)
        claims = claims_inside(None, read_contents(folder, machine).claims)
    print(record.id)
    assert isinstance(record.holder, Drain)
    say(
        f"GPU {name_gpus(gpus)} is drained {describe_drain(record.holder)}; "
        f"end that with `gpuselect release {record.id}`"
    )
    on_them = (each for each in claims if set(each.gpus) & set(record.gpus))
    if staying := [c for c in on_them if not c.ends_by or c.ends_by.seconds_until(starts) < 0]:
        say(f"the work of {name_holders(staying)} goes on, and may last into the drain")
    return 0


def _read_delay(text: str | None) -> float:
    try:
        seconds = 0.0 if text is None else seconds_until(text, datetime.now())
    except UsageError as error:
        raise UsageError(f"--at: {error.cause}", error.remedy) from None
    if not -SECONDS_LATE < seconds <= _LONGEST:
        raise UsageError(f"--at: {text} is out of range", "give a time within the coming year")
    return max(0.0, seconds)


def _read_duration(text: str | None) -> float | None:
    seconds = None if text is None else parse_duration(text)
    if seconds is not None and not 0 < seconds <= _LONGEST:
        raise UsageError(f"--for: {text} is out of range", "give up to a year, or leave it out")
    return seconds


def _read_gpus(only: list[str] | None, machine: Machine) -> list[Gpu]:
    gpus = [gpu for gpu in machine.gpus if gpu.uuid]
    if not gpus:
        raise NoSuchGpuError(*machine.backend.why_no_gpu())
    if only is None:
        return gpus
    words = parse_selectors(",".join(only))
    if not words or not all(selected([word], gpus) for word in words):
        raise NoSuchGpuError(
            f"--only {','.join(only)} names a GPU that is not here",
            f"choose among {name_gpus(gpus)}",
        )
    return selected(words, gpus)


# Reading a moment in the future, as people type it.

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_TIMES = ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p")
# A time that was typed a moment ago still means now.
SECONDS_LATE = 60


def seconds_until(text: str, now: datetime) -> float:
    """Negative for a date in the past. A time of day or a weekday means the next one."""
    words = [word for word in re.split(r"[\s,]+", text.lower()) if word not in ("", "at", "in")]
    if words == ["now"]:
        return 0.0
    with contextlib.suppress(ValueError, OverflowError):
        return _moment(words, now).timestamp() - now.timestamp()
    # A bare 18 could be an hour or a number of seconds.
    if words and words[-1][-1].isalpha():
        with contextlib.suppress(UsageError):
            return parse_duration(" ".join(words).removeprefix("+"))
    raise UsageError(
        f"{text!r} is not a time", 'write it like 2h, 18:00, "fri 18:00" or "2027-01-08 18:00"'
    )


def _moment(words: list[str], now: datetime) -> datetime:
    if dated := _dated_moment(words, now):
        has_passed = dated.timestamp() <= now.timestamp() - SECONDS_LATE
        return _occurrences(dated)[-1] if has_passed else dated
    first, *rest = words or [""]
    days = [at for at, name in enumerate(_WEEKDAYS) if len(first) > 2 and name.startswith(first)]
    time_of_day = _time_of_day(rest if days else words)
    coming = (datetime.combine(now + timedelta(ahead), time_of_day) for ahead in range(8))
    return next(
        occurrence
        for each in coming
        if not days or each.weekday() in days
        for occurrence in _occurrences(each)
        if _is_ahead(occurrence, now)
    )


def _dated_moment(words: list[str], now: datetime) -> datetime | None:
    first, *rest = words or [""]
    if first in ("today", "tomorrow"):
        return datetime.combine(now + timedelta(first == "tomorrow"), _time_of_day(rest))
    if re.fullmatch(r"\d{4}-\d\d-\d\d", first) and rest:
        with contextlib.suppress(ValueError):
            return datetime.combine(datetime.fromisoformat(first), _time_of_day(rest))
    if re.match(r"\d{4}-", first):
        return datetime.fromisoformat(" ".join(words).upper())
    return None


def _occurrences(moment: datetime) -> list[datetime]:
    """When the clocks go back in autumn, the times of one hour occur twice."""
    again = moment.replace(fold=1)
    return [moment, again] if again.timestamp() > moment.timestamp() else [moment]


def _is_ahead(moment: datetime, now: datetime) -> bool:
    # A time that the clocks skipped in spring is past, although its timestamp is an hour later.
    return moment.timestamp() > now.timestamp() and (moment > now or bool(moment.fold))


def _time_of_day(words: list[str]) -> time:
    for form in _TIMES:
        with contextlib.suppress(ValueError):
            return datetime.strptime("".join(words), form).time()
    raise ValueError(words)


SUBCOMMANDS = {"drain": flags.Subcommand(_DRAIN_HELP, _add_drain_arguments, _drain_command)}
