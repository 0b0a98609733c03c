"""What a request does between two looks. One that starts at once never imports this."""

import errno
import time
from collections.abc import Callable, Sequence
from typing import Literal

from gpuselect._claims import wording
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.commit import LOCK_PATIENCE, clear_ended
from gpuselect._claims.deadlock import why_endless
from gpuselect._claims.matching import Match
from gpuselect._claims.notice import Notice
from gpuselect._claims.place import Place, ticket_at
from gpuselect._claims.planning import read_contents
from gpuselect._claims.unsupervised import restart_supervisors
from gpuselect._devices.gpu import Machine
from gpuselect._errors import DriverError, GpuBusyError
from gpuselect._interrupts import interruptible
from gpuselect._preloading import preload
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._scheduling.plan import Plan
from gpuselect._scheduling.watching import what_to_watch
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents

# A running process gives the folder's lock back soon, even on a machine with no idle core.
_LOCK_GRACE = 10.0
_LONGEST_LOCK_WAIT = 3.0
_LOCK_POLL = 0.05
_STANDBY_PAUSE = 0.5


class Waiting:
    """`deadline` is by time.monotonic(), and `timeout` is what the user gave for it."""

    def __init__(self, place: Place | None, deadline: float, timeout: float | None) -> None:
        self.place = place or Place()
        self.notice = Notice(self.place.on_wait)
        # The UUIDs of the GPUs whose readings are from an earlier look.
        self.reused: frozenset[str] = frozenset()
        # After a sleep, the waiter as it stood and how much to read. Otherwise, all is read.
        self.slept: tuple[Waiter, Literal["candidates", "none"]] | None = None
        self._deadline = deadline
        self._timeout = timeout
        self._began = time.monotonic()
        # Whether something has happened that the waiters at the front may not know of.
        self._has_news = True

    def read_again(self, earlier: Machine, claims: Sequence[ClaimRecord]) -> Machine:
        """Read only the GPUs that the waiter might get. Each takes 10 ms on real hardware."""
        slept, self.slept = self.slept, None
        wanted = {gpu.uuid for gpu in earlier.gpus} if slept is None else set()
        if slept and slept[1] == "candidates":
            unshared = (each for each in claims if not (each.budgets or each.sweep_budget))
            exclusive = (each for each in unshared if not (each.pause or slept[0].outer))
            wanted = set(slept[0].requires.gpus).difference(*(claim.gpus for claim in exclusive))
        self.reused = frozenset(gpu.uuid for gpu in earlier.gpus) - wanted
        if not (slept and wanted):
            return earlier
        with interruptible():
            return earlier.backend.read_some(earlier, wanted, self._time_left())

    def refuse_if_endless(self, plan: Plan, waiter: Waiter, claimant: Claimant) -> None:
        if not self.place.fault and (why := why_endless(plan.snapshot, waiter, claimant)):
            raise GpuBusyError(f"this request would wait for ever, because {why.cause}", why.remedy)

    def wait(
        self,
        folder: Folder,
        contents: Contents,
        match: Match,
        plan: Plan,
        before_queueing: Callable[[], None],
    ) -> None:
        place, waiter = self.place, match.waiter
        watch = what_to_watch(plan, waiter)
        if not self._has_news and self.reused and (watch.is_front or plan.starting()):
            return
        remarks = wording.remarks(plan, waiter, match.hidden_by_mask(), match.mask_name())
        self._give_up_if_late(lambda: [place.fault or wording.why_waiting(plan, waiter), *remarks])
        before_queueing()
        restart_supervisors(folder, watch.claims, match.machine.backend)
        if not place.is_queued(waiter) and not self._enqueue(folder, contents, match):
            return
        if waiter.id in plan.kept_idle_for:
            place.note_idle_gpus()
        place.planner.wake_others(folder, plan, waiter, self._has_news)
        if not self._has_news and place.planner.queue.check_oldest(folder):
            return
        if message := wording.waiting_message(plan, waiter, watch.place, place.fault):
            self.notice.show(message, remarks)
        was_woken = place.sleep(folder, watch, match.machine, self._deadline)
        self._has_news = was_woken or watch.is_front
        if self._time_left() <= 0 or place.fault or (watch.is_front and not was_woken):
            return
        # A routine look from far back in the queue leaves the driver alone.
        self.slept = (waiter, "candidates" if was_woken else "none")

    def _enqueue(self, folder: Folder, contents: Contents, match: Match) -> bool:
        """Returns whether the queue is otherwise still as it was planned."""
        preload()
        with folder.lock(LOCK_PATIENCE):
            latest = read_contents(folder, match.machine)
            clear_ended(folder, latest, self.reused)
            missed_a_waiter = self.place.planner.queue.remove_dead(folder)
            last = max((ticket for ticket, _ in latest.queue if ticket < 10**17), default=0)
            self.place.enqueue(
                folder, match.waiter._replace(ticket=max(last + 1, ticket_at(time.time())))
            )
        return latest.queue == contents.queue and not missed_a_waiter

    def for_lock(self, folder: Folder) -> None:
        who, remedy, is_stopped = wording.lock_holder(folder)
        late_by = -self._time_left()
        if late_by > 0 and (is_stopped or late_by > _LOCK_GRACE):
            raise GpuBusyError(f"{who} holds the lock on {folder.path}", remedy)
        if is_stopped or time.monotonic() - self._began > _LOCK_GRACE:
            self.notice.show(f"waiting for {who}, which holds the lock on {folder.path}")
        # If a crowd of ranks kept looking, they would take the cores from the lock's holder.
        next_look = min(time.monotonic() + _LONGEST_LOCK_WAIT, self._deadline)
        while not is_stopped and time.monotonic() < next_look and folder.is_locked():
            with interruptible():
                time.sleep(_LOCK_POLL)

    def for_driver(self, error: DriverError) -> None:
        """A driver that is being reloaded or upgraded costs nobody their place."""
        if not self.place.ticket or self._time_left() <= 0:
            raise error
        self.place.fault, self.slept = str(error), None
        self.notice.show(f"still waiting, because {error}")
        self.place.stand_by(min(_STANDBY_PAUSE, self._time_left()))

    def for_disk(self, error: OSError, folder: Folder) -> None:
        """Neither does a full disk."""
        if not self.place.ticket or error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise error
        why = f"the disk of {folder.path} is full, so no claim can be recorded"
        self._give_up_if_late(lambda: [why])
        self.notice.show(f"still waiting, because {why}; free some space on it")
        self.place.stand_by(min(_STANDBY_PAUSE, self._time_left()))

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()

    def _give_up_if_late(self, why: Callable[[], list[str]]) -> None:
        if self._time_left() <= 0:
            raise wording.timeout_error(self._timeout, why())
