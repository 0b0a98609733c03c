"""Writing a claim into the folder, ending it, and clearing away what ended claims left."""

import errno
import os
import time
from collections.abc import Collection
from typing import Any

from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.decision import Decision
from gpuselect._claims.matching import Match
from gpuselect._devices.gpu import Machine
from gpuselect._errors import WithdrawnError
from gpuselect._messages import say_once
from gpuselect._records import ClaimRecord, Drain, PauseNote, Unknown, holder_obstacle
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
from gpuselect._store.scan import Contents, lost_records, read_claim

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
    from gpuselect._store.pausing import take_back

    if not take_back(folder, claim):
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
        from gpuselect._claims.wording import lost_record_warning

        say_once(str(lost_record_warning(path)))
    for name in contents.litter:
        if not (unread and name.endswith(names.FORMER)):
            folder.remove(name)


def _is_unread(folder: Folder, claim: ClaimRecord) -> bool:
    """If a submitted job's supervisor was killed, the next one must still learn why it ended."""
    mark = folder.status(claim.id + names.ENDING) if claim.is_submitted else None
    return mark is not None and time.time() - mark.st_mtime < _SECONDS_A_MARK_IS_KEPT
