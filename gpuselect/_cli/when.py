"""Reading a moment in the future, as people type it."""

import contextlib
import re
from datetime import datetime, time, timedelta

from gpuselect._errors import UsageError
from gpuselect._units import parse_duration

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
