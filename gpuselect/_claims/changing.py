"""Changing the time limit or the priority of jobs that are running."""

import math
from collections.abc import Mapping, Sequence

from gpuselect._claims.draining import refuse_to_run_into_drain
from gpuselect._claims.planning import Site, read_contents, read_plan
from gpuselect._claims.wording import clock_time, name_holder
from gpuselect._errors import GpuBusyError
from gpuselect._messages import say
from gpuselect._records import ClaimRecord, TimeLimit
from gpuselect._scheduling.forecast import promised_starts
from gpuselect._scheduling.plan import Plan, make_plan
from gpuselect._store import clock, names
from gpuselect._store.claim_files import rewrite_record
from gpuselect._store.folder import Folder, explain_failures
from gpuselect._store.scan import read_record
from gpuselect._store.wakeup import ring_doorbell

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
