"""Getting a claim: take a snapshot, plan, and then either commit or wait and look again."""

import math
import time
from typing import TYPE_CHECKING

from gpuselect._base import features
from gpuselect._base.config import refreshed
from gpuselect._base.errors import DriverError, GpuBusyError, NoSuchGpuError, WithdrawnError
from gpuselect._base.interrupts import interruptible, uninterrupted
from gpuselect._base.messages import say
from gpuselect._base.settings import Settings
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.granting import (
    LOCK_PATIENCE,
    Decision,
    clear_ended,
    commit,
    decide,
    finish,
    join,
)
from gpuselect._claims.matching import (
    Match,
    completed,
    match_request,
    note_need,
    refuse_if_hopeless,
    refuse_if_late,
    why_hopeless,
)
from gpuselect._claims.site import Site, read_contents, take_snapshot
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import short_name
from gpuselect._devices.watchdog import imports_while_waiting
from gpuselect._scheduling.plan import Plan, Start, make_plan
from gpuselect._scheduling.request import Request
from gpuselect._store.folder import Folder, FolderLockedError
from gpuselect._store.names import new_id
from gpuselect._store.privacy import check_if_private
from gpuselect._store.scan import Contents

if TYPE_CHECKING:
    from gpuselect._claims.place import Place
    from gpuselect._claims.waiting import Waiting

_MOST_VANISHED_FOLDERS = 5
# While no GPU is left for the request, those that failed `verify` are tried again this often.
_SECONDS_BETWEEN_PROBES = 30.0


def acquire(
    request: Request, claimant: Claimant, settings: Settings, place: "Place | None" = None
) -> Grant:
    """Wait for the GPUs, and claim them. A `place` that the caller gives is the caller's to leave.

    Ctrl-C ends the wait and leaves nothing claimed. To be sure of receiving a claim that was
    granted, call this inside `uninterrupted()`.
    """
    acquisition = _Acquisition(request, claimant, settings)
    try:
        with uninterrupted():
            return acquisition.run(place)
    except BaseException:
        if acquisition.grant:
            acquisition.grant.files.release()
        raise


def _decisive(contents: Contents) -> tuple[object, ...]:
    return contents.claims, contents.queue, contents.drains, set(contents.former)


class _Acquisition:
    # The latest readings.
    _machine: Machine

    def __init__(self, request: Request, claimant: Claimant, settings: Settings) -> None:
        self.grant: Grant | None = None
        self._id = claimant.resumes.id if claimant.resumes else claimant.id or new_id()
        self._request = request
        self._claimant = claimant._replace(id=self._id)
        self._settings = settings
        self._site = Site.of(settings, request.backend)
        self._backend = self._site.backend
        self._requested = time.time()
        timeout = math.inf if request.timeout is None else request.timeout
        self._deadline = time.monotonic() + timeout
        # None for as long as the request has met no queue and no obstacle.
        self._waiting: Waiting | None = None
        # For each GPU that `verify` has tried, why it failed, or "" if it works.
        self._probes: dict[str, str] = {}
        self._probed_at = 0.0
        self._vanished_folders = 0

    def run(self, place: "Place | None") -> Grant:
        # Its import takes 25 ms, which is less than a real driver needs to start.
        imports_while_waiting.add("filelock")
        if place:
            self._wait(place)
        try:
            while self.grant is None:
                try:
                    self._look()
                except DriverError as error:
                    if self.grant or not self._waiting:
                        raise
                    self._waiting.for_driver(error)
            return self.grant
        finally:
            if self._waiting:
                self._waiting.notice.clear()
                if place is None:
                    self._waiting.place.leave()

    def _wait(self, place: "Place | None" = None) -> "Waiting":
        self._waiting = self._waiting or features.waiting.Waiting(
            place, self._deadline, self._request.timeout
        )
        return self._waiting

    def _look(self) -> None:
        waiting = self._waiting
        if waiting and waiting.place.is_withdrawn():
            how = waiting.place.why_withdrawn() or "withdrawn"
            raise WithdrawnError(f"request {self._id} was {how}", "make it again if it is needed")
        if not (waiting and waiting.slept):
            with interruptible():
                self._machine = self._backend.read(self._deadline - time.monotonic())
            if not self._machine.gpus:
                self._match(None, Contents())
        with self._site.open(create=True) as folder:
            if self._backend.is_real:
                check_if_private(folder)
            try:
                self._commit_or_wait(folder)
            except FolderLockedError:
                self._wait().for_lock(folder)
            except OSError as error:
                self._survive(error, folder)

    def _commit_or_wait(self, folder: Folder) -> None:
        # Deciding before taking the lock keeps slow readings, and all who must wait, out of it.
        contents = self._scan(folder)
        # After the scan, so that a GPU which was excluded before its job ended is never taken.
        self._settings = refreshed(self._settings)
        if self._waiting:
            self._machine = self._waiting.read_again(self._machine, contents.claims)
        match, plan, decision = self._decide(folder, contents)
        if decision is None:
            assert plan is not None
            self._wait().refuse_if_endless(plan, match.waiter, self._claimant)
            # Two shells that each kept their old claim while waiting could wait for ever.
            self._wait().wait(folder, contents, match, plan, lambda: self._end_replaced(folder))
            return
        if self._has_old_reading(decision):
            return
        # Ranks take their seats as soon as their gang exists, so its GPUs are probed beforehand.
        if decision.new_gang and not self._all_work(match, decision.new_gang.gpus):
            return
        with folder.lock(LOCK_PATIENCE):
            latest = self._scan(folder)
            missed_a_waiter = self._waiting and self._waiting.place.planner.queue.remove_dead(
                folder
            )
            if missed_a_waiter or _decisive(latest) != _decisive(contents):
                match, plan, decision = self._decide(folder, latest)
            clear_ended(folder, latest, self._waiting.reused if self._waiting else ())
            if decision is None or self._has_old_reading(decision):
                return
            if decision.new_gang and self._unprobed(decision.new_gang.gpus):
                return
            self.grant = commit(folder, decision, match, self._claimant)
        if not decision.gang and not self._all_work(match, decision.claim.gpus):
            self.grant.files.release()
            self.grant = None
            return
        self._end_replaced(folder)
        if self._waiting:
            self._waiting.notice.clear()
            if plan:
                self._waiting.place.planner.wake_others(folder, plan, match.waiter, is_news=True)
        for notice in decision.notices:
            say(notice)

    def _end_replaced(self, folder: Folder) -> None:
        if replaced := self._claimant.replaces:
            finish(folder, replaced, "released")
            self._claimant = self._claimant._replace(replaces=None)

    def _scan(self, folder: Folder) -> Contents:
        contents, replaced = read_contents(folder, self._machine), self._claimant.replaces
        others = tuple(each for each in contents.claims if not replaced or each.id != replaced.id)
        return contents._replace(claims=others)

    def _match(self, folder: Folder | None, contents: Contents) -> Match:
        failed = {uuid: reason for uuid, reason in self._probes.items() if reason}
        match = match_request(
            self._request, self._claimant, self._settings, self._machine, folder, contents, failed
        )
        if folder and match.outer:
            note_need(folder, match, self._request, contents.claims)
        waiter = match.waiter._replace(requested=self._requested)
        place = self._waiting.place if self._waiting else None
        if not (place and place.ticket):
            # A new request that cannot be met is refused. One with a ticket waits for the repair.
            refuse_if_hopeless(match, self._settings)
            refuse_if_late(match, self._claimant)
            return match._replace(waiter=waiter)
        place.fault = self._find_fault(match)
        if place.fault:
            # It keeps its place, but asks for no GPU, so that none is held back for it.
            waiter = waiter._replace(requires=waiter.requires._replace(gpus=()))
        return match._replace(waiter=waiter._replace(ticket=place.ticket))

    def _find_fault(self, match: Match) -> str | None:
        try:
            refuse_if_hopeless(match, self._settings)
        except NoSuchGpuError as refusal:
            # An outer claim never grows, and its job may be waiting for this very request.
            if match.is_over_outer_budget:
                raise
            if time.monotonic() - self._probed_at > _SECONDS_BETWEEN_PROBES:
                self._probes.clear()
            return why_hopeless(match, refusal)
        return None

    def _decide(
        self, folder: Folder, contents: Contents
    ) -> tuple[Match, Plan | None, Decision | None]:
        """There is no plan if the claimant needs none, and no decision if it has to wait."""
        match = self._match(folder, contents)
        may_join = not (self._waiting and self._waiting.place.fault)
        if may_join and (decision := join(match, self._request, self._claimant, contents.claims)):
            return match, None, decision
        match = match._replace(waiter=completed(match, self._claimant, contents))
        plan = self._plan(match, folder, contents)
        verdict = plan.verdicts[self._id]
        if isinstance(verdict, Start):
            return match, plan, decide(verdict.claim, plan, match, self._request, self._claimant)
        return match, plan, None

    def _plan(self, match: Match, folder: Folder, contents: Contents) -> Plan:
        readings = (self._machine, self._settings, folder, contents)
        if not (self._waiting or contents.queue):
            plan = make_plan(take_snapshot(*readings, [match.waiter]))
            if isinstance(plan.verdicts[self._id], Start):
                return plan
        place = self._wait().place
        return place.planner.plan(match.waiter, *readings, self._deadline, place.queued_id())

    def _has_old_reading(self, decision: Decision) -> bool:
        uuids = (decision.new_gang or decision.claim).gpus
        return self._waiting is not None and not self._waiting.reused.isdisjoint(uuids)

    def _survive(self, error: OSError, folder: Folder) -> None:
        """Go on after the errors that pass by themselves, and raise the others."""
        if isinstance(error, GpuBusyError) or self.grant:
            raise error
        if isinstance(error, FileNotFoundError) and not folder.is_in_place():
            # A cleaner took the folder between two steps.
            self._vanished_folders += 1
            if self._vanished_folders <= _MOST_VANISHED_FOLDERS:
                return
        self._wait().for_disk(error, folder)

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
