"""Getting a claim: look, and either lock and take the GPUs or wait in the queue and look again."""

import os
import time

from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.decision import Decision, decide
from gpuselect._claims.look import Look, take_look, uuids_of
from gpuselect._claims.petition import draw_up, refuse_if_hopeless
from gpuselect._claims.waiting import Wait
from gpuselect._config import Settings
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu, Machine, short_name
from gpuselect._messages import say
from gpuselect._scheduling.request import Request
from gpuselect._store import history
from gpuselect._store.container import warn_once_if_private
from gpuselect._store.folder import Folder, FolderLockedError, explain_failures, folder_path
from gpuselect._store.lease import Lease, end_claim, note_seat_taken, remove_files
from gpuselect._store.record import Record
from gpuselect._store.scan import Scan, read_waiters, scan

# Readings age while the folder's lock is awaited, so after this long they are taken again.
LOCK_PATIENCE = 0.25
_MOST_VANISHINGS = 5


def acquire(request: Request, claimant: Claimant, settings: Settings) -> Grant:
    acquisition = _Acquisition(request, claimant, settings)
    try:
        while not (grant := acquisition.try_once()):
            pass
    finally:
        acquisition.wait.leave()
    return grant


def finish(folder: Folder, record: Record) -> None:
    """End a claim of this user that another process may still hold open."""
    end_claim(folder, record)
    history.append(folder, record, time.time())


class _Acquisition:
    def __init__(self, request: Request, claimant: Claimant, settings: Settings) -> None:
        self.wait = Wait(request.timeout)
        self._request = request
        self._claimant = claimant
        self._settings = settings
        self._requested = time.time()
        # The GPUs that were probed, each with the reason that it failed, or "".
        self._probed: dict[str, str] = {}
        self._vanishings = 0

    def try_once(self) -> Grant | None:
        machine = find_backend(self._request.backend, self._settings.machine).read()
        if not machine.gpus:
            petition = draw_up(self._request, self._claimant, machine, None, {})
            refuse_if_hopeless(petition, self._claimant, machine)
        path = folder_path(self._settings, machine.backend.subfolder)
        with explain_failures(path), Folder(path, create=True) as folder:
            if machine.backend.is_real:
                warn_once_if_private(folder)
            try:
                return self._take_or_wait(machine, folder)
            except FolderLockedError:
                self.wait.for_lock(folder)
            except FileNotFoundError:
                # A cleaner took the folder between two steps.
                self._vanishings += 1
                if folder.is_in_place() or self._vanishings > _MOST_VANISHINGS:
                    raise
        return None

    def _take_or_wait(self, machine: Machine, folder: Folder) -> Grant | None:
        # Deciding first keeps slow readings, and all waiters, out of the lock.
        look, decision = self._decide(machine, folder, scan(folder, uuids_of(machine)))
        if decision is None:
            self._wait(folder, look)
            return None
        # Ranks take their seats as soon as a gang stands, so its GPUs are probed before.
        if decision.gang and not self._all_work(look, decision.gang, decision.gang_is_new):
            return None
        grant = None
        try:
            with folder.lock(LOCK_PATIENCE):
                found = scan(folder, uuids_of(machine))
                if (found.claims, found.queue) != (look.found.claims, look.found.queue):
                    look, decision = self._decide(machine, folder, found)
                _sweep(folder, found, look)
                if decision is None or (decision.gang_is_new and self._unprobed(decision.gang)):
                    return None
                grant = self._publish(folder, look, decision)
            if not decision.gang and not self._all_work(look, grant.record, True):
                grant.lease.release()
                return None
            if self._claimant.replaces:
                finish(folder, self._claimant.replaces)
            self.wait.leave()
            if decision.notice:
                say(decision.notice)
        except BaseException:
            if grant:
                grant.lease.release()
            raise
        return grant

    def _decide(
        self, machine: Machine, folder: Folder, found: Scan
    ) -> tuple[Look, Decision | None]:
        look = take_look(
            self._request,
            self._claimant,
            machine,
            folder,
            found,
            place=self.wait.place(),
            settling=self.wait.settling(found, uuids_of(machine)),
            unusable=self._probed,
        )
        refuse_if_hopeless(look.petition, self._claimant, machine)
        return look, decide(self._request, self._claimant, look, self._requested)

    def _wait(self, folder: Folder, look: Look) -> None:
        self.wait.give_up_if_late(look)
        if replaced := self._claimant.replaces:
            # Two shells that each kept their old claim while waiting could wait for ever.
            finish(folder, replaced)
            self._claimant = self._claimant._replace(replaces=None)
        if not self.wait.is_queued():
            with folder.lock(LOCK_PATIENCE):
                found = scan(folder, uuids_of(look.machine))
                _sweep(folder, found, look)
                self.wait.enqueue(
                    folder, found, look.petition.record._replace(requested=self._requested)
                )
            if found.queue != look.found.queue:
                return
        self.wait.sleep(folder, look)

    def _publish(self, folder: Folder, look: Look, decision: Decision) -> Grant:
        record, gang = decision.record, decision.gang
        lease = None
        try:
            if gang and decision.gang_is_new:
                Lease(folder, gang).close()
            lease = Lease(folder, record)
            if gang and record.seat is not None and record.seat not in gang.seated:
                note_seat_taken(folder, gang, record.seat)
            gpus = [look.situation.gpus[uuid] for uuid in record.gpus]
            return Grant(lease, look.machine, gpus, look.petition.fence, look.outer, gang)
        except BaseException:
            if lease:
                lease.release()
            if gang and decision.gang_is_new:
                remove_files(folder, gang)
            raise

    def _unprobed(self, record: Record | None) -> list[str]:
        uuids = record.gpus if record and self._request.verify else ()
        return [uuid for uuid in uuids if uuid not in self._probed]

    def _all_work(self, look: Look, record: Record, is_new: bool) -> bool:
        for uuid in self._unprobed(record) if is_new else ():
            self._probed[uuid] = _probe(look.situation.gpus[uuid], look.machine)
        return not any(self._probed.get(uuid) for uuid in record.gpus)


def _probe(gpu: Gpu, machine: Machine) -> str:
    reason = machine.backend.probe(gpu)
    if reason:
        say(f"passing over GPU {short_name(gpu)}: {reason}")
    return reason or ""


def _sweep(folder: Folder, found: Scan, look: Look) -> None:
    """Clear away this user's leftovers; the sticky folder keeps other users' for them."""
    for record in found.ended:
        # A marked claim has a watcher, which knows more of it. A newer format is not ours to judge.
        if (
            record.uid == os.geteuid()
            and record.id not in found.marked
            and record.kind != "unknown"
        ):
            history.append(folder, record, None)
            remove_files(folder, record)
    # Outside the lock, a waiter whose file was still being written seemed dead too.
    alive = {waiter.record.id for waiter in read_waiters(folder, look.dead)}
    for ticket, waiter_id in look.dead:
        if waiter_id not in alive:
            remove_files(folder, Record(waiter_id, None, "waiter", (), ticket=ticket))
    for name in found.litter:
        folder.remove(name)
