"""Holding a claim to its limits: its time, its budget, and how long it may stand idle."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuselect._base import clock
from gpuselect._base.config import refreshed
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.messages import say
from gpuselect._base.records import KILL_DELAY, Cause, ClaimRecord, Process, PythonCode, Waiter
from gpuselect._base.settings import Settings
from gpuselect._base.units import format_duration, format_size
from gpuselect._claims.changes import release
from gpuselect._claims.claimant import Grant
from gpuselect._claims.harm import END_REASONS
from gpuselect._claims.peak import Excess
from gpuselect._claims.site import read_contents, read_plan, read_waiters
from gpuselect._claims.wording import name_holder
from gpuselect._devices.backend import Backend
from gpuselect._pinning.pinned_claims import PinnedClaim
from gpuselect._scheduling.load import may_hold_memory
from gpuselect._scheduling.plan import Plan, Wait
from gpuselect._store import names
from gpuselect._store.claim_files import was_released
from gpuselect._store.folder import Folder, FolderLockedError
from gpuselect._store.scan import Contents, scan, with_pauses
from gpuselect._store.waiters import ring_doorbell
from gpuselect._supervisor.attaching import attach
from gpuselect._supervisor.ending import is_only_released
from gpuselect._supervisor.job_stderr import released_message

# Judging a job by its time limit and its memory budget.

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


class LimitChecker:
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


# The time limit of a shell or a Python claim, which is ended only if the site says so.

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


# Releasing a shell's claim or a reservation that holds no GPU memory while somebody waits.

_SECONDS_BETWEEN_IDLE_CHECKS = 1.0
_LOCK_PATIENCE = 1.0


def seconds_to_idle_check(empty_since: float | None, settings: Settings) -> float:
    idle = settings.limits.idle
    if idle is None or empty_since is None:
        return max(idle or math.inf, _SECONDS_BETWEEN_IDLE_CHECKS)
    left = empty_since + idle - time.monotonic()
    return left if left > 0 else _SECONDS_BETWEEN_IDLE_CHECKS


def release_if_in_the_way(
    claim: ClaimRecord,
    empty_since: float | None,
    folder: Folder,
    backend: Backend,
    settings: Settings,
) -> str | None:
    """Returns what to tell its owner, if it was released."""
    idle = settings.limits.idle
    if idle is None or empty_since is None or time.monotonic() - empty_since < idle:
        return None
    with contextlib.suppress(GpuSelectError, FolderLockedError, OSError):
        waiters = read_waiters(folder, scan(folder))
        if all(set(claim.gpus).isdisjoint(each.requires.gpus) for each in waiters):
            return None
        machine = backend.read()
        # Under the lock, two idle claims do not both make way for one waiter.
        with folder.lock(_LOCK_PATIENCE):
            contents = read_contents(folder, machine)
            plan = read_plan(machine, settings, folder, contents)
            if _is_unused(claim, contents, plan) and (waiter := _kept_waiting(claim, plan)):
                release(folder, contents, claim, "idle")
                return released_message(
                    claim,
                    f"released for {name_holder(waiter)}, because it was idle for "
                    f"{format_duration(idle)} (idle in {settings.file})",
                )
    return None


def _is_unused(claim: ClaimRecord, contents: Contents, plan: Plan) -> bool:
    snapshot = plan.snapshot
    requests: Sequence[ClaimRecord | Waiter]
    requests = [*contents.claims, *contents.paused, *snapshot.waiters]
    gpus = [gpu for gpu in snapshot.machine.gpus if gpu.uuid in claim.gpus]
    return (
        any(each.id == claim.id for each in contents.claims)
        and not any(claim.id in each.outer for each in requests)
        and not (
            snapshot.machine.backend.is_real
            and any(may_hold_memory(claim, gpu, snapshot.owners) for gpu in gpus)
        )
    )


def _kept_waiting(claim: ClaimRecord, plan: Plan) -> Waiter | None:
    """A waiter in whose way the claim stands, or a reservation around it."""
    reservations = (each for each in plan.snapshot.claims if each.is_reservation)
    ids = {claim.id, *(each.id for each in reservations if each.id in claim.outer)}
    for waiter in plan.snapshot.waiters:
        verdict = plan.verdicts[waiter.id]
        # A preemptible request takes only GPUs that nobody else wants.
        if isinstance(verdict, Wait) and not (waiter.is_stopped or waiter.terms.preemptible):
            obstacles = (verdict.obstacles.get(uuid) for uuid in claim.gpus)
            if any(holder.id in ids for each in obstacles if each for holder in each.holders):
                return waiter
    return None


# The limits of a Python claim. A thread warns the program, and a supervisor ends it.
#
# The thread's words reach a notebook's cell too. The supervisor works even if the program is
# stopped, and is started only where the site ends such programs.

_LONGEST_NAP = 30.0


def limit_python_claim(
    held: PinnedClaim, _request: object, settings: Settings, _seat: object
) -> None:
    held.undo.append(watch_python_claim(held.grant, settings))


def watch_python_claim(grant: Grant, settings: Settings) -> Callable[[], None]:
    """Returns the function to call before the claim is released."""
    # A worker is held to the limits of its pool.
    if grant.record.is_member:
        return lambda: None
    watcher = _Watcher(grant, settings)
    seconds = watcher.look()
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=watcher.run, args=[seconds], daemon=True).start()
    return watcher.stop


class _Watcher:
    def __init__(self, grant: Grant, settings: Settings) -> None:
        self._grant = grant
        self._settings = settings
        self._overdue = Overdue(settings, say)
        self._is_supervised = False
        self._stopped = threading.Event()
        # Keeps the claim's folder open during a look.
        self._lock = threading.Lock()

    def run(self, seconds: float) -> None:
        while not self._stopped.wait(seconds):
            seconds = self.look()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()

    def look(self) -> float:
        """Returns the seconds until the next look."""
        folder, claim = self._grant.files.folder, self._grant.record
        with self._lock, contextlib.suppress(OSError):
            if not (self._stopped.is_set() or was_released(folder, claim.id)):
                self._supervise_if_it_can_be_ended()
                claim = with_pauses(folder, claim)
                self._overdue.warn(claim)
                return min(self._overdue.seconds_to_next_check(claim), _LONGEST_NAP)
        return _LONGEST_NAP

    def _supervise_if_it_can_be_ended(self) -> None:
        grant, limits = self._grant, refreshed(self._settings).limits
        claim, backend = grant.record, grant.machine.backend
        can_be_ended = (claim.time_limit and limits.overdue == "end") or (
            claim.budgets and limits.over_budget == "end"
        )
        folder = grant.files.folder
        if can_be_ended and not (
            self._is_supervised or ring_doorbell(folder, claim.id + names.WATCH)
        ):
            self._is_supervised = True
            # The program must not wait for another Python to start.
            arguments = (folder, claim, backend, "limits")
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=attach, args=arguments, daemon=True).start()
