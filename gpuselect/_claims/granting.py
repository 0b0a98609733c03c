"""Granting a claim: from the plan's verdict to the records in the folder, and their end."""

import errno
import math
import os
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuselect._base import clock, features
from gpuselect._base.config import CLAIM_VARIABLE
from gpuselect._base.errors import WithdrawnError
from gpuselect._base.messages import say_once
from gpuselect._base.records import (
    ClaimRecord,
    Command,
    Drain,
    Holder,
    Member,
    PauseNote,
    Pool,
    PythonCode,
    Reservation,
    Shell,
    TimeLimit,
    Unknown,
    Waiter,
    holder_obstacle,
)
from gpuselect._base.settings import Settings
from gpuselect._base.units import format_size, size_in_bytes
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.matching import Match
from gpuselect._claims.site import Site
from gpuselect._devices.backend import NO_GPU, Machine
from gpuselect._devices.gpu import capacity, short_name
from gpuselect._scheduling.availability import Availability, fraction_of
from gpuselect._scheduling.plan import Plan
from gpuselect._scheduling.request import Request
from gpuselect._store import history, names
from gpuselect._store.claim_files import (
    ClaimFiles,
    end_claim,
    keep_as_former,
    keep_saved,
    note_seat_taken,
    remove_files,
    rewrite_record,
)
from gpuselect._store.folder import Folder, FolderLockedError
from gpuselect._store.notes import read_activity, write_pause_note
from gpuselect._store.scan import Contents, lost_records, read_claim, scan

if TYPE_CHECKING:
    from gpuselect._scheduling.rank_map import GangClaim

# From the GPUs that the plan grants to the records that make the claim.


class Decision(NamedTuple):
    claim: ClaimRecord
    # The gang in which the claim takes a seat, and its record if that has to be written first.
    gang: "GangClaim | None" = None
    new_gang: ClaimRecord | None = None
    # What to tell the user once the claim is made.
    notices: Sequence[str] = ()


def decide(
    granted: ClaimRecord, plan: Plan, match: Match, request: Request, claimant: Claimant
) -> Decision:
    if claimant.resumes:
        return Decision(claimant.resumes)
    notices = _stranger_warnings(plan, match.waiter, granted)
    notices += _drain_notices(plan, match.waiter, granted) if plan.snapshot.drains else []
    claim, ranks = held_by(granted, match, claimant), match.ranks
    as_held = claim._replace(seat=ranks.position) if ranks and ranks.key else claim
    if claim.preemptible and (obstacle := holder_obstacle(as_held)):
        notices.append(features.wording.cannot_be_paused(obstacle))
    if ranks is None:
        return Decision(claim, notices=notices)

    return features.seats.seat_ranks_of(claim, match, ranks, request, claimant, notices)


def join(
    match: Match, request: Request, claimant: Claimant, claims: Sequence[ClaimRecord]
) -> Decision | None:
    """The claim of a worker or rank whose GPUs were already claimed for it, if it is one."""
    if match.joins_outer and match.outer:
        return Decision(_as_member(match, match.outer, claimant))
    ranks = match.ranks
    if ranks is None or ranks.key is None:
        return None

    return features.seats.join_gang(match, ranks, request, claimant, claims)


def held_by(claim: ClaimRecord, match: Match, claimant: Claimant) -> ClaimRecord:
    """The claim as this claimant's own, beginning now."""
    now, waiter, process = clock.now(), match.waiter, claimant.process
    if claimant.starts_process:
        # Until then only the lock keeps the claim alive. If it named the claimant, that process's
        # other requests would take it for their outer claim.
        process = process._replace(pid=0, start=0)
    holders: dict[type, Holder] = {
        PythonCode: PythonCode(process, claimant.thread, claimant.in_task),
        Command: Command(process),
        Shell: Shell(process),
        Pool: Pool(process),
        Reservation: Reservation(now.plus(claimant.duration or 0)),
    }
    limit = None
    if match.time_limit is not None:
        limit = TimeLimit(now.plus(match.time_limit), waiter.terms.enforced_time is not None)
    return claim._replace(
        id=waiter.id,
        uid=waiter.uid,
        holder=holders[claimant.holder_type],
        outer=waiter.outer,
        label=waiter.label,
        program=waiter.program,
        requested=waiter.requested,
        started=now.wall,
        began=now,
        time_limit=limit,
        preemptible=waiter.terms.preemptible,
        pause=None,
        rank=claimant.rank,
        team=claimant.team,
        sweep=waiter.sweep,
        is_submitted=claimant.is_submitted,
        priority=waiter.terms.priority,
        # What runs inside a job under MPS is a client of that job's server.
        mps_group=match.machine.backend.mps.group_in(match.environment),
    )


def _as_member(match: Match, outer: ClaimRecord, claimant: Claimant) -> ClaimRecord:
    requires, by_uuid = match.waiter.requires, {gpu.uuid: gpu for gpu in match.machine.gpus}
    gpus = [by_uuid[uuid] for uuid in outer.gpus if uuid in requires.gpus]
    holder = Member(claimant.process, claimant.thread)
    claim = ClaimRecord("", None, holder, tuple(gpu.uuid for gpu in gpus))
    if (memory := requires.memory) is not None:
        budgets = tuple(size_in_bytes(memory, capacity(gpu) or 0) for gpu in gpus)
        claim = claim._replace(budgets=budgets, fraction=fraction_of(gpus[0], memory))
    return held_by(claim, match, claimant)._replace(holder=holder)


def _drain_notices(plan: Plan, waiter: Waiter, granted: ClaimRecord) -> list[str]:
    if waiter.terms.time or waiter.terms.reserves:
        return []
    coming, gpus = plan.queue_of(waiter)[0].drains(waiter, math.inf), plan.snapshot.gpus()
    met = {uuid: coming[uuid] for uuid in granted.gpus if uuid in coming}
    return [
        features.wording.coming_drain(drain, (gpus[uuid] for uuid in met if met[uuid] == drain))
        for drain in dict.fromkeys(met.values())
    ]


def _stranger_warnings(plan: Plan, waiter: Waiter, granted: ClaimRecord) -> list[str]:
    """An exclusive claim keeps other claims off its GPU, but not programs that never ask."""
    if granted.budgets or granted.outer:
        return []
    warnings, before = [], Availability(plan.snapshot, None)
    for load in (before.load(waiter, uuid) for uuid in granted.gpus):
        gpu = load.gpu
        if load.has_working_stranger and (load.has_strangers or gpu.utilization):
            use = format_size(load.stranger_memory or None)
            busy = f", utilization: {gpu.utilization}%" if gpu.utilization else ""
            warnings.append(
                f"GPU {short_name(gpu)} is already in use by a program without a claim (memory: "
                f"{use}{busy}); to wait for a GPU that nobody uses, add --idle "
                "(in Python, idle=True)"
            )
    return warnings


# Writing a claim into the folder, ending it, and clearing away what ended claims left.

# Readings age while the folder's lock is awaited, so after this long they are taken again.
LOCK_PATIENCE = 0.25
_LONG_PATIENCE = 10.0
_SECONDS_A_MARK_IS_KEPT = 86400


def commit(folder: Folder, decision: Decision, match: Match, claimant: Claimant) -> Grant:
    """Call it with the folder's lock."""
    claim, gang, new_gang = decision.claim, decision.gang, decision.new_gang
    claim = with_aliases(claim, match.machine)
    files = ClaimFiles(folder.path, claim)
    try:
        if new_gang:
            gang_files = ClaimFiles(folder.path, with_aliases(new_gang, match.machine))
            gang_files.publish(folder)
            gang_files.close()
        if claimant.resumes:
            _take_back(folder, claim)
        else:
            files.publish(folder)
        for each in filter(None, (new_gang, claim)):
            _note_if_never_paused(folder, each)
        if gang and claim.seat is not None and claim.seat not in gang.gang.seated:
            note_seat_taken(folder, gang.record, claim.seat)
    except BaseException:
        files.release()
        if new_gang:
            remove_files(folder, new_gang)
        raise
    gpus = [gpu for uuid in claim.gpus for gpu in match.machine.gpus if gpu.uuid == uuid]
    return Grant(files, match.machine, gpus, match.fence, match.environment, match.outer, gang)


def _note_if_never_paused(folder: Folder, claim: ClaimRecord) -> None:
    # A member is paused with its outer claim, if that one can be.
    if claim.is_member:
        return
    if claim.preemptible and (obstacle := holder_obstacle(claim)):
        write_pause_note(folder, claim, PauseNote(refusal=obstacle))


def with_aliases(claim: ClaimRecord, machine: Machine) -> ClaimRecord:
    aliases = {gpu.uuid: gpu._alias for gpu in machine.gpus if gpu._alias}
    return claim._replace(aliases=tuple(aliases.get(u, u) for u in claim.gpus if aliases))


def _take_back(folder: Folder, claim: ClaimRecord) -> None:
    if not features.paused_files.take_back(folder, claim):
        raise WithdrawnError(f"claim {claim.id} is no longer paused", "see `gpuselect status`")


def change_claim(
    folder: Folder, claim_id: str, patience: float = _LONG_PATIENCE, **changes: Any
) -> bool:
    """Change fields of a live claim's record. False if the claim is paused or has ended."""
    try:
        with folder.lock(patience):
            claim = read_claim(folder, claim_id, names.CLAIM)[0]
            return claim is not None and rewrite_record(folder, claim._replace(**changes))
    except FolderLockedError:
        raise OSError(errno.EBUSY, "another process keeps it locked", folder.path) from None


def finish(folder: Folder, claim: ClaimRecord, reason: str) -> None:
    """End a claim that another process may still hold open. `reason` is for the history."""
    # The claim's supervisor removes this note as soon as the claim has ended.
    activity = read_activity(folder, claim)
    if folder.is_of_real_gpus() and not isinstance(claim.holder, Drain | Unknown):
        keep_as_former(folder, claim)
    end_claim(folder, claim)
    history.note_end(folder, claim, activity.memory_peak, activity.idle_seconds, reason)


def clear_ended(folder: Folder, contents: Contents, unread: Collection[str] = ()) -> None:
    """Call it with the folder's lock. The folder is sticky, so each user clears only their own.

    `contents` is from `read_contents`. The `unread` GPUs may have leftovers that it does not show.
    """
    for claim in contents.ended:
        # A claim that is still marked has a supervisor, which knows more about it and will log it.
        is_ours = claim.uid == os.geteuid() and not isinstance(claim.holder, Unknown)
        is_judged = claim.is_submitted or not any(uuid in unread for uuid in claim.gpus)
        if is_ours and is_judged and not (claim.id in contents.marked or _is_unread(folder, claim)):
            if claim in contents.former:
                keep_as_former(folder, claim)
            history.append(folder, claim, None)
            remove_files(folder, claim)
    keep_saved(folder, (*contents.claims, *contents.drains))
    for path in lost_records(folder, contents):
        say_once(str(features.wording.lost_record_warning(path)))
    for name in contents.litter:
        if not (unread and name.endswith(names.FORMER)):
            folder.remove(name)


def _is_unread(folder: Folder, claim: ClaimRecord) -> bool:
    """If a submitted job's supervisor was killed, the next one must still learn why it ended."""
    mark = folder.status(claim.id + names.ENDING) if claim.is_submitted else None
    return mark is not None and time.time() - mark.st_mtime < _SECONDS_A_MARK_IS_KEPT


# A claim on no GPU. It waits for nobody, and gives its job the same supervisor as any other.


def claim_no_gpu(claimant: Claimant, time: float | None, settings: Settings) -> Grant:
    site, now = Site.of(settings, NO_GPU), clock.now()
    outer = None if claimant.is_submitted else claimant.environment.get(CLAIM_VARIABLE)
    claim = ClaimRecord(
        claimant.id or names.new_id(),
        os.geteuid(),
        Command(claimant.process),
        gpus=(),
        outer=(outer,) if outer else (),
        requested=now.wall,
        started=now.wall,
        began=now,
        time_limit=None if time is None else TimeLimit(now.plus(time), is_enforced=True),
        rank=claimant.rank,
        is_submitted=claimant.is_submitted,
    )
    with site.open(create=True) as folder, folder.lock():
        clear_ended(folder, scan(folder))
        # An earlier attempt of the job had the same ID.
        remove_files(folder, claim)
        files = ClaimFiles(site.path, claim)
        files.publish(folder)
    return Grant(files, site.backend.read(), [], [], claimant.environment)
