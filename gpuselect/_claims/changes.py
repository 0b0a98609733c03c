"""Changing claims from outside their jobs."""

import math
from collections.abc import Mapping, Sequence

from gpuselect._base import clock
from gpuselect._base.errors import GpuBusyError, UsageError
from gpuselect._base.messages import say
from gpuselect._base.records import ClaimRecord, Drain, Gang, Moment, Reservation, TimeLimit, Waiter
from gpuselect._claims.granting import clear_ended, finish, with_aliases
from gpuselect._claims.site import Site, read_contents, read_plan, read_waiters
from gpuselect._claims.wording import LOAN, clock_time, describe_drain, name_holder
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import Gpu
from gpuselect._scheduling.forecast import promised_starts
from gpuselect._scheduling.plan import Plan, Wait, make_plan
from gpuselect._scheduling.queue import LONGEST_LOAN
from gpuselect._store import names
from gpuselect._store.claim_files import ClaimFiles, change_expiry, remove_files, rewrite_record
from gpuselect._store.folder import Folder, explain_failures
from gpuselect._store.scan import Contents, read_record, scan
from gpuselect._store.waiters import ring_doorbell, withdraw

# Ending or extending a claim from outside its job, and withdrawing a waiting request.


def release(folder: Folder, contents: Contents, claim: ClaimRecord, reason: str) -> None:
    """End the claim and those of its ranks. No process is signalled."""
    ranks = (c for c in contents.claims if c.seat is not None and c.outer[:1] == (claim.id,))
    for each in (*ranks, claim):
        finish(folder, each, reason)
    if isinstance(claim.holder, Reservation | Drain | Gang):
        # No process holds its files, so none will come to clear them away.
        remove_files(folder, claim)


def withdraw_request(folder: Folder, contents: Contents, waiter: Waiter) -> None:
    """The ranks of one launch are one request, so all of them leave the queue."""
    others = read_waiters(folder, contents) if waiter.gang else []
    for each in [each for each in others if each.gang == waiter.gang] or [waiter]:
        withdraw(folder, each)


def extend(folder: Folder, reservation: ClaimRecord, seconds: float) -> ClaimRecord:
    """Make the reservation end this many seconds from now."""
    with folder.lock():
        # Once it has ended, someone else may have its GPUs.
        contents = scan(folder)
        if not any(claim.id == reservation.id for claim in contents.claims):
            raise UsageError(f"reservation {reservation.id} has just ended", "make a new one")
        expires = clock.now().plus(seconds)
        refuse_to_run_into_drain(reservation, expires, contents.drains)
        return change_expiry(folder, reservation, expires)


# Changing the time limit or the priority of jobs that are running.

# Closer to its limit than this, a job's supervisor may already have decided to end it.
_LAST_MOMENT = 0.1


def change_running(
    path: str,
    site: Site,
    jobs: Sequence[ClaimRecord],
    time: float | None,
    priority: int | None,
    is_trial: bool = False,
) -> None:
    """Change all of them or, if that would break a promise to a waiter, none.

    A trial only raises what the change would raise.
    """
    processes, machine = {job.id: job.process for job in jobs}, site.backend.read()
    with explain_failures(path), Folder(path) as folder, folder.lock():
        contents = read_contents(folder, machine)
        claims = [
            claim
            for claim in (*contents.claims, *contents.paused)
            if claim.id in processes and claim.process == processes[claim.id]
        ]
        limits = {claim.id: _new_limit(claim, time, is_trial) for claim in claims}
        plan = read_plan(machine, site.settings, folder, contents)
        _refuse_to_delay(plan, limits)
        _refuse_long_loans(plan, limits)
        for claim in claims:
            if limit := limits[claim.id]:
                ends = limit.ends.plus(claim.paused_seconds)
                refuse_to_run_into_drain(claim, ends, contents.drains)
        for claim in () if is_trial else claims:
            if record := read_record(folder, claim.id)[0]:
                record = record._replace(
                    time_limit=limits[claim.id],
                    priority=record.priority if priority is None else priority,
                )
                is_paused = claim in contents.paused
                rewrite_record(folder, record, names.PAUSED if is_paused else names.CLAIM)
                ring_doorbell(folder, claim.id + names.WATCH)
        for waiter in plan.front:
            ring_doorbell(folder, waiter.id + names.DOORBELL)


def _new_limit(claim: ClaimRecord, time: float | None, is_trial: bool) -> TimeLimit | None:
    if time is None:
        return claim.time_limit
    now, tell = clock.now(), (lambda _: None) if is_trial else say
    if claim.ends_by and now.seconds_until(claim.ends_by) < _LAST_MOMENT:
        tell(f"{claim.id} is being ended already, so the new time applies from its next attempt")
        return claim.time_limit
    if claim.running_time(claim.clock(now)) >= time:
        tell(f"{claim.id} has already run for longer than that, so it is ended now")
    started = claim.started or 0
    began = now.plus(started - claim.clock(now))._replace(wall=started)
    return TimeLimit(began.plus(time), is_enforced=True)


def _refuse_to_delay(plan: Plan, limits: Mapping[str, TimeLimit | None]) -> None:
    """A sweep's own queued jobs do not count, since it is their owner who asks."""
    claims = plan.snapshot.claims
    own = {(each.uid, each.sweep.id) for each in claims if each.id in limits and each.sweep}
    changed = [each._replace(time_limit=limits.get(each.id, each.time_limit)) for each in claims]
    before = promised_starts(plan)
    after = promised_starts(make_plan(plan.snapshot._replace(claims=changed)))
    for waiter in plan.snapshot.waiters:
        is_own = waiter.sweep and (waiter.uid, waiter.sweep.id) in own
        if not is_own and after.get(waiter.id, math.inf) > before.get(waiter.id, math.inf) + 0.001:
            raise GpuBusyError(
                f"a longer time would delay {name_holder(waiter)}, who was promised that GPU by "
                f"{clock_time(before[waiter.id])}",
                "nothing was changed, so let the job end in time, or try again once that request "
                "has left the queue",
            )


def _refuse_long_loans(plan: Plan, limits: Mapping[str, TimeLimit | None]) -> None:
    """A waiter whose start cannot be foreseen has lent its GPUs for a short time only."""
    now = plan.snapshot.now
    for claim in (each for each in plan.snapshot.claims if each.is_backfill):
        ends = claim._replace(time_limit=limits.get(claim.id)).ends_by
        if claim.gives_way or ends is None or now.seconds_until(ends) <= LONGEST_LOAN:
            continue
        if claim.ends_by is None or claim.ends_by.seconds_until(ends) <= 0:
            continue
        for waiter in plan.front:
            wait = plan.verdicts[waiter.id]
            if isinstance(wait, Wait) and wait.open_ended and {*wait.held_back} & {*claim.gpus}:
                raise GpuBusyError(
                    f"{claim.id} uses a GPU that is held back for {name_holder(waiter)}",
                    f"nothing was changed, so give a time that ends within {LOAN} from now",
                )


# Taking GPUs out of service, and keeping claims from being lengthened into that time.

# Earlier releases need an end even for a drain that has none.
_NEVER = 10 * 365 * 86400.0


def add_drain(
    folder: Folder,
    machine: Machine,
    gpus: Sequence[Gpu],
    starts: Moment,
    seconds: float | None,
    reason: str | None,
) -> ClaimRecord:
    now = clock.now()
    record = ClaimRecord(
        names.new_id(),
        0,
        Drain(starts.plus(seconds or _NEVER), starts, reason, is_open_ended=seconds is None),
        tuple(gpu.uuid for gpu in gpus),
        # This is what earlier releases show.
        label=f"drain: {reason}" if reason else "drain",
        requested=now.wall,
        started=now.wall,
    )
    with folder.lock():
        contents = read_contents(folder, machine)
        clear_ended(folder, contents)
        files = ClaimFiles(folder.path, with_aliases(record, machine))
        files.publish(folder)
        files.close()
    # GPUs that were held back for a waiter may now be of no use to it.
    for _, waiter_id in contents.queue:
        ring_doorbell(folder, waiter_id + names.DOORBELL)
    return record


def refuse_to_run_into_drain(
    claim: ClaimRecord, new_end: Moment, drains: Sequence[ClaimRecord]
) -> None:
    if claim.ends_by is None or claim.ends_by.seconds_until(new_end) <= 0:
        return
    for each in drains:
        drain, is_on_its_gpus = each.holder, not set(each.gpus).isdisjoint(claim.gpus)
        if isinstance(drain, Drain) and is_on_its_gpus and drain.starts.seconds_until(new_end) > 0:
            raise GpuBusyError(
                f"{claim.id} would then run into a drain {describe_drain(drain)}",
                "nothing was changed, so give a time that ends before that",
            )
