"""Judging a job by its time limit and its memory budget."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuselect._claims.harm import END_REASONS
from gpuselect._claims.peak import Excess
from gpuselect._config import refreshed
from gpuselect._records import (
    KILL_DELAY,
    Cause,
    ClaimRecord,
    Process,
    PythonCode,
)
from gpuselect._settings import Settings
from gpuselect._store import clock
from gpuselect._supervisor.ending import is_only_released
from gpuselect._supervisor.overdue import Overdue, seconds_left, time_limit_of
from gpuselect._supervisor.telling import released_message
from gpuselect._units import format_duration, format_size

_SECONDS_BETWEEN_CHECKS = 0.5
# With over_budget = "end", a job may be over its budget for this many seconds at a stretch.
OVER_BUDGET_GRACE = 10.0
_SECONDS_BETWEEN_WARNINGS = 600.0


_END_REASONS = {"time": "time limit", **END_REASONS}


class Breach(NamedTuple):
    """Why a job is to be ended, and what it is told."""

    kind: Cause
    message: str
    grace: float = KILL_DELAY
    # Processes to end with the job, although they may be in no claim.
    also: Sequence[Process] = ()
    remedy: str | None = None

    def end_reason(self) -> str:
        return _END_REASONS.get(self.kind, self.kind)


def make_room_for(holder: str) -> Breach:
    return Breach(
        "preempted",
        f"this job cannot be paused to make room for {holder}, so it gets SIGTERM now and SIGKILL "
        f"in {format_duration(KILL_DELAY)}; it is then queued again",
    )


class Limits:
    def __init__(self, settings: Settings, tell: Callable[[str], None]) -> None:
        self._settings = settings
        self._tell = tell
        self._overdue = Overdue(settings, tell)
        self._next_warning = 0.0
        # Of a preemptible job's running time, how much it could not have given way in.
        self._counted_time = 0.0
        self._last_running_time = 0.0

    def check(self, claim: ClaimRecord, excess: Excess | None) -> Breach | None:
        return self._check_time(claim) or self._check_budget(claim, excess)

    def seconds_to_next_check(self, claim: ClaimRecord) -> float:
        seconds = _SECONDS_BETWEEN_CHECKS if claim.budgets or claim.preemptible else math.inf
        if claim.is_shell:
            return min(seconds, self._overdue.seconds_to_next_check(claim))
        left = seconds_left(claim)
        return min(seconds, max(0.05, left)) if left > -1 else seconds

    def _check_time(self, claim: ClaimRecord) -> Breach | None:
        ran, limit = claim.running_time(clock.time_of(claim)), claim.time_limit
        site_limit, length = self._settings.limits.time, time_limit_of(claim)
        # Python code warns itself.
        if claim.is_shell:
            self._overdue.warn(claim)
        if limit and ran >= length and (limit.is_enforced or self._overdue.is_fatal()):
            is_sites = site_limit is not None and abs(site_limit - length) < 1
            return self._time_is_up(claim, length, is_sites)
        if claim.preemptible and claim.pause and claim.pause.refusal:
            self._counted_time += ran - self._last_running_time
        self._last_running_time = ran
        is_up = site_limit and self._counted_time >= site_limit
        if is_up and (claim.is_command or self._overdue.is_fatal()):
            return self._time_is_up(claim, site_limit or 0, is_sites=True)
        return None

    def _time_is_up(self, claim: ClaimRecord, length: float, is_sites: bool) -> Breach:
        source = f" (time in {self._settings.file})" if is_sites else ""
        limit = f"its time limit of {format_duration(length)}{source}"
        if is_only_released(claim):
            return Breach("time", released_message(claim, f"released at {limit}"))
        remedy = "run it in shorter parts" if is_sites else "give a longer --time"
        return Breach(
            "time",
            f"this job has reached {limit}, so it gets SIGTERM now and SIGKILL in "
            f"{format_duration(KILL_DELAY)}",
            remedy=remedy,
        )

    def _check_budget(self, claim: ClaimRecord, excess: Excess | None) -> Breach | None:
        if excess is None or claim.is_reservation:
            return None
        # The administrator may have changed the rule since the job began.
        settings = refreshed(self._settings)
        is_fatal = settings.limits.over_budget == "end"
        rule = f'over_budget = "end" in {settings.file}'
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            if not isinstance(claim.holder, PythonCode):
                self._tell(str(excess))
            if is_fatal:
                fate = "released" if is_only_released(claim) else "ended"
                grace = format_duration(OVER_BUDGET_GRACE)
                self._tell(f"it will be {fate} if it stays over for {grace} ({rule})")
        if not is_fatal or excess.seconds < OVER_BUDGET_GRACE:
            return None
        budget, used = format_size(excess.budget), format_size(excess.used)
        why = f"because it stayed over its budget of {budget} with {used} ({rule})"
        if is_only_released(claim):
            return Breach("budget", released_message(claim, f"released {why}"))
        return Breach("budget", f"this job is being ended, {why}; ask for a larger budget")
