"""What a plan implies for later: by when each waiter will start."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpuselect._records import KILL_DELAY, Requirements, Reservation, Waiter
from gpuselect._scheduling import limits, queue
from gpuselect._scheduling.availability import Availability
from gpuselect._scheduling.plan import Plan, Start, Wait


def start_times(plan: Plan) -> dict[str, float]:
    """For each waiter's ID, the Unix time by which it will start, unless others join the queue.

    A waiter is left out if that depends on a job with no enforced end, or on whose job ends first.
    """
    return {
        waiter.id: plan.snapshot.now.wall + seconds
        for availability, order in plan.queues
        for waiter, seconds in _latest_starts(plan, availability, order)
        if seconds < math.inf
    }


def promised_starts(plan: Plan) -> dict[str, float]:
    """`start_times`, and for other waiters the time by which jobs that went ahead must be gone."""
    waits = ((key, each) for key, each in plan.verdicts.items() if isinstance(each, Wait))
    needed = {key: plan.snapshot.now.wall + each.needed_in for key, each in waits if each.needed_in}
    return needed | start_times(plan)


def start_time(plan: Plan, waiter: Waiter) -> float | None:
    """The same for one waiter, without working through those behind it."""
    availability, order = plan.queue_of(waiter)
    starts = _latest_starts(plan, availability, order)
    seconds = next((seconds for each, seconds in starts if each.id == waiter.id), math.inf)
    return plan.snapshot.now.wall + seconds if seconds < math.inf else None


def _latest_starts(
    plan: Plan, availability: Availability, order: Sequence[Waiter]
) -> Iterator[tuple[Waiter, float]]:
    yield from ((each, 0.0) for each in order if isinstance(plan.verdicts[each.id], Start))
    if all(availability.ends_within(claim) == math.inf for claim in availability.rivals):
        return
    waiting = [each for each in order if isinstance(plan.verdicts[each.id], Wait)]
    calendar = _Calendar(availability, waiting)
    for waiter in queue.settled_head(waiting, availability):
        yield waiter, calendar.book(waiter)


class _Calendar:
    """Books the waiters in turn, as if every job ran to its limit. Times are seconds from now."""

    def __init__(self, availability: Availability, waiting: Sequence[Waiter]) -> None:
        self._availability = availability
        self._within_limit = limits.sure_to_stay_within(waiting, availability)
        # Until when each GPU is booked, if each waiter takes those that are due to be free first.
        self._booked: dict[str, float] = defaultdict(float)
        # A job can end early, and a waiter then takes other GPUs. That does no harm to a later one
        # that needs the same. Any other has to assume that it takes whichever suits that one least.
        self._booked_at_worst: dict[str, float] = defaultdict(float)
        self._needs: set[Requirements] = set()
        # When GPUs begin to be held back for a waiter that has none held back yet.
        self._horizon = math.inf

    def book(self, waiter: Waiter) -> float:
        """The latest time at which it starts. Infinite if that is not known."""
        availability, requires = self._availability, waiter.requires
        if self._may_be_overtaken(waiter):
            return math.inf
        self._needs.add(requires._replace(gpu_count=1))
        is_alike = len(self._needs) == 1 and not availability.snapshot.drains
        booked = self._booked if is_alike else self._booked_at_worst
        free_at = {
            uuid: max(availability.free_within(waiter, uuid), booked[uuid])
            for uuid in availability.usable(waiter)
        }
        soonest = sorted(free_at, key=free_at.__getitem__)[: requires.gpu_count]
        start = free_at[soonest[-1]] if soonest else math.inf
        meets_drain = not availability.drains(waiter, start).keys().isdisjoint(free_at)
        if start >= self._horizon or waiter.id not in self._within_limit or meets_drain:
            start = math.inf
        time = waiter.terms.enforced_time
        end = math.inf if time is None else start + time + KILL_DELAY
        if waiter.sweep and waiter.sweep.queued > 1:
            # The sweep's other jobs will follow in the same place, on any of its GPUs.
            end, soonest = math.inf, list(requires.gpus)
        for uuid in requires.gpus:
            self._booked[uuid] = max(self._booked[uuid], end if uuid in soonest else start)
            self._booked_at_worst[uuid] = max(self._booked_at_worst[uuid], end)
        return start

    def _may_be_overtaken(self, waiter: Waiter) -> bool:
        """Whether later jobs may take its GPUs, because it is too far off to hold them back."""
        held_from = self._availability.reserved_for(waiter) - queue.LONGEST_HOLD
        if held_from <= 0:
            return False
        now = self._availability.snapshot.now
        reserved = (
            claim.gpus
            for claim in self._availability.rivals
            if isinstance(claim.holder, Reservation)
            and claim.budgets is None
            and now.seconds_until(claim.holder.expires) > held_from
        )
        if not set(waiter.requires.gpus).difference(*reserved):
            return False
        self._horizon = min(self._horizon, held_from)
        return True
