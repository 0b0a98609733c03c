"""What a plan means for those who wait."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuselect._base.records import (
    KILL_DELAY,
    ClaimRecord,
    Process,
    PythonCode,
    Requirements,
    Reservation,
    Waiter,
)
from gpuselect._devices.gpu import Gpu
from gpuselect._scheduling import queue
from gpuselect._scheduling.availability import Availability
from gpuselect._scheduling.plan import Plan, Start, Wait
from gpuselect._scheduling.rank_map import gangs_of

# What a plan implies for later: by when each waiter will start.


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
        self._within_limit = queue.sure_to_stay_within(waiting, availability)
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


# What a waiter has to watch while it sleeps. This follows from the plan.


class Watch(NamedTuple):
    """Only the front of the queue watches GPUs. It wakes the others when their turn comes."""

    place: int = 1
    is_front: bool = False
    # Those whose end could change the plan for this waiter.
    claims: Sequence[ClaimRecord] = ()
    waiters: Sequence[Waiter] = ()
    strangers: Sequence[Process] = ()
    # GPUs on which memory might be freed with no event to announce it.
    short_of_memory: Sequence[Gpu] = ()


def what_to_watch(plan: Plan, waiter: Waiter) -> Watch:
    verdict, snapshot = plan.verdicts[waiter.id], plan.snapshot
    if not isinstance(verdict, Wait):
        gangs = {each.record.id for each in gangs_of(waiter, snapshot.claims)}
        seated = [claim for claim in snapshot.claims if gangs.intersection(claim.outer)]
        launch = [each for each in snapshot.waiters if each.gang == waiter.gang]
        return Watch(claims=seated, waiters=[each for each in launch[:1] if each.id != waiter.id])
    availability, _ = plan.queue_of(waiter)
    ahead, watched = plan.ahead_of(waiter), availability.with_sharers(verdict.watched)
    # If the waiter just ahead is killed, it cannot wake anyone, so the next one notices.
    waiters = ahead[-1:] + (plan.starting() if watched else [])
    short = [
        availability.gpus[uuid]
        for uuid in (() if verdict.is_over_limit else verdict.watched)
        if uuid in availability.gpus
        and uuid not in availability.drains(waiter)
        and (waiter.requires.memory is not None or not availability.load(waiter, uuid).rivals)
    ]
    owners = (snapshot.owners.get(each.pid) for gpu in short for each in gpu.processes or ())
    return Watch(
        len(ahead) + 1,
        bool(watched or verdict.held_back),
        [each for each in (*snapshot.claims, *snapshot.drains) if watched.intersection(each.gpus)],
        waiters,
        [owner.process for owner in owners if owner and owner.process and not owner.claims],
        short,
    )


# Finding the waiters that wait for each other in a circle, and so would wait for ever.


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
        # The threads and tasks of one process often just take turns on its GPUs. A claim that is
        # only planned does not show what will hold it, so it is left out.
        take_turns = len(processes) == 1 and all(
            isinstance(claim.holder, PythonCode) or claim.id in plan.verdicts
            for _, held in stuck.values()
            for claim in held
        )
        circle += [] if take_turns else [waiter for waiter, _ in stuck.values()]
    return circle


def _can_go(waiter: Waiter, stuck: dict[str, tuple[Waiter, list[ClaimRecord]]], plan: Plan) -> bool:
    availability, order = plan.queue_of(waiter)
    held = [claim for _, claims in stuck.values() for claim in claims]
    if queue.is_over_limit(waiter, availability, beside=held):
        return False
    # The GPUs that it needs may also be held back for an earlier waiter that is stuck.
    held_ids, left = {claim.id for claim in held}, set(waiter.requires.gpus)
    for earlier in order[: order.index(waiter)]:
        wait = plan.verdicts[earlier.id]
        if isinstance(wait, Wait) and not availability.can_start_beside(earlier, held_ids):
            left.difference_update(wait.held_back)
    fitting = sum(availability.fits_beside(waiter, uuid, held_ids) for uuid in left)
    return fitting >= waiter.requires.gpu_count or not availability.usable(waiter)
