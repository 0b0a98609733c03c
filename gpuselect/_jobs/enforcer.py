"""Holding a command to its time limit and its memory budget."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Literal

from gpuselect._claims.job_processes import end_processes, identify_job, is_kept_by_spared
from gpuselect._claims.peak import PeakMeter
from gpuselect._config import refreshed
from gpuselect._records import KILL_DELAY, ClaimRecord, Moment
from gpuselect._settings import Settings
from gpuselect._store import clock, names
from gpuselect._store.claim_files import end_claim
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_pause_note
from gpuselect._store.scan import scan
from gpuselect._units import format_duration, format_size

_SECONDS_BETWEEN_CHECKS = 0.5
# With over_budget = "end", a job may be over its budget for this many seconds at a stretch.
OVER_BUDGET_GRACE = 10.0
_SECONDS_BETWEEN_WARNINGS = 600.0

Breach = Literal["time", "budget"]


class Enforcer:
    """`tell` writes a message to the job's stderr, and must not block."""

    def __init__(
        self,
        claim: ClaimRecord,
        folder: Folder,
        meter: PeakMeter,
        settings: Settings,
        tell: Callable[[str], None],
    ) -> None:
        # The limit for which the job has been ended, if it has.
        self.breach: Breach | None = None
        self._claim = claim
        self._folder = folder
        self._meter = meter
        self._settings = settings
        self._tell = tell
        self._next_warning = 0.0
        self._ending: threading.Thread | None = None

    def check(self) -> float:
        """Act on any limit that has been passed. Returns the seconds until the next check."""
        seconds = math.inf
        for check in (self._check_time, self._check_budget):
            if self._ending is None:
                seconds = min(seconds, check())
        return seconds

    def end_job(self, message: str, grace: float = KILL_DELAY) -> None:
        """Begin to end all the job's processes. The claim is watched meanwhile."""
        if self._ending is None:
            self._tell(message)
            self._ending = threading.Thread(target=self._end_processes, args=[grace])
            try:
                self._ending.start()
            except RuntimeError:
                # The job has used up all the processes that its user may have.
                self._end_processes(grace)

    def finish(self) -> None:
        """Wait until the last process is gone, which can be after the claim has ended."""
        if self._ending and self._ending.is_alive():
            self._ending.join()

    def _end_processes(self, grace: float) -> None:
        claims: list[ClaimRecord] = []
        with contextlib.suppress(OSError):
            contents = scan(self._folder)
            claims = [*contents.claims, *contents.paused]
        job = identify_job(self._claim, claims)
        if not end_processes([job], grace) and is_kept_by_spared(job):
            with contextlib.suppress(OSError):
                if self._claim.id + names.CLAIM in self._folder:
                    end_claim(self._folder, self._claim)

    def _check_time(self) -> float:
        limit = self._claim.time_limit
        if limit is None or not limit.is_enforced:
            return math.inf
        if (left := clock.seconds_until(limit.ends)) > 0:
            return left
        # Time spent paused does not count. A job is also paused with each of its outer claims.
        claims = (self._claim._replace(id=each) for each in (self._claim.id, *self._claim.outer))
        notes = [note for each in claims if (note := read_pause_note(self._folder, each))]
        if any(note.step for note in notes):
            return _SECONDS_BETWEEN_CHECKS
        spans = (span for note in notes for span in note.pauses)
        paused = sum(end - start for start, end in spans if end > (self._claim.started or 0))
        if (left := clock.seconds_until(limit.ends.plus(paused))) > 0:
            return left
        self.breach = "time"
        self.end_job(self._time_message(limit.ends))
        return math.inf

    def _time_message(self, ends: Moment) -> str:
        length, site_limit = ends.wall - (self._claim.started or 0), self._settings.limits.time
        source, remedy = "", "give a longer --time"
        if site_limit is not None and abs(site_limit - length) < 1:
            source, remedy = f" (time in {self._settings.file})", "run it in shorter parts"
        return (
            f"this job has reached its time limit of {format_duration(length)}{source}, so it gets "
            f"SIGTERM now and SIGKILL in {format_duration(KILL_DELAY)}; {remedy}"
        )

    def _check_budget(self) -> float:
        if not self._claim.budgets:
            return math.inf
        if excess := self._meter.excess:
            # The administrator may have changed the rule since the job began.
            settings = refreshed(self._settings)
            is_fatal = settings.limits.over_budget == "end"
            rule = f'over_budget = "end" in {settings.file}'
            if time.monotonic() >= self._next_warning:
                self._next_warning = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
                self._tell(str(excess))
                if is_fatal:
                    grace = format_duration(OVER_BUDGET_GRACE)
                    self._tell(f"it will be ended if it stays over for {grace} ({rule})")
            if is_fatal and excess.seconds >= OVER_BUDGET_GRACE:
                self.breach = "budget"
                self.end_job(
                    f"this job is being ended, because it stayed over its budget of "
                    f"{format_size(excess.budget)} with {format_size(excess.used)} ({rule}); "
                    "ask for a larger budget"
                )
        return _SECONDS_BETWEEN_CHECKS
