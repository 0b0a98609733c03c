"""What a plan implies for later: by when each waiter will start, and who may wait for ever."""

import math
from collections.abc import Iterator, Sequence

from gpuselect._records import KILL_DELAY, ClaimRecord, PythonCode, Waiter
from gpuselect._scheduling import queue
from gpuselect._scheduling.availability import Availability
from gpuselect._scheduling.plan import Plan, Start, Wait


def start_times(plan: Plan) -> dict[str, float]:
    """For each waiter's ID, the Unix time by which it will start, unless others join the queue.

    A waiter is left out if that depends on a job with no enforced end, or on whose job ends first.
    """
    return {
        waiter.id: plan.snapshot.now.wall + seconds
        for availability, order in plan.queues
        for waiter, seconds in _latest_starts(plan, availability, plan.requests(order))
        if seconds < math.inf
    }


def _latest_starts(
    plan: Plan, availability: Availability, order: Sequence[Waiter]
) -> Iterator[tuple[Waiter, float]]:
    # For each GPU, the seconds until the waiters so far no longer need it.
    taken_for = dict.fromkeys(availability.gpus, 0.0)
    if any(availability.ends_within(claim) < math.inf for claim in availability.rivals):
        certain = _certain_part(plan, availability, order)
    else:
        certain = set()
    for waiter in order:
        verdict, count = plan.verdicts[waiter.id], waiter.requires.gpu_count
        if isinstance(verdict, Start):
            yield waiter, 0.0
            continue
        if waiter.id not in certain or waiter.is_stopped or not availability.usable(waiter):
            continue
        if isinstance(verdict, Wait) and verdict.is_over_limit:
            return
        free_in = {
            uuid: max(availability.free_within(waiter, uuid), taken_for.get(uuid, 0.0))
            for uuid in availability.usable(waiter)
        }
        soonest = sorted(free_in, key=free_in.__getitem__)[:count]
        start = free_in[soonest[-1]]
        if not queue.can_be_served(waiter, availability):
            # Nothing is held back for it yet, so any job may take a GPU that is free until then.
            if free_in[soonest[0]] < start - queue.LONGEST_HOLD:
                continue
        else:
            taken_for |= {uuid: max(seconds, start) for uuid, seconds in free_in.items()}
        yield waiter, start
        time = waiter.terms.enforced_time
        lasts = math.inf if time is None else time + KILL_DELAY
        taken_for |= dict.fromkeys(soonest, start + lasts)


def _certain_part(plan: Plan, availability: Availability, order: Sequence[Waiter]) -> set[str]:
    """The IDs at the head of the queue whose order stays the same when today's claims end."""
    waiting = [waiter for waiter in order if not isinstance(plan.verdicts[waiter.id], Start)]
    emptied = Availability(plan.snapshot, availability.outer)
    emptied.rivals = [claim._replace(uid=None) for claim in availability.rivals]
    later = queue.serving_order(sorted(waiting, key=lambda waiter: waiter.ticket), emptied)
    certain: set[str] = set()
    for now, then in zip(waiting, later, strict=True):
        if now is not then or now.terms.preemptible:
            break
        certain.add(now.id)
    return certain


def circle_of_waits(plan: Plan) -> list[Waiter]:
    """Waiters that each hold GPUs, and can start only when one of them gives some up."""
    circle: list[Waiter] = []
    for availability, order in plan.queues:
        stuck = {
            waiter.id: (waiter, held)
            for waiter in order
            if isinstance(plan.verdicts[waiter.id], Wait)
            and (held := queue.claims_held_by(waiter, availability))
        }
        # A waiter that can start beside the stuck ones' claims is not stuck, and will end its own.
        while free := [each for each, _ in stuck.values() if _can_go(each, stuck, plan)]:
            for waiter in free:
                del stuck[waiter.id]
        processes = {waiter.process for waiter, _ in stuck.values()}
        # The threads and tasks of one process often just take turns on its GPUs.
        take_turns = len(processes) == 1 and all(
            isinstance(claim.holder, PythonCode) for _, held in stuck.values() for claim in held
        )
        circle += [] if take_turns else [waiter for waiter, _ in stuck.values()]
    return circle


def _can_go(waiter: Waiter, stuck: dict[str, tuple[Waiter, list[ClaimRecord]]], plan: Plan) -> bool:
    availability, order = plan.queue_of(waiter)
    held = [claim for _, claims in stuck.values() for claim in claims]
    limit, verdict = plan.snapshot.settings.limits.gpus_per_user, plan.verdicts[waiter.id]
    if limit is not None and isinstance(verdict, Wait) and verdict.is_over_limit:
        own = {each.id: each.fraction * len(each.gpus) for each in held if each.uid == waiter.uid}
        return sum(own.values()) + queue.gpus_wanted(waiter, availability) <= limit
    # The GPUs that it needs may also be held back for an earlier waiter that is stuck.
    held_ids, left = {claim.id for claim in held}, set(waiter.requires.gpus)
    for earlier in order[: order.index(waiter)]:
        wait = plan.verdicts[earlier.id]
        if isinstance(wait, Wait) and not availability.can_start_beside(earlier, held_ids):
            left.difference_update(wait.held_back)
    fitting = sum(availability.fits_beside(waiter, uuid, held_ids) for uuid in left)
    return fitting >= waiter.requires.gpu_count or not availability.usable(waiter)
