"""Which GPUs have room for a request, now and later. The order of the queue plays no part here."""

import math
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from gpuselect._base.records import KILL_DELAY, ClaimRecord, Drain, Requirements, Terms, Waiter
from gpuselect._base.units import Percent, Size, format_size, size_in_bytes
from gpuselect._devices.gpu import Gpu, capacity, sharing_memory_with, takes_one_process
from gpuselect._scheduling.choice import Candidate
from gpuselect._scheduling.load import (
    Load,
    Requester,
    Snapshot,
    claims_inside,
    driver_overhead,
    measure_load,
    shared_load,
)


class Obstacle(NamedTuple):
    """Why a GPU cannot be had now. In a message, the names of `holders` follow the reason."""

    reason: str
    holders: tuple[ClaimRecord | Waiter, ...] = ()
    drain: Drain | None = None
    # Whether a request that gave a smaller size could start there.
    can_be_shared: bool = False
    # Whether a short or preemptible job could.
    can_be_borrowed: bool = False


class Availability:
    """The GPUs of the whole machine, or of one outer claim, with the claims that compete there.

    Answers are cached, because a long queue mostly repeats a few requests.
    """

    def __init__(self, snapshot: Snapshot, outer: ClaimRecord | None) -> None:
        self.snapshot = snapshot
        self.outer = outer
        self.gpus = snapshot.gpus()
        self.rivals = claims_inside(outer, snapshot.claims)
        self._known_processes = {owner.process for owner in snapshot.owners.values()}
        former = (claim for owner in snapshot.owners.values() for claim in owner.former)
        self._known_processes |= {claim.process for claim in (*snapshot.claims, *former)}
        # By user and sweep, the IDs of the claims that the sweep's other jobs may join.
        self._joinable: dict[tuple[int | None, str], frozenset[str]] = {}
        for claim in self.rivals:
            if claim.sweep and claim.sweep_budget:
                key = (claim.uid, claim.sweep.id)
                self._joinable[key] = self._joinable.get(key, frozenset()) | {claim.id}
        self._loads: dict[tuple[str, Requester], Load] = {}
        self._drains: dict[tuple[Terms, float], dict[str, Drain]] = {}
        self._usable: dict[tuple[Requirements, Requester], list[str]] = {}
        self._avoids_strangers: dict[tuple[Requirements, Requester], bool] = {}
        self._reserved_for: dict[tuple[Requirements, Requester], float] = {}
        self._free_within: dict[tuple[str, Requirements, Requester, bool], float] = {}

    def add(self, claim: ClaimRecord) -> None:
        """Count a claim that the plan has just granted."""
        self.rivals.append(claim)
        changed = self.with_sharers(claim.gpus)
        self._loads = {key: load for key, load in self._loads.items() if key[0] not in changed}
        self._reserved_for.clear()
        self._free_within.clear()

    def requester(self, waiter: Waiter) -> Requester:
        """Equal for all waiters that have nothing on the GPUs, so that they share their answers."""
        process = waiter.process if waiter.process in self._known_processes else None
        uid = None if waiter.terms.reserves is None else waiter.uid
        joinable = waiter.sweep and self._joinable.get((waiter.uid, waiter.sweep.id))
        drained, has_all = frozenset(self.drains(waiter)), self._has_outer_budget(waiter.requires)
        return Requester(process, uid, joinable or frozenset(), drained, has_all)

    def _has_outer_budget(self, requires: Requirements) -> bool:
        if self.outer is None or not self.outer.budgets:
            return False
        gpus = (self.gpus[uuid] for uuid in requires.gpus if uuid in self.gpus)
        sizes = (size_in_bytes(requires.memory or 0, capacity(gpu) or 0) for gpu in gpus)
        return max(sizes, default=0) >= min(self.outer.budgets)

    def avoids_strangers(self, waiter: Waiter) -> bool:
        """A request that says nothing of memory waits for clean GPUs, if there are enough."""
        requires = waiter.requires
        if requires.threshold is None:
            return False
        key = (requires, self.requester(waiter))
        if key not in self._avoids_strangers:
            in_service = (u for u in requires.gpus if u in self.gpus and u not in key[1].drained)
            loads = (self.load(waiter, uuid) for uuid in in_service)
            clean = sum(not each.has_working_stranger or self._is_settling(each) for each in loads)
            self._avoids_strangers[key] = clean >= requires.gpu_count
        return self._avoids_strangers[key]

    def drains(self, waiter: Waiter, delay: float = 0.0) -> dict[str, Drain]:
        """By UUID, the drains that it would run into if it started after `delay` seconds."""
        if not self.snapshot.drains:
            return {}

        key = (waiter.terms, delay)
        if key not in self._drains:
            self._drains[key] = drains_in_the_way(self.snapshot, waiter.terms, self.outer, delay)
        return self._drains[key]

    def kind_of(self, waiter: Waiter) -> Hashable:
        """Equal for waiters that the plan cannot tell apart, except by their place."""
        terms = waiter.terms
        rules = (
            terms.enforced_time,
            terms.reserves,
            terms.preemptible,
            terms.is_never_paused,
            terms.resumes,
            terms.may_requeue,
        )
        return waiter.uid, waiter.requires, rules, waiter.is_stopped, self.requester(waiter)

    def load(self, waiter: Waiter, uuid: str) -> Load:
        key = (uuid, self.requester(waiter))
        if key not in self._loads:
            self._loads[key] = self._measure(self.gpus[uuid], key[1])
        return self._loads[key]

    def with_sharers(self, uuids: Collection[str]) -> set[str]:
        """These GPUs, and the MIG slices that share their memory."""
        gpus = self.gpus.values()
        sharers = (sharing_memory_with(gpu, gpus) for gpu in gpus if gpu.uuid in uuids)
        return {*uuids, *(gpu.uuid for each in sharers for gpu in each)}

    def obstacle(self, waiter: Waiter, uuid: str) -> Obstacle | None:
        """Why the waiter cannot take this GPU now."""
        if drain := self.drains(waiter).get(uuid):
            return Obstacle("drained", drain=drain)
        if uuid not in self.gpus:
            return Obstacle("only visible in the waiter's own container")
        load = self.load(waiter, uuid)
        obstacle = _obstacle(waiter.requires, load, self.avoids_strangers(waiter))
        if not obstacle and self._is_settling(load):
            return Obstacle("its last job's memory is still being freed")
        return obstacle

    def candidate(self, waiter: Waiter, uuid: str) -> Candidate:
        load = self.load(waiter, uuid)
        processes = load.gpu.processes
        others_compute = bool(load.rivals) or load.has_strangers or processes is None
        if waiter.terms.reserves is not None:
            # A reservation takes a GPU that its user already fills only if no other will do.
            others_compute = others_compute or any(not each.graphics for each in processes or ())
        return Candidate(load.gpu, load.room, others_compute)

    def fits_beside(self, waiter: Waiter, uuid: str, claim_ids: Collection[str]) -> bool:
        """Whether the waiter could take this GPU if only these claims were left."""
        if uuid in self.drains(waiter):
            return False
        if uuid not in self.gpus:
            # Only the waiter's container shows this GPU, so only the claims on it are known.
            return not any(uuid in each.gpus for each in self.rivals if each.id in claim_ids)
        load = self.load(waiter, uuid)
        if self._is_settling(load):
            load = load.without_strangers()
        load = load.keeping_only(claim_ids)
        return not _obstacle(waiter.requires, load, self.avoids_strangers(waiter))

    def can_start_beside(self, waiter: Waiter, claim_ids: Collection[str]) -> bool:
        fitting = sum(self.fits_beside(waiter, uuid, claim_ids) for uuid in waiter.requires.gpus)
        return fitting >= waiter.requires.gpu_count

    def has_room_for(self, waiter: Waiter) -> bool:
        """Whether it could start now, if nobody were ahead of it."""
        free = sum(not self.obstacle(waiter, uuid) for uuid in waiter.requires.gpus)
        return free >= waiter.requires.gpu_count

    def usable(self, waiter: Waiter) -> list[str]:
        """The GPUs that the waiter could take once every claim has ended.

        There are none if strangers leave it too few, since nobody knows when those will go.
        """
        key = (waiter.requires, self.requester(waiter))
        if key not in self._usable:
            uuids = [uuid for uuid in waiter.requires.gpus if self.fits_beside(waiter, uuid, ())]
            self._usable[key] = uuids if len(uuids) >= waiter.requires.gpu_count else []
        return self._usable[key]

    def free_within(self, waiter: Waiter, uuid: str, by_pausing: bool = False) -> float:
        """The seconds after which the GPU is sure to have room. Infinite if that is not known."""
        key = (uuid, waiter.requires, self.requester(waiter), by_pausing)
        if key not in self._free_within:
            ends = {
                each.id: self.ends_within(each)
                for each in self.rivals
                if uuid in each.gpus and not (by_pausing and each.pause and each.pause.preemptible)
            }
            self._free_within[key] = self._seconds_until_room(waiter, uuid, ends)
        return self._free_within[key]

    def open_ended_on(self, waiter: Waiter, uuid: str) -> list[ClaimRecord]:
        """The claims with no known end that keep the waiter off this GPU.

        Backfill is left out, or one such job after another could keep it waiting for ever.
        """
        claims = [
            each
            for each in self.rivals
            if uuid in each.gpus and self.ends_within(each) == math.inf
            if not (each.is_backfill or each.gives_way)
        ]
        has_room = not claims or self.fits_beside(waiter, uuid, {each.id for each in claims})
        return [] if has_room else claims

    def reserved_for(self, waiter: Waiter) -> float:
        """The seconds for which reservations alone keep the waiter from starting."""
        reservations = [rival for rival in self.rivals if rival.is_reservation]
        if not reservations:
            return 0.0
        key = (waiter.requires, self.requester(waiter))
        if key not in self._reserved_for:
            now = self.snapshot.now
            ends = {each.id: now.seconds_until(each.expires or now) for each in reservations}
            times = sorted(self._seconds_until_room(waiter, u, ends) for u in self.usable(waiter))
            self._reserved_for[key] = times[waiter.requires.gpu_count - 1] if times else 0.0
        return self._reserved_for[key]

    def ends_within(self, claim: ClaimRecord) -> float:
        """The seconds after which the claim is sure to have ended. Infinite if it may go on."""
        if claim.ends_by is None:
            return math.inf
        left = self.snapshot.now.seconds_until(claim.ends_by)
        inner = claims_inside(claim, self.snapshot.claims)
        if claim.time_limit:
            left = left + KILL_DELAY if claim.time_limit.is_enforced else math.inf
            # The job's processes end with it, but a reservation that it has made does not.
            inner = [each for each in inner if each.is_reservation]
        # Inner claims keep their GPUs when the outer one ends.
        return max([0.0, left, *map(self.ends_within, inner)])

    def _measure(self, gpu: Gpu, requester: Requester) -> Load:
        def measure(gpu: Gpu) -> Load:
            return measure_load(gpu, self.rivals, self.snapshot.owners, self.outer, requester)

        # Inside a budget, nothing but that budget counts.
        has_budget = self.outer and self.outer.budgets
        sharers = [] if has_budget else sharing_memory_with(gpu, self.gpus.values())
        if not sharers:
            return measure(gpu)

        return shared_load(gpu, sharers, measure)

    def _seconds_until_room(self, waiter: Waiter, uuid: str, ends: dict[str, float]) -> float:
        for seconds in sorted({0.0, *ends.values()}):
            if self.fits_beside(waiter, uuid, {each for each in ends if ends[each] > seconds}):
                return seconds
        return math.inf

    def _is_settling(self, load: Load) -> bool:
        return load.gpu.uuid in self.snapshot.settling and load.has_hidden_user()


def _obstacle(requires: Requirements, load: Load, avoids_strangers: bool) -> Obstacle | None:
    gpu, rivals, room = load.gpu, load.rivals, load.room
    if gpu.fault:
        return Obstacle(gpu.fault)
    one_at_a_time = takes_one_process(gpu) or room is None
    shared = not load.is_held_whole()
    if rivals and (requires.memory is None or requires.idle or one_at_a_time or not shared):
        return Obstacle("shared by" if shared else "held by", rivals)
    if requires.server:
        group, most = requires.server
        if len(clients := tuple(each for each in rivals if each.mps_group == group)) >= most:
            return Obstacle("its MPS server is full with", clients)
    if load.former and requires.memory is None:
        return Obstacle("still in use after the claim of", load.former, can_be_shared=True)
    if takes_one_process(gpu) and load.has_strangers:
        return Obstacle("in exclusive-process mode, and in use")
    in_use = load.has_strangers or load.has_hidden_user()
    if requires.idle and in_use:
        return Obstacle("not idle")
    if room is None:
        return None
    whole = capacity(gpu) or 0
    least = least_room(requires.memory, requires.min_free, whole)
    if requires.memory is None:
        # The driver's own use must not keep the last of several equal parts out.
        least = max(least, load.least_for_exclusive - driver_overhead(gpu))
    if room < least:
        shortage = f"{format_size(max(0, room))} to give, {format_size(least)} needed"
        return Obstacle(f"{shortage}, shared by" if rivals else shortage, rivals)
    threshold = whole if requires.threshold is None else size_in_bytes(requires.threshold, whole)
    is_avoided = avoids_strangers and load.has_working_stranger
    if is_avoided or (in_use and load.stranger_memory > threshold):
        reason = f"others use {format_size(load.stranger_memory)} of {format_size(whole)}"
        return Obstacle(reason, can_be_shared=True)
    return None


def least_room(memory: Size | None, min_free: Size | None, whole: int) -> int:
    budget = size_in_bytes(memory or 0, whole)
    # A percentage may shrink a little, or the driver's overhead would keep a fourth 25% out.
    if isinstance(memory, Percent):
        budget -= min(whole // 50, budget // 10)
    return max(budget, size_in_bytes(min_free or 0, whole))


def budget_for(requires: Requirements, candidate: Candidate) -> int:
    full = size_in_bytes(requires.memory or 0, capacity(candidate.gpu) or 0)
    return full if candidate.room is None else min(full, candidate.room)


def fraction_of(gpu: Gpu, memory: Size | None) -> float:
    """How much of a GPU a budget counts as, for turns, limits and usage."""
    if isinstance(memory, Percent):
        return memory.value / 100
    return 1.0 if memory is None or not gpu.memory_total else min(1.0, memory / gpu.memory_total)


# Which GPUs a request may not take, because they are or will be out of service.


def drains_of(snapshot: Snapshot) -> Iterator[tuple[str, Drain]]:
    """Each GPU's UUID with each of its drains, those that end last at the end."""
    found = [(each.holder, each.gpus) for each in snapshot.drains if isinstance(each.holder, Drain)]
    for drain, uuids in sorted(found, key=lambda each: each[0].expires.wall):
        yield from ((uuid, drain) for uuid in uuids)


def drains_within(snapshot: Snapshot, seconds: float) -> dict[str, Drain]:
    """By UUID, the drains that have begun or will begin in that time."""
    now = snapshot.now
    return {
        uuid: drain
        for uuid, drain in drains_of(snapshot)
        if now.seconds_until(drain.starts) <= seconds and now.seconds_until(drain.expires) > 0
    }


def drains_in_the_way(
    snapshot: Snapshot, terms: Terms, outer: ClaimRecord | None, delay: float = 0.0
) -> dict[str, Drain]:
    """By UUID, the drains that a request would run into if it started after `delay` seconds."""
    # What a running job claims inside its own claim is part of that job.
    if outer and not outer.is_reservation:
        return {}
    length = terms.reserves or terms.time or 0.0
    return drains_within(snapshot, delay + length)
