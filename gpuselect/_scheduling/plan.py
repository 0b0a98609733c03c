"""The plan: from one snapshot, who starts on which GPUs, and why the others wait.

Claims, `pick`, `status`, the waiting message and the simulator all go by it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from gpuselect._base import features
from gpuselect._base.records import ClaimRecord, Command, Reservation, TimeLimit, Unknown, Waiter
from gpuselect._scheduling import queue
from gpuselect._scheduling.availability import Availability, Obstacle, budget_for, fraction_of
from gpuselect._scheduling.choice import Candidate, choose_for
from gpuselect._scheduling.load import Snapshot, outer_claim
from gpuselect._scheduling.queue import Hold


class Start(NamedTuple):
    """The waiter can take its GPUs now."""

    claim: ClaimRecord
    # All the GPUs that it could take, and why it could not take the others.
    candidates: Sequence[Candidate]
    obstacles: Mapping[str, Obstacle]


class Wait(NamedTuple):
    """Too few GPUs are available to the waiter."""

    candidates: Sequence[Candidate]
    obstacles: Mapping[str, Obstacle]
    # The GPUs that this waiter is the first to hold back from later ones.
    held_back: Sequence[str] = ()
    # The GPUs that this waiter has to watch, because no earlier one does so on its behalf.
    watched: Sequence[str] = ()
    # The preemptible claims that are to be paused for it.
    pauses: Sequence[ClaimRecord] = ()
    # Whether its user has to hold fewer GPUs first.
    is_over_limit: bool = False
    # The seconds for which other jobs may use the GPUs that it holds back. Zero if not known.
    needed_in: float = 0.0
    # The claims with no known end that it waits for. Meanwhile, others may borrow its GPUs.
    open_ended: Sequence[ClaimRecord] = ()


class Follow(NamedTuple):
    """The waiter is a rank, and another rank of its launch claims for them both."""

    leader: Waiter | None


Verdict = Start | Wait | Follow


class Plan(NamedTuple):
    snapshot: Snapshot
    # The whole machine has one queue, and so has each claim with waiters inside it. Each is
    # given here in the order in which it is served, the machine's first.
    queues: list[tuple[Availability, list[Waiter]]]
    # By the waiter's ID.
    verdicts: dict[str, Verdict]
    # The waiters that have something to do: start, hold GPUs back, or watch GPUs.
    front: list[Waiter]
    # The IDs of waiters for which a free GPU stands idle, although another user could start on it.
    kept_idle_for: set[str]
    # For the ID of each claim that is to be paused, the waiter that it makes room for.
    pauses: dict[str, Waiter]

    def queue_of(self, waiter: Waiter) -> tuple[Availability, list[Waiter]]:
        outer = outer_claim(waiter, self.snapshot.claims)
        return next(each for each in self.queues if each[0].outer is outer)

    def starting(self) -> list[Waiter]:
        return [waiter for waiter in self.front if isinstance(self.verdicts[waiter.id], Start)]

    def ahead_of(self, waiter: Waiter) -> list[Waiter]:
        """The requests that are served before this one in its queue."""
        order = self.queue_of(waiter)[1]
        return self.requests(order[: [each.id for each in order].index(waiter.id)])

    def requests(self, order: Sequence[Waiter]) -> list[Waiter]:
        """A queue with one waiter for each request. A launch's ranks are one request."""
        return [waiter for waiter in order if not isinstance(self.verdicts[waiter.id], Follow)]


def make_plan(snapshot: Snapshot) -> Plan:
    inside: dict[str | None, list[Waiter]] = {None: []}
    for waiter in snapshot.waiters:
        outer = outer_claim(waiter, snapshot.claims) if waiter.outer else None
        inside.setdefault(outer.id if outer else None, []).append(waiter)
    plan = Plan(snapshot, [], {}, [], set(), {})
    for outer_id, waiters in inside.items():
        outer = next((claim for claim in snapshot.claims if claim.id == outer_id), None)
        _QueuePlanner(plan, Availability(snapshot, outer)).serve(waiters)
    return plan


class _QueuePlanner:
    """Goes through one queue in order. Each waiter takes GPUs, or holds them back from the rest."""

    def __init__(self, plan: Plan, availability: Availability) -> None:
        self._plan = plan
        self._availability = availability
        # A GPU has several holds if a waiter that may borrow it has to wait too.
        self._holds: dict[str, list[Hold]] = defaultdict(list)
        # GPUs that a waiter needs in many hours. Until then, they are only kept from reservations.
        self._distant_holds: dict[str, Hold] = {}
        self._users_over_limit: set[int] = set()
        self._leaders: dict[str, Waiter] = {}
        # A waiter that is like an earlier one waits for the same reasons, until someone starts.
        self._earlier_waits: dict[Hashable, Wait] = {}

    def serve(self, waiters: Sequence[Waiter]) -> None:
        order = queue.serving_order(waiters, self._availability)
        moved_ahead = queue.let_holders_ahead(order, self._availability)
        self._plan.queues.append((self._availability, order))
        for waiter in order:
            verdict = self._follow(waiter) if waiter.gang else None
            self._plan.verdicts[waiter.id] = verdict or self._judge(
                waiter, waiter.id in moved_ahead
            )

    def _follow(self, waiter: Waiter) -> Follow | None:
        if features.rank_map.has_seat_for(waiter, self._plan.snapshot.claims):
            return Follow(None)
        if waiter.gang in self._leaders:
            return Follow(self._leaders[waiter.gang])
        if waiter.gang and not waiter.is_stopped:
            self._leaders[waiter.gang] = waiter
        return None

    def _judge(self, waiter: Waiter, moved_ahead: bool) -> Start | Wait:
        availability = self._availability
        kind = availability.kind_of(waiter)
        if earlier := self._earlier_waits.get(kind):
            return earlier
        candidates, obstacles, blocked = self._examine(waiter)
        if waiter.is_stopped or not waiter.requires.gpus:
            return Wait(candidates, obstacles)
        wait = Wait(candidates, obstacles, watched=blocked)
        if self._is_over_limit(waiter):
            # The user's later requests wait too, or small ones could starve a large one.
            is_first = waiter.uid not in self._users_over_limit
            self._users_over_limit.add(waiter.uid)
            wait = Wait([], {}, watched=list(availability.gpus) * is_first, is_over_limit=True)
        elif len(candidates) >= waiter.requires.gpu_count:
            return self._start(waiter, candidates, obstacles, moved_ahead)
        else:
            wait = self._hold_back(waiter, wait)
        if wait.watched or wait.held_back:
            self._plan.front.append(waiter)
        if not wait.held_back:
            self._earlier_waits[kind] = wait._replace(watched=())
        return wait

    def _is_over_limit(self, waiter: Waiter) -> bool:
        if waiter.uid in self._users_over_limit and not waiter.terms.preemptible:
            return True
        return queue.is_over_limit(waiter, self._availability)

    def _examine(self, waiter: Waiter) -> tuple[list[Candidate], dict[str, Obstacle], list[str]]:
        """The GPUs that it could take, why not the others, and which of those are not held back."""
        candidates, obstacles, blocked, kept_idle = [], {}, [], []
        for uuid in waiter.requires.gpus:
            obstacle, hold = self._availability.obstacle(waiter, uuid), self._hold_on(uuid, waiter)
            if obstacle:
                obstacles[uuid] = obstacle
                blocked += [uuid] * (hold is None)
            elif hold:
                is_lent = hold.is_open_ended
                obstacles[uuid] = Obstacle("held back for", (hold.waiter,), can_be_borrowed=is_lent)
                kept_idle.append(hold.waiter)
            else:
                candidates.append(self._availability.candidate(waiter, uuid))
        could_have_started = 0 < waiter.requires.gpu_count - len(candidates) <= len(kept_idle)
        if could_have_started and not waiter.is_stopped and not waiter.terms.preemptible:
            self._plan.kept_idle_for.update(each.id for each in kept_idle if each.uid != waiter.uid)
        return candidates, obstacles, blocked

    def _hold_on(self, uuid: str, waiter: Waiter) -> Hold | None:
        """The hold that keeps this waiter off this GPU."""
        for each in self._binding_holds(uuid, waiter):
            if not queue.may_backfill(waiter, each, self._availability):
                return each
        if (hold := self._distant_holds.get(uuid)) and queue.would_postpone(waiter, hold):
            return hold
        return None

    def _binding_holds(self, uuid: str, waiter: Waiter) -> list[Hold]:
        holds = self._holds[uuid]
        return [each for each in holds if not queue.may_borrow(waiter, each, self._availability)]

    def _start(
        self,
        waiter: Waiter,
        candidates: list[Candidate],
        obstacles: dict[str, Obstacle],
        moved_ahead: bool,
    ) -> Start:
        snapshot, requires, terms = self._plan.snapshot, waiter.requires, waiter.terms
        # A job with no time limit may start before a drain, but is better off on other GPUs.
        coming = {} if terms.time or terms.reserves else self._availability.drains(waiter, math.inf)
        safe = [each for each in candidates if each.gpu.uuid not in coming]
        choices = safe if len(safe) >= requires.gpu_count else candidates
        chosen = choose_for(waiter, choices, snapshot.machine.topology)
        budgets = tuple(budget_for(requires, each) for each in chosen)
        claim = ClaimRecord(
            waiter.id,
            waiter.uid,
            Command(waiter.process) if waiter.process else Unknown(),
            tuple(each.gpu.uuid for each in chosen),
            None if requires.memory is None else budgets,
            fraction=sum(fraction_of(each.gpu, requires.memory) for each in chosen) / len(chosen),
            outer=waiter.outer,
            label=waiter.label,
            requested=waiter.requested,
            started=snapshot.now.wall,
            preemptible=terms.preemptible,
            sweep=waiter.sweep,
            skipped_queue=moved_ahead,
            is_backfill=any(self._holds[each.gpu.uuid] for each in chosen),
        )
        if terms.reserves is not None:
            claim = claim._replace(holder=Reservation(snapshot.now.plus(terms.reserves)))
        elif terms.enforced_time is not None:
            limit = TimeLimit(snapshot.now.plus(terms.enforced_time), is_enforced=True)
            claim = claim._replace(time_limit=limit)
        self._availability.add(claim)
        self._earlier_waits.clear()
        self._plan.front.append(waiter)
        return Start(claim, candidates, obstacles)

    def _hold_back(self, waiter: Waiter, wait: Wait) -> Wait:
        availability = self._availability
        usable = availability.usable(waiter)
        unheld = [uuid for uuid in usable if not self._binding_holds(uuid, waiter)]
        if not unheld:
            return wait
        if pauses := features.preemption.claims_to_pause(waiter, unheld, availability):
            self._plan.pauses.update((claim.id, waiter) for claim in pauses)
            staying = {rival.id for rival in availability.rivals} - {each.id for each in pauses}
            # It needs only the GPUs that will have room, so others can be cleared meanwhile.
            freed = [uuid for uuid in unheld if availability.fits_beside(waiter, uuid, staying)]
            return self._hold(freed, Hold(waiter, 0.0), wait._replace(pauses=pauses))
        if not queue.can_be_served(waiter, availability):
            hold = Hold(waiter, availability.reserved_for(waiter))
            self._distant_holds = dict.fromkeys(unheld, hold) | self._distant_holds
            return wait
        if open_ended := self._open_ended(waiter, usable):
            # The GPUs that it may only borrow are lent on the same terms already.
            unheld = [uuid for uuid in unheld if not self._holds[uuid]]
        hold = Hold(waiter, self._needed_in(waiter, usable), bool(open_ended))
        return self._hold(unheld, hold, wait._replace(open_ended=open_ended)) if unheld else wait

    def _hold(self, uuids: Sequence[str], hold: Hold, wait: Wait) -> Wait:
        for uuid in uuids:
            self._holds[uuid].append(hold)
        return wait._replace(held_back=uuids, needed_in=hold.needed_in)

    def _open_ended(self, waiter: Waiter, usable: Sequence[str]) -> list[ClaimRecord]:
        """The claims with no known end in its way, unless it can do without their GPUs."""
        in_the_way = [self._open_ended_on(uuid, waiter) for uuid in usable]
        if in_the_way.count([]) >= waiter.requires.gpu_count:
            return []
        return list({each.id: each for claims in in_the_way for each in claims}.values())

    def _open_ended_on(self, uuid: str, waiter: Waiter) -> list[ClaimRecord]:
        """Those that an earlier waiter for this GPU depends on count too."""
        claims = self._availability.open_ended_on(waiter, uuid)
        for hold in self._binding_holds(uuid, waiter):
            if isinstance(earlier := self._plan.verdicts[hold.waiter.id], Wait):
                claims += earlier.open_ended
        return claims

    def _needed_in(self, waiter: Waiter, usable: Sequence[str]) -> float:
        """For how long other jobs can use the GPUs that are held back, without delaying it."""
        availability = self._availability
        # A preemptible claim does not delay it, because that is paused once the rest is free.
        may_pause = not waiter.terms.preemptible
        times = sorted(
            max(
                [availability.free_within(waiter, uuid, may_pause)]
                + [hold.needed_in for hold in self._binding_holds(uuid, waiter)]
            )
            for uuid in usable
        )
        seconds = times[waiter.requires.gpu_count - 1]
        return availability.reserved_for(waiter) if math.isinf(seconds) else seconds
