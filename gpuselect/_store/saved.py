"""Copies of reservations and drains, for when a reboot empties the default claims folder.

A copy counts only in a claims folder that has never had its record. `ID.saved` there says that it
has, so a reservation that an earlier release or a container has ended does not come back.
"""

import contextlib
import os
import time
from collections.abc import Iterator

from gpuselect._records import ClaimRecord
from gpuselect._store import names
from gpuselect._store.folder import Folder, write_all
from gpuselect._store.format import decode_claim, encode_claim


def read_lost(folder: Folder, path: str) -> list[ClaimRecord]:
    """The saved records that this folder has never had."""
    with contextlib.suppress(OSError), Folder(path) as saved:
        return [claim for claim in _copies(saved) if not _is_known(folder, claim)]
    return []


def save(folder: Folder, path: str, claim: ClaimRecord) -> None:
    assert claim.expires
    name, content, ends = claim.id + names.CLAIM, encode_claim(claim), claim.expires.wall
    with Folder(path, create=True) as saved:
        if _is_known(folder, claim) and (copy := saved.read(name)) and copy.content == content:
            return
        folder.touch(claim.id + names.SAVED, claim.uid)
        os.utime(
            claim.id + names.SAVED, (ends, ends), dir_fd=folder.descriptor, follow_symlinks=False
        )
        with saved.replacing(name, claim.uid) as descriptor:
            write_all(descriptor, content)
            # Temporary-file cleaners go by a file's age.
            os.utime(descriptor, (ends, ends))
            os.fsync(descriptor)


def remove(path: str, claim: ClaimRecord) -> None:
    with contextlib.suppress(OSError), Folder(path) as saved:
        saved.remove(claim.id + names.CLAIM)


def remove_ended(folder: Folder, path: str) -> None:
    """Remove this user's copies of what others have ended, and the notes that are out of date."""
    with contextlib.suppress(OSError), Folder(path) as saved:
        for claim in _copies(saved):
            if _is_known(folder, claim) and claim.id + names.CLAIM not in folder:
                saved.remove(claim.id + names.CLAIM)
        for name in (each for each in folder.names() if each.endswith(names.SAVED)):
            if (status := folder.status(name)) and status.st_mtime < time.time():
                folder.remove(name)


def _copies(saved: Folder) -> Iterator[ClaimRecord]:
    for name in saved.names():
        file = saved.read(name) if names.is_record(name) else None
        claim = file and decode_claim(file.content, name.removesuffix(names.CLAIM), file.uid)
        if claim and claim.outlasts_reboots:
            yield claim


def _is_known(folder: Folder, claim: ClaimRecord) -> bool:
    note = folder.status(claim.id + names.SAVED)
    return note is not None and note.st_uid == claim.uid
