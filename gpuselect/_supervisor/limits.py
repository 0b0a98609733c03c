"""Judging a job by its time limit and its memory budget."""

import math
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from gpuselect._claims.peak import Excess
from gpuselect._config import refreshed
from gpuselect._records import KILL_DELAY, ClaimRecord, Command
from gpuselect._settings import Settings
from gpuselect._store import clock
from gpuselect._units import format_duration, format_size

_SECONDS_BETWEEN_CHECKS = 0.5
# With over_budget = "end", a job may be over its budget for this many seconds at a stretch.
OVER_BUDGET_GRACE = 10.0
_SECONDS_BETWEEN_WARNINGS = 600.0


class Breach(NamedTuple):
    """Why a job is to be ended, and what it is told."""

    kind: Literal["time", "budget", "failed restore", "preempted"]
    message: str
    grace: float = KILL_DELAY


def make_room_for(holder: str) -> Breach:
    return Breach(
        "preempted",
        f"this job cannot be paused to make room for {holder}, so it gets SIGTERM now and SIGKILL "
        f"in {format_duration(KILL_DELAY)}; it is then queued again",
    )


class Limits:
    """Only a command is ever ended. A shell is warned, and Python code warns itself."""

    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self._settings = settings
        self._tell = tell
        self._next_warning = 0.0
        # Of a preemptible job's running time, how much it could not have given way in.
        self._counted_time = 0.0
        self._last_running_time = 0.0

    def check(self, claim: ClaimRecord, excess: Excess | None) -> Breach | None:
        return self._check_time(claim) or self._check_budget(claim, excess)

    def seconds_to_next_check(self, claim: ClaimRecord) -> float:
        seconds = _SECONDS_BETWEEN_CHECKS if claim.budgets or claim.preemptible else math.inf
        if claim.ends_by and claim.time_limit and claim.time_limit.is_enforced:
            seconds = min(seconds, max(0.05, clock.seconds_until(claim.ends_by)))
        return seconds

    def _check_time(self, claim: ClaimRecord) -> Breach | None:
        ran, limit = claim.running_time(clock.time_of(claim)), claim.time_limit
        site_limit = self._settings.limits.time
        if (
            limit
            and limit.is_enforced
            and ran >= (length := limit.ends.wall - (claim.started or 0))
        ):
            return self._time_is_up(length, site_limit is not None and abs(site_limit - length) < 1)
        if claim.preemptible and claim.pause and claim.pause.refusal:
            self._counted_time += ran - self._last_running_time
        self._last_running_time = ran
        if isinstance(claim.holder, Command) and site_limit and self._counted_time >= site_limit:
            return self._time_is_up(site_limit, is_sites=True)
        return None

    def _time_is_up(self, length: float, is_sites: bool) -> Breach:
        source = f" (time in {self._settings.file})" if is_sites else ""
        remedy = "run it in shorter parts" if is_sites else "give a longer --time"
        return Breach(
            "time",
            f"this job has reached its time limit of {format_duration(length)}{source}, so it gets "
            f"SIGTERM now and SIGKILL in {format_duration(KILL_DELAY)}; {remedy}",
        )

    def _check_budget(self, claim: ClaimRecord, excess: Excess | None) -> Breach | None:
        if excess is None:
            return None
        # The administrator may have changed the rule since the job began.
        settings = refreshed(self._settings)
        is_fatal = settings.limits.over_budget == "end" and isinstance(claim.holder, Command)
        rule = f'over_budget = "end" in {settings.file}'
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            self._tell(str(excess))
            if is_fatal:
                grace = format_duration(OVER_BUDGET_GRACE)
                self._tell(f"it will be ended if it stays over for {grace} ({rule})")
        if not is_fatal or excess.seconds < OVER_BUDGET_GRACE:
            return None
        return Breach(
            "budget",
            f"this job is being ended, because it stayed over its budget of "
            f"{format_size(excess.budget)} with {format_size(excess.used)} ({rule}); "
            "ask for a larger budget",
        )
