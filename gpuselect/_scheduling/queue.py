"""The rules of the queue: whose turn it is, what is held back for them, and who may go ahead."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuselect._base.records import KILL_DELAY, ClaimRecord, RecentUse, Requirements, Waiter
from gpuselect._scheduling.availability import Availability, fraction_of

# GPUs are not held back for a waiter that reservations keep from starting for longer than this.
LONGEST_HOLD = 6 * 3600.0
# A user who holds GPUs goes next once others have started this many claims since that user's last
# one. Otherwise someone with one long job might never get a second. The same goes for a user whose
# first request waits for particular GPUs, while a later one could use others.
MOST_TIMES_PASSED = 8
# A waiter keeps its turn for good this long after GPUs were first left idle for it. A much shorter
# time would let heavy users' long jobs ahead of everyone's short ones.
TURN_KEPT_AFTER = 12 * 3600.0
# While nobody can foresee a waiter's start, jobs of up to this length may borrow its GPUs.
LONGEST_LOAN = 3600.0


# The order


def serving_order(waiters: Sequence[Waiter], availability: Availability) -> list[Waiter]:
    """Sort waiters, given in the order of arrival, into the order in which they are served."""
    ordinary = (waiter for waiter in waiters if not waiter.terms.preemptible)
    resuming = (each for each in waiters if each.terms.preemptible and each.terms.resumes)
    preemptible = (each for each in waiters if each.terms.preemptible and not each.terms.resumes)
    groups = (ordinary, resuming, preemptible)
    if availability.snapshot.settings.queue == "fifo":
        now = availability.snapshot.now.wall
        return [waiter for group in groups for waiter in _by_arrival(list(group), now)]
    return [waiter for group in groups for waiter in _by_turns(group, availability)]


def _by_arrival(waiters: Sequence[Waiter], now: float) -> list[Waiter]:
    """A request goes behind its own user's more urgent ones, so that no other user loses by it."""
    places: dict[str, tuple[int, int]] = {}
    for own in _by_user(waiters, now).values():
        latest_tickets = itertools.accumulate((waiter.ticket for waiter in own), max)
        for number, (waiter, ticket) in enumerate(zip(own, latest_tickets, strict=True)):
            places[waiter.id] = (ticket, number)
    return sorted(waiters, key=lambda waiter: places[waiter.id])


def _by_turns(waiters: Iterable[Waiter], availability: Availability) -> Iterator[Waiter]:
    now = availability.snapshot.now.wall
    by_user = _by_user(waiters, now)
    if len(by_user) <= 1:
        yield from itertools.chain(*by_user.values())
        return
    held, (used, starts) = gpus_held(availability), _recent_use(availability)
    # Each user's next request, by: since when the user is owed a turn, GPUs held, recent use and
    # arrival. The user's ID and the request's place among their own follow.
    turns: list[tuple[float, float, float, int, int, int]] = []
    # For each user, the last of their requests that may use a turn that they are owed.
    owed_until: dict[int, int] = {}
    for uid, own in by_user.items():
        since, times_passed = _times_passed(own, starts)
        is_passed = times_passed >= MOST_TIMES_PASSED
        owed_until[uid] = _last_with_other_gpus(own, availability) if is_passed else 0
        owed_since = since if is_passed and (held[uid] or owed_until[uid]) else math.inf
        first = next((each for each in own if can_be_served(each, availability)), own[0])
        if first.held_back_since and _keeps_turn(first, now):
            owed_since = min(owed_since, first.held_back_since)
        turns.append((owed_since, round(held[uid], 6), used[uid], own[0].ticket, uid, 0))
    heapq.heapify(turns)
    # What each kind of request adds to its user's GPUs. One that cannot be served adds nothing.
    sizes: dict[Hashable, float] = {}
    launches: set[str] = set()
    while turns:
        owed_since, holds, use, _, uid, number = heapq.heappop(turns)
        own = by_user[uid]
        yield (waiter := own[number])
        if number + 1 == len(own):
            continue
        if (size := sizes.get(kind := availability.kind_of(waiter))) is None:
            is_served = can_be_served(waiter, availability)
            size = sizes[kind] = gpus_wanted(waiter, availability) if is_served else 0
        # Each rank of a launch asks for the GPUs of them all, which count only once.
        if size and waiter.gang not in launches:
            holds = round(holds + size, 6)
            if number >= owed_until[uid] or availability.has_room_for(waiter):
                owed_since = math.inf
        if waiter.gang:
            launches.add(waiter.gang)
        heapq.heappush(turns, (owed_since, holds, use, own[number + 1].ticket, uid, number + 1))


def _keeps_turn(waiter: Waiter, now: float) -> bool:
    return now - (waiter.held_back_since or now) >= TURN_KEPT_AFTER


def _by_user(waiters: Iterable[Waiter], now: float) -> dict[int, list[Waiter]]:
    """Each user's requests by priority. Among equals, paused jobs are first and submitted last."""

    def urgency(waiter: Waiter) -> tuple[int, bool, bool]:
        can_wait = waiter.terms.is_submitted and not _keeps_turn(waiter, now)
        return -waiter.terms.priority, not waiter.terms.resumes, can_wait

    by_user: dict[int, list[Waiter]] = {}
    for waiter in sorted(waiters, key=urgency):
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


def _times_passed(own: Sequence[Waiter], starts: Sequence[tuple[float, int]]) -> tuple[float, int]:
    """Since when a waiting user has started nothing, and how many claims others have since."""
    first_request = min(waiter.requested or math.inf for waiter in own)
    since = max([first_request, *(started for started, user in starts if user == own[0].uid)])
    return since, sum(started > since for started, _ in starts)


def _last_with_other_gpus(own: Sequence[Waiter], availability: Availability) -> int:
    """The place of a user's last request that can use a GPU that the earlier ones cannot, or 0."""
    last, gpus = 0, set[str]()
    for number, waiter in enumerate(own):
        if not gpus.issuperset(waiter.requires.gpus) and can_be_served(waiter, availability):
            last = number if gpus else 0
            gpus.update(waiter.requires.gpus)
    return last


def settled_head(waiting: Sequence[Waiter], availability: Availability) -> Iterator[Waiter]:
    """The waiters at the head of the queue that keep their order, whichever jobs end first."""
    waiting = [each for each in waiting if not (each.terms.preemptible or each.is_stopped)]
    if availability.snapshot.settings.queue == "fifo":
        yield from waiting
        return
    held, (used, starts) = gpus_held(availability), _recent_use(availability)
    for place, waiter in enumerate(waiting):
        behind = _by_user(waiting[place:], availability.snapshot.now.wall)
        own = behind.pop(waiter.uid)
        if not behind:
            yield from waiting[place:]
            return
        # Other users may soon hold nothing. So its own user must hold nothing until it starts.
        if held[waiter.uid] or any(each.requires != waiter.requires for each in own):
            return
        held[waiter.uid] = 1
        starts_first = place + sum(each.requires != waiter.requires for each in waiting[place:])
        for uid, theirs in behind.items():
            times_passed = _times_passed(theirs, starts)[1] + starts_first
            may_be_owed = times_passed >= MOST_TIMES_PASSED and (
                held[uid] or _last_with_other_gpus(theirs, availability)
            )
            has_turn = any(each.held_back_since for each in theirs)
            if used[uid] < used[waiter.uid] or may_be_owed or has_turn:
                return
        yield waiter


def let_holders_ahead(order: list[Waiter], availability: Availability) -> set[str]:
    """Move a waiter ahead of any that needs the GPUs its process holds. Returns the IDs moved.

    Otherwise each would wait for the other. A claim that was got this way does not earn another
    such move, or one process could stay ahead for ever.
    """
    moved = set()
    holders = {claim.process for claim in availability.rivals}
    for waiter in [each for each in order if each.process in holders or each.ancestor_claims]:
        held = [each for each in claims_held_by(waiter, availability) if not each.skipped_queue]
        place = order.index(waiter)
        for earlier_place, earlier in enumerate(order[:place] if held else ()):
            if earlier.process != waiter.process and _waits_for(earlier, held, availability):
                order.insert(earlier_place, order.pop(place))
                moved.add(waiter.id)
                break
    return moved


def _waits_for(waiter: Waiter, claims: Sequence[ClaimRecord], availability: Availability) -> bool:
    """Whether it cannot start while these claims last, for want of GPUs or by its user's limit."""
    if is_over_limit(waiter, availability, beside=claims):
        return True
    has_room = availability.can_start_beside(waiter, {claim.id for claim in claims})
    return not has_room and bool(availability.usable(waiter))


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
    # Whether the waiter depends on a claim with no known end.
    is_open_ended: bool = False


def can_be_served(waiter: Waiter, availability: Availability) -> bool:
    """Whether GPUs are worth holding back for it: only claims that may end soon are in its way."""
    return (
        not waiter.is_stopped
        and bool(availability.usable(waiter))
        and availability.reserved_for(waiter) <= LONGEST_HOLD
    )


def may_backfill(waiter: Waiter, hold: Hold, availability: Availability) -> bool:
    """Whether a later waiter is sure to have left a held-back GPU before it is needed."""
    time = waiter.terms.enforced_time
    if time is None or waiter.terms.preemptible or time + KILL_DELAY > hold.needed_in:
        return False
    # A waiter that its own user's short job put over the limit would lose what is held back for it.
    return fit_together(hold.waiter, waiter, availability)


def may_borrow(waiter: Waiter, hold: Hold, availability: Availability) -> bool:
    """Whether a later waiter would soon leave a GPU that may not be needed for a long time."""
    if not hold.is_open_ended:
        return False
    # Only an ordinary request has others paused.
    if _will_give_way(waiter, availability) and not hold.waiter.terms.preemptible:
        return True
    return is_short(waiter) and fit_together(hold.waiter, waiter, availability)


def is_short(waiter: Waiter) -> bool:
    return (waiter.terms.enforced_time or math.inf) <= LONGEST_LOAN


def _will_give_way(waiter: Waiter, availability: Availability) -> bool:
    terms = waiter.terms
    if terms.is_limited or _is_doubtful(waiter, availability):
        return False
    # A new job on several GPUs usually goes on to use NCCL, and can then not be paused.
    return waiter.requires.gpu_count == 1 or terms.resumes or terms.may_requeue


def would_postpone(waiter: Waiter, hold: Hold) -> bool:
    """Whether a new reservation would push back a waiter that is already many hours away.

    If that were allowed, one reservation after another could keep it waiting for ever.
    """
    return waiter.terms.reserves is not None and waiter.terms.reserves > hold.needed_in


# How many GPUs each user holds, and the site's limit on that.


def is_over_limit(
    waiter: Waiter, availability: Availability, beside: Iterable[ClaimRecord] | None = None
) -> bool:
    """Whether its user has to hold less first. With `beside`, only those claims count."""
    most = most_gpus(waiter, availability)
    if most == math.inf:
        return False
    claims = availability.rivals if beside is None else beside
    held = gpus_held(availability, map(availability.requester(waiter).view_of, claims))[waiter.uid]
    # A request that is over the limit by itself was refused, unless the limit came later.
    return held > 0 and round(held + gpus_wanted(waiter, availability), 6) > most


def fit_together(first: Waiter, second: Waiter, availability: Availability) -> bool:
    """Whether the limit would still let `first` start once `second` has."""
    most = most_gpus(first, availability)
    if most == math.inf or first.uid != second.uid:
        return True
    wanted = gpus_wanted(first, availability) + gpus_wanted(second, availability)
    return round(gpus_held(availability)[first.uid] + wanted, 6) <= most


def sure_to_stay_within(waiting: Sequence[Waiter], availability: Availability) -> set[str]:
    """The IDs of the waiters that their users' other requests cannot put over the limit."""
    held, sure = gpus_held(availability), set()
    if all(availability.snapshot.limits_of(each.uid).gpus_per_user is None for each in waiting):
        return {waiter.id for waiter in waiting}
    limited = [waiter for waiter in waiting if waiter.terms.is_limited]
    for waiter in limited:
        held[waiter.uid] += gpus_wanted(waiter, availability)
    # Any other request of the user may start first, except a later one that needs just the same.
    behind: dict[tuple[int, Requirements], float] = defaultdict(float)
    for waiter in reversed(limited):
        kind = (waiter.uid, waiter.requires)
        if round(held[waiter.uid] - behind[kind], 6) <= most_gpus(waiter, availability):
            sure.add(waiter.id)
        behind[kind] += gpus_wanted(waiter, availability)
    return sure


def most_gpus(waiter: Waiter, availability: Availability) -> float:
    """The limit that applies to this waiter. Inner claims add nothing to what their user holds."""
    limit = availability.snapshot.limits_of(waiter.uid).gpus_per_user
    if limit is None or availability.outer:
        return math.inf
    return limit if waiter.terms.is_limited or _is_doubtful(waiter, availability) else math.inf


def _is_doubtful(waiter: Waiter, availability: Availability) -> bool:
    """Once one of a user's preemptible jobs cannot give way, the next probably cannot either."""
    own = (each for each in availability.rivals if each.uid == waiter.uid and each.preemptible)
    return not waiter.terms.resumes and any(map(_cannot_be_paused, own))


def gpus_held(
    availability: Availability, claims: Iterable[ClaimRecord] | None = None
) -> dict[int, float]:
    """By user ID. A share counts as its fraction of a GPU, and a preemptible claim not at all."""
    held: dict[int, float] = defaultdict(float)
    for claim in availability.rivals if claims is None else claims:
        if claim.uid is not None and counts_towards_limits(claim):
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


def counts_towards_limits(claim: ClaimRecord) -> bool:
    return not claim.preemptible or _cannot_be_paused(claim)


def _cannot_be_paused(claim: ClaimRecord) -> bool:
    return claim.pause is not None and not claim.pause.preemptible
