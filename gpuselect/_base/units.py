"""Sizes, durations and number lists, as people type and read them."""

import math
import operator
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from gpuselect._base.errors import UsageError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
_LARGEST_SIZE = 1024 * TIB
_LARGEST_LIST_ENTRY = 65535
# Linux supports no more CPUs than this.
_LONGEST_LIST = 8192
_MOST_GPUS_NAMED = 4096
_NUMBER = r"(?:\d{1,20}(?:\.\d*)?|\.\d+)"
_SIZE_FACTORS = {"": 1, "k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}


class Percent(NamedTuple):
    """A size that depends on the GPU."""

    value: float

    def __str__(self) -> str:
        return f"{self.value:g}%"


Size = int | Percent


def parse_bytes(value: int | str) -> int:
    """Read a number of bytes, with or without a unit. G, GB and GiB all mean 2^30."""
    if not isinstance(value, str):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise UsageError(
                f"{value!r} is not a size", "give an int of bytes, or text like '20GiB'"
            )
        return operator.index(value)
    match = re.fullmatch(rf"([-+]?{_NUMBER})\s*(?:([kmgt])i?)?b?", value.strip().lower())
    if not match:
        raise UsageError(f"{value!r} is not a size", "write it like 20GiB, 1.5G or 512M")
    return int(float(match[1]) * _SIZE_FACTORS[match[2] or ""])


def parse_size(value: int | str) -> Size:
    """Read a size in a request. It may be a percentage. A small bare number is refused."""
    text = value.strip() if isinstance(value, str) else ""
    if match := re.fullmatch(rf"({_NUMBER})\s*%", text):
        if float(match[1]) > 100:
            raise UsageError(f"{value!r} is more than a whole GPU", "give at most 100%")
        return Percent(float(match[1]))
    size = parse_bytes(value)
    if not 0 <= size <= _LARGEST_SIZE:
        raise UsageError("the size is out of range", "give 0 to 1024 TiB")
    bare = re.fullmatch(rf"\+?{_NUMBER}", text)
    if (bare and float(text)) or (not text and 0 < size < MIB):
        raise UsageError(
            f"the size {value!r} has no unit", f"write it like {value}GiB or {value}MiB"
        )
    return size


def size_in_bytes(size: Size, whole: int) -> int:
    return int(whole * size.value / 100) if isinstance(size, Percent) else size


def format_size(size: Size | None) -> str:
    if size is None:
        return "unknown"
    if isinstance(size, Percent):
        return str(size)
    if abs(size) >= GIB:
        return f"{size / GIB:.1f} GiB"
    if abs(size) >= MIB or size == 0:
        return f"{size / MIB:.0f} MiB"
    return f"{size / KIB:.1f} KiB" if abs(size) >= KIB else f"{size} B"


class TimeDelta(Protocol):
    """Stands for datetime.timedelta, whose import would slow the start of every job."""

    def total_seconds(self) -> float: ...


def parse_duration(value: float | str | TimeDelta) -> float:
    """Read a duration as seconds."""
    if hasattr(value, "total_seconds"):
        value = value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if value >= 0:
            # An int may be too large for a float.
            return float(value) if value < sys.float_info.max else math.inf
    elif isinstance(value, str):
        text = value.strip().lower()
        if re.fullmatch(_NUMBER, text):
            return float(text)
        part = rf"({_NUMBER})\s*([a-z]+)\s*"
        parts = re.findall(part, text)
        if parts and not re.sub(part, "", text) and all(unit in _SECONDS for _, unit in parts):
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
    raise UsageError(f"{value!r} is not a duration", "write it like 30, 30s, 10m or 1h30m")


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    minutes, second = divmod(max(0, round(seconds)), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    if hours:
        return f"{hour}h{minute:02}m"
    return f"{minute}m{second:02}s" if minute else f"{second}s"


def parse_ranges(text: str) -> list[int]:
    """Read a list such as 0,2-3."""
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,5})\s*(?:-\s*(\d{1,5})\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= _LARGEST_LIST_ENTRY:
            raise UsageError(f"{text!r} is not a list of numbers", "write it like 0,2-3")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) > _LONGEST_LIST:
            raise UsageError("the list names too many numbers", f"give at most {_LONGEST_LIST}")
    return numbers


def format_ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def parse_gpu_names(texts: Iterable[str]) -> tuple[str, ...]:
    """One word for each GPU named, in order, with ranges spelt out."""
    words: list[str] = []
    for text in texts:
        for word in re.findall(r"[^\s,;\[\]]+", re.sub(r"\s*-\s*", "-", text)):
            words += _parse_gpu_name(word)
            if len(words) > _MOST_GPUS_NAMED:
                raise UsageError("too many GPUs are named", f"give at most {_MOST_GPUS_NAMED}")
    return tuple(words)


def _parse_gpu_name(word: str) -> list[str]:
    if re.fullmatch(r"\d{1,3}|\d{1,5}-\d{1,5}", word):
        return [str(index) for index in parse_ranges(word)]
    if re.fullmatch(r"\d+:\d+|(gpu|mig|ocl)-[\w/:.-]+|[0-9a-f]{4}[0-9a-f-]*", word.lower()):
        return [word.lower()]
    raise UsageError(
        f"{word!r} names no GPU", "give nvidia-smi indices like 0,2-3, or UUID prefixes"
    )
