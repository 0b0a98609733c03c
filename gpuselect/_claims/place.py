"""A place in the queue: keeping it, planning from it, and sleeping in it."""

import bisect
import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from gpuselect._base.errors import DriverError
from gpuselect._base.interrupts import interruptible, uninterrupted
from gpuselect._base.records import ClaimRecord, Waiter
from gpuselect._base.settings import Settings
from gpuselect._base.units import MIB
from gpuselect._claims.site import take_snapshot, uuids_of
from gpuselect._devices.backend import Machine
from gpuselect._scheduling.forecast import Watch
from gpuselect._scheduling.plan import Plan, Start, Wait, make_plan
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.notes import read_ending
from gpuselect._store.scan import Contents
from gpuselect._store.waiters import (
    LONGEST_NAP,
    QueueReader,
    WaiterFiles,
    Wakeup,
    is_awake,
    ring_doorbell,
)

# The driver takes 110 to 150 ms to free a killed job's memory, and longer for a large job.
_SETTLING_TIME = 1.0
_NOTABLE_MEMORY = 64 * MIB
# A waiter that could start, and has not after this long, must see things differently: it may have
# another site file. It is then passed over, so that no two waiters defer to each other for ever.
_START_PATIENCE = 15.0
# A waiter far back makes a routine plan only rarely. A plan takes longer the longer the queue is,
# so hundreds of waiters would otherwise keep the processors busy.
_SECONDS_BETWEEN_PLANS_PER_PLACE = 0.5


def ticket_at(moment: float) -> int:
    """Tickets follow the clock, so that one is still in order after the queue has been empty."""
    return int(moment * 1e6)


class Planner:
    """Makes one waiter's plans, and remembers from look to look what it has seen."""

    def __init__(self) -> None:
        self.queue = QueueReader()
        self._claims_seen: tuple[ClaimRecord, ...] | None = None
        # By time.monotonic(): when each GPU will have settled, and since when others could start.
        self.settled_at: dict[str, float] = {}
        self._could_start_since: dict[str, float] = {}
        self._front_seen: Sequence[Waiter] = ()
        # For each waiter that was at the front, its ID and then the GPUs that it had to watch.
        self._watched_seen: set[tuple[str, ...]] = set()

    def plan(
        self,
        waiter: Waiter,
        machine: Machine,
        settings: Settings,
        folder: Folder,
        contents: Contents,
        deadline: float,
        replaced_id: str | None,
    ) -> Plan:
        """The plan with this waiter in it. Those whom it relies on are checked to be alive."""
        own_ids = {waiter.id, replaced_id}
        waiter = waiter._replace(held_back_since=contents.held_back_since.get(waiter.id))
        self.queue.read(folder, contents)
        self.queue.check(folder, self._front_seen)

        def everyone() -> list[Waiter]:
            waiters = [each for each in self.queue.waiters(contents) if each.id not in own_ids]
            bisect.insort(waiters, waiter, key=lambda each: (each.ticket, each.id))
            return waiters

        def is_outdated(plan: Plan) -> bool:
            return self.queue.check(folder, [*plan.front, *plan.ahead_of(waiter)[-1:]])

        snapshot = take_snapshot(machine, settings, folder, contents, everyone())
        snapshot = snapshot._replace(settling=self._settling(machine, contents, deadline))
        plan = make_plan(snapshot)
        if is_outdated(plan):
            plan = make_plan(snapshot._replace(waiters=everyone()))
            if is_outdated(plan):
                # Many may have been stopped or killed at once, and a plan for each is too slow.
                self.queue.check(folder, snapshot.waiters)
                plan = make_plan(snapshot._replace(waiters=everyone()))
        return self._without_laggards(plan, waiter)

    def _settling(self, machine: Machine, contents: Contents, deadline: float) -> frozenset[str]:
        """The GPUs on which a claim may have ended so lately that its memory is still in use."""
        now = time.monotonic()
        if self._claims_seen is None:
            # A newcomer has seen no claim end, and must not slip past waiters who have.
            ended = uuids_of(machine) if contents.queue else []
        else:
            alive = {claim.id for claim in contents.claims}
            ended = [
                uuid for each in self._claims_seen if each.id not in alive for uuid in each.gpus
            ]
        self._claims_seen = contents.claims
        self.settled_at |= dict.fromkeys(ended, min(now + _SETTLING_TIME, deadline))
        self.settled_at = {uuid: at for uuid, at in self.settled_at.items() if at > now}
        return frozenset(self.settled_at)

    def _without_laggards(self, plan: Plan, waiter: Waiter) -> Plan:
        """Plan again without the waiters that have long been free to start, and have not."""
        now, since, self._could_start_since = time.monotonic(), self._could_start_since, {}
        while True:
            others = [each.id for each in plan.starting() if each.id != waiter.id]
            self._could_start_since |= {each: since.get(each, now) for each in others}
            late = {each for each in others if now - since.get(each, now) > _START_PATIENCE}
            if not late:
                return plan
            waiters = [
                each._replace(is_stopped=True) if each.id in late else each
                for each in plan.snapshot.waiters
            ]
            plan = make_plan(plan.snapshot._replace(waiters=waiters))

    def forgive_laggards(self) -> None:
        self._could_start_since = {}

    def wake_others(self, folder: Folder, plan: Plan, waiter: Waiter, is_news: bool) -> None:
        """Ring for those who have something to do. After a routine look, only if they can start."""
        starting = {each.id for each in plan.starting()}
        # A waiter that was at the front already may have more GPUs to watch now.
        watched = {
            (each.id, *verdict.watched)
            for each in plan.front
            if isinstance(verdict := plan.verdicts[each.id], Wait)
        }
        rung = starting | {each[0] for each in watched - self._watched_seen if is_news}
        if isinstance(plan.verdicts[waiter.id], Start) and waiter.gang:
            rung |= {each.id for each in plan.snapshot.waiters if each.gang == waiter.gang}
        self._front_seen, self._watched_seen = plan.front, watched
        for request_id in (rung | plan.pauses.keys()) - {waiter.id}:
            ring_doorbell(folder, request_id + names.DOORBELL)


class Place:
    """It lasts from request to request, so that each job of a sweep waits under the same ticket.

    `on_wait` is given the waiting message, which then does not go to stderr.
    """

    def __init__(self, on_wait: Callable[[str], None] | None = None) -> None:
        self.on_wait = on_wait
        self.ticket: int | None = None
        # Why the machine cannot meet the request at all for now, although it once could.
        self.fault: str | None = None
        # If drains leave it too few GPUs, those drains in words.
        self.drain: str | None = None
        # By time.monotonic(). Reopening the driver takes 10 ms, which a sweep of short jobs saves.
        self.keep_driver_until = 0.0
        self._files: WaiterFiles | None = None
        self._files_lock = threading.Lock()
        self._is_withdrawn = False
        self._wakeup = Wakeup()
        self.planner = Planner()

    def withdraw(self) -> None:
        """End the wait with WithdrawnError. Any thread may call this, at any time."""
        with self._files_lock:
            self._is_withdrawn = True
            if self._files:
                ring_doorbell(self._files.folder, self._files.waiter.id + names.DOORBELL)

    def undo_withdrawal(self) -> None:
        """Make the place usable for another request, after `withdraw` has ended the last."""
        self._is_withdrawn = False

    def is_withdrawn(self) -> bool:
        return self._is_withdrawn or bool(self._files and self._files.is_withdrawn())

    def why_withdrawn(self) -> str | None:
        ending = self._files and read_ending(self._files.folder, self._files.waiter)
        return ending.reason if ending else None

    def is_queued(self, waiter: Waiter | None = None) -> bool:
        """Given a waiter, whether the queue also shows it as it is now."""
        if self._files is None or not self._files.is_in_place():
            return False
        stored = self._files.waiter
        return waiter is None or _as_stored(stored) == _as_stored(waiter)

    def enqueue(self, folder: Folder, waiter: Waiter) -> None:
        """Call it with the folder's lock. A waiter that has been queued before keeps its ticket."""
        waiter = waiter._replace(ticket=self.ticket or waiter.ticket)
        with self._files_lock:
            earlier, self._files = self._files, None
            if earlier:
                earlier.remove()
            self._files = WaiterFiles(folder, waiter)
        self.ticket = waiter.ticket

    def leave(self) -> None:
        with uninterrupted(), self._files_lock:
            files, self._files = self._files, None
            if files:
                files.remove()

    def queued_id(self) -> str | None:
        """A sweep's earlier job may still stand in the queue in place of the present one."""
        return self._files.waiter.id if self._files else None

    def stand_by(self, seconds: float) -> None:
        """Sleep while nobody can start, as on a full disk. Nobody counts as a laggard for it."""
        self.planner.forgive_laggards()
        if self._files:
            with contextlib.suppress(OSError):
                self._files.promise_next_look(seconds)
        with interruptible():
            time.sleep(max(0.0, seconds))

    def note_idle_gpus(self) -> None:
        if self._files:
            self._files.note_idle_gpus()

    def sleep(self, folder: Folder, watch: Watch, machine: Machine, deadline: float) -> bool:
        """Returns whether an event ended the sleep."""
        rest = 0 if watch.is_front or self.fault else watch.place * _SECONDS_BETWEEN_PLANS_PER_PLACE
        next_plan = min(time.monotonic() + rest, deadline)
        while not self._nap(folder, watch, machine, deadline):
            if time.monotonic() >= next_plan or not self.is_queued():
                return False
            # As long as those ahead are awake, they will wake this waiter when it has work to do.
            if not all(is_awake(folder, each) for each in watch.waiters):
                return False
        return True

    def _nap(self, folder: Folder, watch: Watch, machine: Machine, deadline: float) -> bool:
        # Events do the waking. The nap is for what has no event, such as Ctrl-Z on another waiter.
        nap = min(2.0 if watch.is_front else 1.0 + watch.place / 20, LONGEST_NAP)
        wake_at = min([deadline, *(self.planner.settled_at.values() if watch.is_front else ())])
        if self._files:
            self._files.promise_next_look(nap)
        backend, doorbell = machine.backend, self._files.doorbell if self._files else None

        def memory_was_freed() -> bool:
            short = watch.short_of_memory
            try:
                gains = [(backend.free_memory(gpu) or 0) - (gpu.memory_free or 0) for gpu in short]
            except DriverError:
                # The driver is slow or hung. The next look waits for it as long as the request may.
                return False
            backend.close()
            return max(gains) > _NOTABLE_MEMORY

        if self.is_withdrawn():
            return True
        if time.monotonic() >= self.keep_driver_until:
            backend.close()
        was_woken = self._wakeup.sleep(
            folder,
            watch.claims,
            min(nap, wake_at - time.monotonic()),
            waiters=watch.waiters,
            processes=watch.strangers,
            doorbells=[doorbell] if doorbell else [],
            has_changed=memory_was_freed if watch.short_of_memory else None,
        )
        if doorbell:
            doorbell.answer()
        if self._files:
            self._files.promise_next_look(0)
        return was_woken


def _as_stored(waiter: Waiter) -> tuple[object, ...]:
    """What can change while a request waits, as when the site file does."""
    claims = (waiter.outer, waiter.ancestor_claims)
    return waiter.id, waiter.requires, waiter.terms, claims, waiter.sweep
