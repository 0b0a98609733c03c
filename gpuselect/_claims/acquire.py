"""Getting a claim: take a snapshot, plan, and then either commit or wait and look again."""

import errno
import math
import time
from collections.abc import Callable
from typing import Literal

from gpuselect._claims import wording
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.commit import clear_leftovers, commit, finish
from gpuselect._claims.decision import Decision, decide, join
from gpuselect._claims.matching import Match, match_request, refuse_if_hopeless, why_hopeless
from gpuselect._claims.needs import note_need
from gpuselect._claims.notice import Notice
from gpuselect._claims.place import Place, WithdrawnError, ticket_at
from gpuselect._claims.planning import completed, read_contents
from gpuselect._claims.readings import Readings
from gpuselect._config import refreshed
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Machine, short_name
from gpuselect._errors import DriverError, GpuBusyError, NoSuchGpuError
from gpuselect._interrupts import interruptible, uninterrupted
from gpuselect._messages import say
from gpuselect._records import Waiter
from gpuselect._scheduling.plan import Plan, Start
from gpuselect._scheduling.request import Request
from gpuselect._scheduling.watching import what_to_watch
from gpuselect._settings import Settings
from gpuselect._store.container import warn_once_if_private
from gpuselect._store.folder import Folder, FolderLockedError, explain_failures, folder_path
from gpuselect._store.names import new_id
from gpuselect._store.scan import Contents, scan

# Readings age while the folder's lock is awaited, so after this long they are taken again.
LOCK_PATIENCE = 0.25
# A running process gives the folder's lock back soon, even on a machine with no idle core.
_LOCK_GRACE = 10.0
_LONGEST_LOCK_WAIT = 3.0
_LOCK_POLL = 0.05
_MOST_VANISHED_FOLDERS = 5
_STANDBY_PAUSE = 0.5
# While no GPU is left for the request, those that failed `verify` are tried again this often.
_SECONDS_BETWEEN_PROBES = 30.0


def acquire(
    request: Request, claimant: Claimant, settings: Settings, place: Place | None = None
) -> Grant:
    """Wait for the GPUs, and claim them. A `place` that the caller gives is the caller's to leave.

    Ctrl-C ends the wait and leaves nothing claimed. To be sure of receiving a claim that was
    granted, call this inside `uninterrupted()`.
    """
    acquisition = _Acquisition(request, claimant, settings, place or Place())
    try:
        with uninterrupted():
            return acquisition.run(keeps_place=place is not None)
    except BaseException:
        if acquisition.grant:
            acquisition.grant.files.release()
        raise


class _Acquisition:
    def __init__(
        self, request: Request, claimant: Claimant, settings: Settings, place: Place
    ) -> None:
        self.grant: Grant | None = None
        self._id = claimant.resumes.id if claimant.resumes else claimant.id or new_id()
        self._request = request
        self._claimant = claimant._replace(id=self._id)
        self._settings = settings
        self._place = place
        self._notice = Notice(place.on_wait)
        self._backend = find_backend(request.backend, settings.machine)
        self._requested = time.time()
        timeout = math.inf if request.timeout is None else request.timeout
        self._deadline = time.monotonic() + timeout
        # For each GPU that `verify` has tried, why it failed, or "" if it works.
        self._probes: dict[str, str] = {}
        self._probed_at = 0.0
        self._vanished_folders = 0
        self._readings = Readings(self._backend)
        # After a sleep, the waiter as it stood and how much to read. Otherwise, all is read.
        self._slept: tuple[Waiter, Literal["candidates", "none"]] | None = None
        # Whether something has happened that the waiters at the front may not know of.
        self._has_news = True

    def run(self, keeps_place: bool) -> Grant:
        try:
            while self.grant is None:
                try:
                    self._look()
                except DriverError as error:
                    self._wait_for_driver(error)
            return self.grant
        finally:
            if not keeps_place:
                self._place.leave()
            self._notice.clear()

    def _look(self) -> None:
        if self._place.is_withdrawn():
            raise WithdrawnError(f"request {self._id} was withdrawn; make it again if it is needed")
        self._settings = refreshed(self._settings)
        if self._slept is None and not self._readings.read_all(self._time_left()).gpus:
            self._match(self._readings.machine, None, Contents())
        path = folder_path(self._settings, self._backend.subfolder)
        with explain_failures(path), Folder(path, create=True) as folder:
            if self._backend.is_real:
                warn_once_if_private(folder)
            try:
                self._commit_or_wait(folder)
            except FolderLockedError:
                self._wait_for_lock(folder)
            except OSError as error:
                self._survive(error, folder)

    def _commit_or_wait(self, folder: Folder) -> None:
        # Deciding before taking the lock keeps slow readings, and all who must wait, out of it.
        slept, self._slept = self._slept, None
        machine = self._readings.machine
        contents = self._scan(machine, folder)
        if slept and slept[1] == "candidates":
            machine = self._readings.read_candidates(slept[0], contents.claims, self._time_left())
        elif slept:
            self._readings.read_none()
        match, plan, decision = self._decide(machine, folder, contents)
        if decision is None:
            self._wait(folder, contents, match, plan)
            return
        if self._has_old_reading(decision):
            return
        # Ranks take their seats as soon as their gang exists, so its GPUs are probed beforehand.
        if decision.new_gang and not self._all_work(match, decision.new_gang.gpus):
            return
        with folder.lock(LOCK_PATIENCE):
            latest = self._scan(machine, folder)
            if (latest.claims, latest.queue) != (contents.claims, contents.queue):
                match, plan, decision = self._decide(machine, folder, latest)
            clear_leftovers(folder, latest, self._place.queue)
            if decision is None or self._has_old_reading(decision):
                return
            if decision.new_gang and self._unprobed(decision.new_gang.gpus):
                return
            self.grant = commit(folder, decision, match, self._claimant)
        if not decision.gang and not self._all_work(match, decision.claim.gpus):
            self.grant.files.release()
            self.grant = None
            return
        if self._claimant.replaces:
            finish(folder, self._claimant.replaces)
        if plan:
            self._place.wake_others(folder, plan, match.waiter, is_news=True)
        self._notice.clear()
        for notice in decision.notices:
            say(notice)

    def _scan(self, machine: Machine, folder: Folder) -> Contents:
        contents, replaced = read_contents(folder, machine), self._claimant.replaces
        others = tuple(each for each in contents.claims if not replaced or each.id != replaced.id)
        return contents._replace(claims=others)

    def _match(self, machine: Machine, folder: Folder | None, contents: Contents) -> Match:
        failed = {uuid: reason for uuid, reason in self._probes.items() if reason}
        match = match_request(
            self._request, self._claimant, self._settings, machine, folder, contents, failed
        )
        if folder and match.outer:
            note_need(folder, match, self._request, contents.claims)
        ticket = self._place.ticket or match.waiter.ticket
        waiter = match.waiter._replace(ticket=ticket, requested=self._requested)
        self._place.fault = self._find_fault(match)
        if self._place.fault:
            # It keeps its place, but asks for no GPU, so that none is held back for it.
            waiter = waiter._replace(requires=waiter.requires._replace(gpus=()))
        return match._replace(waiter=waiter)

    def _find_fault(self, match: Match) -> str | None:
        """A new request that cannot be met is refused. One with a ticket waits for the repair."""
        try:
            refuse_if_hopeless(match, self._settings)
        except NoSuchGpuError as refusal:
            # An outer claim never grows, and its job may be waiting for this very request.
            if not self._place.ticket or match.is_over_outer_budget():
                raise
            if time.monotonic() - self._probed_at > _SECONDS_BETWEEN_PROBES:
                self._probes.clear()
            return why_hopeless(match, refusal)
        return None

    def _decide(
        self, machine: Machine, folder: Folder, contents: Contents
    ) -> tuple[Match, Plan | None, Decision | None]:
        """There is no plan if the claimant needs none, and no decision if it has to wait."""
        match = self._match(machine, folder, contents)
        may_join = not self._place.fault
        if may_join and (decision := join(match, self._request, self._claimant, contents.claims)):
            return match, None, decision
        match = match._replace(waiter=completed(match, self._claimant, contents))
        plan = self._place.plan(
            match.waiter, machine, self._settings, folder, contents, self._deadline
        )
        verdict = plan.verdicts[self._id]
        if isinstance(verdict, Start):
            return match, plan, decide(verdict.claim, plan, match, self._request, self._claimant)
        return match, plan, None

    def _wait(self, folder: Folder, contents: Contents, match: Match, plan: Plan | None) -> None:
        assert plan is not None
        place, waiter = self._place, match.waiter
        watch = what_to_watch(plan, waiter)
        if not self._has_news and self._readings.reused and (watch.is_front or plan.starting()):
            return
        remarks = wording.remarks(plan, waiter, match.hidden_by_mask(), match.mask_name())
        self._give_up_if_late(lambda: [place.fault or wording.why_waiting(plan, waiter), *remarks])
        if replaced := self._claimant.replaces:
            # Two shells that each kept their old claim while waiting could wait for ever.
            finish(folder, replaced)
            self._claimant = self._claimant._replace(replaces=None)
        if not place.is_queued(waiter) and not self._enqueue(folder, contents, waiter):
            return
        if self._id in plan.kept_idle_for:
            place.note_idle_gpus()
        place.wake_others(folder, plan, waiter, self._has_news)
        if not self._has_news and place.queue.check_oldest(folder):
            return
        if message := wording.waiting_message(plan, waiter, watch.place, place.fault):
            self._notice.show(message, remarks)
        was_woken = place.sleep(folder, watch, match.machine, self._deadline)
        self._has_news = was_woken or watch.is_front
        if self._is_late() or place.fault or (watch.is_front and not was_woken):
            return
        # A routine look from far back in the queue leaves the driver alone.
        self._slept = (waiter, "candidates" if was_woken else "none")

    def _has_old_reading(self, decision: Decision) -> bool:
        return not self._readings.reused.isdisjoint((decision.new_gang or decision.claim).gpus)

    def _time_left(self) -> float:
        return self._deadline - time.monotonic()

    def _enqueue(self, folder: Folder, contents: Contents, waiter: Waiter) -> bool:
        """Returns whether the queue is otherwise still as it was planned."""
        with folder.lock(LOCK_PATIENCE):
            latest = scan(folder)
            clear_leftovers(folder, latest, self._place.queue)
            last = max((ticket for ticket, _ in latest.queue if ticket < 10**17), default=0)
            self._place.enqueue(
                folder, waiter._replace(ticket=max(last + 1, ticket_at(time.time())))
            )
        return latest.queue == contents.queue

    def _is_late(self) -> bool:
        return self._time_left() <= 0

    def _give_up_if_late(self, why: Callable[[], list[str]]) -> None:
        if self._is_late():
            raise GpuBusyError(wording.timeout_message(self._request.timeout, why()))

    def _wait_for_lock(self, folder: Folder) -> None:
        who, remedy, is_stopped = wording.lock_holder(folder)
        late_by = -self._time_left()
        if late_by > 0 and (is_stopped or late_by > _LOCK_GRACE):
            raise GpuBusyError(f"{who} holds the lock on {folder.path}; {remedy}")
        if is_stopped or time.time() - self._requested > _LOCK_GRACE:
            self._notice.show(f"waiting for {who}, which holds the lock on {folder.path}")
        # If a crowd of ranks kept looking, they would take the cores from the lock's holder.
        next_look = min(time.monotonic() + _LONGEST_LOCK_WAIT, self._deadline)
        while not is_stopped and time.monotonic() < next_look and folder.is_locked():
            with interruptible():
                time.sleep(_LOCK_POLL)

    def _wait_for_driver(self, error: DriverError) -> None:
        """A driver that is being reloaded or upgraded costs nobody their place."""
        if not self._place.ticket or self.grant or self._is_late():
            raise error
        self._place.fault, self._slept = str(error), None
        self._notice.show(f"still waiting, because {error}")
        self._place.stand_by(min(_STANDBY_PAUSE, self._time_left()))

    def _survive(self, error: OSError, folder: Folder) -> None:
        """Go on after the errors that pass by themselves, and raise the others."""
        if isinstance(error, GpuBusyError) or self.grant:
            raise error
        if isinstance(error, FileNotFoundError) and not folder.is_in_place():
            # A cleaner took the folder between two steps.
            self._vanished_folders += 1
            if self._vanished_folders <= _MOST_VANISHED_FOLDERS:
                return
        elif error.errno in (errno.ENOSPC, errno.EDQUOT) and self._place.ticket:
            why = f"the disk of {folder.path} is full, so no claim can be recorded"
            self._give_up_if_late(lambda: [why])
            self._notice.show(f"still waiting, because {why}; free some space on it")
            self._place.stand_by(min(_STANDBY_PAUSE, self._time_left()))
            return
        raise error

    def _unprobed(self, uuids: tuple[str, ...]) -> list[str]:
        return [uuid for uuid in uuids if self._request.verify and uuid not in self._probes]

    def _all_work(self, match: Match, uuids: tuple[str, ...]) -> bool:
        for gpu in (gpu for gpu in match.machine.gpus if gpu.uuid in self._unprobed(uuids)):
            with interruptible():
                self._probes[gpu.uuid] = reason = self._backend.probe(gpu) or ""
            self._probed_at = time.monotonic()
            if reason:
                say(f"passing over GPU {short_name(gpu)}: {reason}")
        return not any(self._probes.get(uuid) for uuid in uuids)
