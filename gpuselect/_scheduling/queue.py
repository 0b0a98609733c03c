"""The rules of the queue: whose turn it is, what is held back for them, and who may go ahead."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuselect._records import KILL_DELAY, ClaimRecord, RecentUse, Waiter
from gpuselect._scheduling.availability import Availability, fraction_of

# GPUs are not held back for a waiter that reservations keep from starting for longer than this.
LONGEST_HOLD = 6 * 3600.0
# A user who holds GPUs goes next once others have started this many claims since that user's last
# one. Otherwise someone with one long job might never get a second.
MOST_TIMES_PASSED = 8
# A waiter keeps its turn for good this long after GPUs were first left idle for it. A much shorter
# time would let heavy users' long jobs ahead of everyone's short ones.
TURN_KEPT_AFTER = 12 * 3600.0


# The order


def serving_order(waiters: Sequence[Waiter], availability: Availability) -> list[Waiter]:
    """Sort waiters, given in the order of arrival, into the order in which they are served."""
    ordinary = (waiter for waiter in waiters if not waiter.terms.preemptible)
    resuming = (each for each in waiters if each.terms.preemptible and each.terms.resumes)
    preemptible = (each for each in waiters if each.terms.preemptible and not each.terms.resumes)
    order: list[Waiter] = []
    for group in (ordinary, resuming, preemptible):
        # A waiter of release 0.1 lets every earlier one go first. If one of those were sorted
        # behind it, each would wait for the other. So nobody is sorted past such a waiter.
        for is_fifo_only, run in itertools.groupby(group, lambda waiter: waiter.is_fifo_only):
            if is_fifo_only:
                order += run
            elif availability.snapshot.settings.queue == "fifo":
                order += _by_arrival(list(run))
            else:
                order += _by_turns(run, availability)
    return order


def _by_arrival(waiters: Sequence[Waiter]) -> list[Waiter]:
    """A request goes behind its own user's more urgent ones, so that no other user loses by it."""
    places: dict[str, tuple[int, int]] = {}
    for own in _by_user(waiters).values():
        latest_tickets = itertools.accumulate((waiter.ticket for waiter in own), max)
        for number, (waiter, ticket) in enumerate(zip(own, latest_tickets, strict=True)):
            places[waiter.id] = (ticket, number)
    return sorted(waiters, key=lambda waiter: places[waiter.id])


def _by_turns(waiters: Iterable[Waiter], availability: Availability) -> Iterator[Waiter]:
    by_user = _by_user(waiters)
    if len(by_user) <= 1:
        yield from itertools.chain(*by_user.values())
        return
    held, now = gpus_held(availability), availability.snapshot.now.wall
    used, starts = _recent_use(availability)
    turns: list[tuple[float, float, float, int, int, int]] = []
    for uid, own in by_user.items():
        # Users who are owed a turn come first. The rest go by what they hold, and then have used.
        owed_since = _passed_since(uid, own, starts) if held[uid] else math.inf
        first = next((each for each in own if can_be_served(each, availability)), own[0])
        if first.held_back_since and now - first.held_back_since >= TURN_KEPT_AFTER:
            owed_since = min(owed_since, first.held_back_since)
        turns.append((owed_since, round(held[uid], 6), used[uid], own[0].ticket, uid, 0))
    heapq.heapify(turns)
    # What each kind of request adds to its user's GPUs. One that cannot be served adds nothing.
    sizes: dict[Hashable, float] = {}
    while turns:
        owed_since, holds, use, _, uid, number = heapq.heappop(turns)
        own = by_user[uid]
        yield (waiter := own[number])
        if number + 1 == len(own):
            continue
        if (size := sizes.get(kind := availability.kind_of(waiter))) is None:
            is_served = can_be_served(waiter, availability)
            size = sizes[kind] = gpus_wanted(waiter, availability) if is_served else 0
        if size:
            owed_since, holds = math.inf, round(holds + size, 6)
        heapq.heappush(turns, (owed_since, holds, use, own[number + 1].ticket, uid, number + 1))


def _by_user(waiters: Iterable[Waiter]) -> dict[int, list[Waiter]]:
    """Each user's requests by priority, and then by arrival."""
    by_user: dict[int, list[Waiter]] = {}
    for waiter in sorted(waiters, key=lambda waiter: -waiter.terms.priority):
        by_user.setdefault(waiter.uid, []).append(waiter)
    return by_user


def _recent_use(availability: Availability) -> tuple[dict[int, float], list[tuple[float, int]]]:
    """Each user's recent GPU-seconds, and when whose claims started. Live claims count too."""
    snapshot = availability.snapshot
    by_user = dict(snapshot.recent_use)
    for claim in snapshot.claims:
        if claim.uid is not None:
            so_far = by_user.get(claim.uid, RecentUse())
            by_user[claim.uid] = so_far.with_claim(claim, snapshot.now.wall)
    used = defaultdict(float, {uid: use.as_of(snapshot.now.wall) for uid, use in by_user.items()})
    return used, [(started, uid) for uid, use in by_user.items() for _, started in use.starts]


def _passed_since(uid: int, own: Sequence[Waiter], starts: Sequence[tuple[float, int]]) -> float:
    """Since when a user has been passed over too often. Infinite if they have not been."""
    first_request = min(waiter.requested or math.inf for waiter in own)
    since = max([first_request, *(started for started, user in starts if user == uid)])
    times_passed = sum(started > since for started, _ in starts)
    return since if times_passed >= MOST_TIMES_PASSED else math.inf


def let_holders_ahead(order: list[Waiter], availability: Availability) -> set[str]:
    """Move a waiter ahead of any that needs the GPUs its process holds. Returns the IDs moved.

    Otherwise each would wait for the other. A claim that was got this way does not earn another
    such move, or one process could stay ahead for ever.
    """
    moved = set()
    holders = {claim.process for claim in availability.rivals}
    for waiter in [each for each in order if each.process in holders or each.ancestor_claims]:
        held = {each.id for each in claims_held_by(waiter, availability) if not each.skipped_queue}
        place = order.index(waiter)
        for earlier_place, earlier in enumerate(order[:place] if held else ()):
            if (
                earlier.process != waiter.process
                and availability.usable(earlier)
                and not availability.can_start_beside(earlier, held)
            ):
                order.insert(earlier_place, order.pop(place))
                moved.add(waiter.id)
                break
    return moved


def claims_held_by(waiter: Waiter, availability: Availability) -> list[ClaimRecord]:
    """The claims that may be unable to end until this waiter has been served."""
    if waiter.sweep:
        return []
    return [
        claim
        for claim in availability.rivals
        if claim.uid == waiter.uid
        and claim.process is not None
        and (claim.process == waiter.process or claim.id in waiter.ancestor_claims)
    ]


# Holding GPUs back


class Hold(NamedTuple):
    """A GPU that is kept for a waiter."""

    waiter: Waiter
    # The seconds until the waiter can use it. Zero if that is not known.
    needed_in: float


def can_be_served(waiter: Waiter, availability: Availability) -> bool:
    """Whether GPUs are worth holding back for it: only claims that may end soon are in its way."""
    return (
        not waiter.is_stopped
        and bool(availability.usable(waiter))
        and availability.reserved_for(waiter) <= LONGEST_HOLD
    )


def may_backfill(waiter: Waiter, hold: Hold) -> bool:
    """Whether a later waiter is sure to have left a held-back GPU before it is needed."""
    time = waiter.terms.enforced_time
    return time is not None and not waiter.terms.preemptible and time + KILL_DELAY <= hold.needed_in


def would_postpone(waiter: Waiter, hold: Hold) -> bool:
    """Whether a new reservation would push back a waiter that is already many hours away.

    If that were allowed, one reservation after another could keep it waiting for ever.
    """
    return waiter.terms.reserves is not None and waiter.terms.reserves > hold.needed_in


# The site's limit on GPUs for each user


def is_over_limit(waiter: Waiter, availability: Availability) -> bool:
    limit = availability.snapshot.settings.limits.gpus_per_user
    if limit is None or availability.outer or waiter.terms.preemptible:
        return False
    held = gpus_held(availability)[waiter.uid]
    # A request that is over the limit by itself was refused, unless its release knows no limits.
    return held > 0 and round(held + gpus_wanted(waiter, availability), 6) > limit


def gpus_held(availability: Availability) -> dict[int, float]:
    """By user ID. A share counts as its fraction of a GPU, and a preemptible claim not at all."""
    held: dict[int, float] = defaultdict(float)
    for claim in availability.rivals:
        if claim.uid is not None and not (claim.preemptible and not _cannot_be_paused(claim)):
            gpus = (availability.gpus.get(uuid) for uuid in claim.gpus)
            fractions = (fraction_of(gpu, claim.budget(gpu.uuid)) if gpu else 1 for gpu in gpus)
            held[claim.uid] += sum(fractions)
    return held


def gpus_wanted(waiter: Waiter, availability: Availability) -> float:
    requires, gpus = waiter.requires, availability.gpus
    if requires.memory is None:
        return requires.gpu_count
    fractions = (fraction_of(gpus[uuid], requires.memory) for uuid in requires.gpus if uuid in gpus)
    return requires.gpu_count * max(fractions, default=1.0)


def _cannot_be_paused(claim: ClaimRecord) -> bool:
    return claim.pause is not None and not claim.pause.preemptible
