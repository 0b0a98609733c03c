"""Compute capabilities, which compare as pairs of numbers."""

import re
from typing import NamedTuple

from gpuselect._errors import UsageError

CapabilityLike = str | int | float | tuple[int, int]


class Capability(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def parse_capability(value: CapabilityLike) -> Capability:
    """Read 8.0, 8, 80, sm_80 or (8, 0)."""
    text = ".".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    text = re.sub(r"^(sm|compute|cc)[_ -]?", "", text.strip().lower())
    if match := re.fullmatch(r"(\d{1,2})[.,](\d)0?|([2-9]|\d\d)(\d)[af]?", text):
        return Capability(int(match[1] or match[3]), int(match[2] or match[4]))
    # 10 to 19 are majors: no supported GPU has capability 1.x.
    if re.fullmatch(r"1?\d", text):
        return Capability(int(text), 0)
    raise UsageError(f"{value!r} is not a compute capability; write it like 8.0, 80 or sm_80")
