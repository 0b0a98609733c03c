"""Small files beside a claim's record, for what changes while the claim lasts."""

import contextlib
import json
from typing import Any

from gpuselect._records import Activity, ClaimRecord, PauseNote
from gpuselect._store import names
from gpuselect._store.folder import Folder, write_all
from gpuselect._store.format import DAMAGE, optional, typed


def write_activity(folder: Folder, claim: ClaimRecord, activity: Activity) -> None:
    # No claim fails for want of this note.
    with contextlib.suppress(OSError):
        _write(folder, claim, names.ACTIVITY, activity._asdict())


def read_activity(folder: Folder, claim: ClaimRecord) -> Activity:
    with contextlib.suppress(*DAMAGE):
        fields = _read(folder, claim, names.ACTIVITY)
        times = (optional(fields[key], float) for key in ("seen_alive", "idle_since"))
        return Activity(next(times), next(times), optional(fields["memory_peak"], int))
    return Activity()


def write_pause_note(folder: Folder, claim: ClaimRecord, note: PauseNote) -> None:
    _write(folder, claim, names.PAUSE_NOTE, note._asdict())


def read_pause_note(folder: Folder, claim: ClaimRecord) -> PauseNote | None:
    with contextlib.suppress(*DAMAGE):
        fields = _read(folder, claim, names.PAUSE_NOTE)
        return PauseNote(
            bool(fields["preemptible"]),
            optional(fields["refusal"], str),
            optional(fields["step"], str),
            optional(fields["host_memory"], int),
            typed(fields["paused_seconds"], float),
        )
    return None


def _write(folder: Folder, claim: ClaimRecord, suffix: str, fields: dict[str, Any]) -> None:
    with folder.replacing(claim.id + suffix, claim.uid) as descriptor:
        write_all(descriptor, json.dumps(fields).encode())


def _read(folder: Folder, claim: ClaimRecord, suffix: str) -> Any:
    """Anyone can make a file of this name, so only the claim's owner is believed."""
    file = folder.read(claim.id + suffix)
    return json.loads(file.content) if file and file.uid == claim.uid else None
