"""The time limit of a shell or a Python claim, which is ended only if the site says so."""

import math
from collections.abc import Callable

from gpuselect._config import refreshed
from gpuselect._records import ClaimRecord
from gpuselect._settings import Settings
from gpuselect._store import clock
from gpuselect._supervisor.ending import is_only_released
from gpuselect._units import format_duration

# The first warning comes when this part of the time is left, or these many seconds if that is less.
_WARNING_PART, _EARLIEST_WARNING = 0.25, 900.0


class Overdue:
    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self._settings = settings
        self._tell = tell
        self._has_warned = self._has_said_so = False

    def is_fatal(self) -> bool:
        # The administrator may have changed the rule since the claim began.
        return refreshed(self._settings).limits.overdue == "end"

    def warn(self, claim: ClaimRecord) -> None:
        """Tell the owner once ahead of the limit, and once at it unless the claim is then ended."""
        if claim.time_limit is None:
            return
        left, length = seconds_left(claim), format_duration(time_limit_of(claim))
        if left <= _lead(claim) and not self._has_warned:
            self._has_warned = True
            then = "it then shows as overdue"
            if self.is_fatal():
                then = (
                    "it is then released" if is_only_released(claim) else "this job is then ended"
                )
            if left > 0:
                self._tell(
                    f"claim {claim.id} reaches its time limit of {length} in "
                    f"{format_duration(math.ceil(left))}, and {then}; finish or save your work"
                )
        if left <= 0 and not self._has_said_so and not self.is_fatal():
            self._has_said_so = True
            self._tell(
                f"claim {claim.id} has reached its time limit of {length}, and is now overdue; "
                "release it soon, since others may be waiting"
            )

    def seconds_to_next_check(self, claim: ClaimRecord) -> float:
        left = seconds_left(claim)
        seconds = left if self._has_warned else left - _lead(claim)
        return math.inf if self._has_said_so or left < -1 else max(0.05, seconds)


def time_limit_of(claim: ClaimRecord) -> float:
    return claim.time_limit.ends.wall - (claim.started or 0) if claim.time_limit else math.inf


def seconds_left(claim: ClaimRecord) -> float:
    return time_limit_of(claim) - claim.running_time(clock.time_of(claim))


def _lead(claim: ClaimRecord) -> float:
    return min(time_limit_of(claim) * _WARNING_PART, _EARLIEST_WARNING)
