"""Turning a claim into a paused one that holds no GPU, and back.

A stopped job cannot let go of its locks, so two steps make them mean nothing. The claim's record is
renamed, and a tombstone file tells every release of gpuselect to ignore the claim's marks. Until
both are done, the GPUs count as held.
"""

import contextlib
import errno
import os

from gpuselect._base.records import ClaimRecord
from gpuselect._store import names
from gpuselect._store.folder import Folder, publish, try_lock, unlock, write_all
from gpuselect._store.format import encode_claim


def set_aside(folder: Folder, claim: ClaimRecord) -> None:
    """Call it with the folder's lock."""
    folder.rename(claim.id + names.CLAIM, claim.id + names.PAUSED)
    if claim.id + names.PAUSED in folder:
        folder.touch(claim.id + names.TOMBSTONE, claim.uid)


def take_back(folder: Folder, claim: ClaimRecord) -> bool:
    """Call it with the folder's lock. False if the claim is not paused, or has ended."""
    if claim.id + names.PAUSED not in folder:
        return False
    folder.remove(claim.id + names.TOMBSTONE)
    return folder.rename(claim.id + names.PAUSED, claim.id + names.CLAIM)


def is_lost(folder: Folder, claim: ClaimRecord) -> bool:
    """Whether a file of this paused claim is missing, although it was neither resumed nor ended."""
    # A claim that is ended has its record turned into the tombstone, which is otherwise empty.
    tombstone = folder.status(claim.id + names.TOMBSTONE)
    if claim.id + names.CLAIM in folder or (tombstone and tombstone.st_size):
        return False
    return not (tombstone and claim.id + names.PAUSED in folder)


def put_back(folder: Folder, claim: ClaimRecord) -> None:
    """Write a paused claim's files again. Call it with the folder's lock."""
    if is_lost(folder, claim):
        if claim.id + names.PAUSED not in folder:
            with folder.replacing(claim.id + names.PAUSED, claim.uid) as descriptor:
                write_all(descriptor, encode_claim(claim))
        folder.touch(claim.id + names.TOMBSTONE, claim.uid)


def has_record(folder: Folder, claim: ClaimRecord) -> bool:
    # In this order, a record that is being taken back is found under one name or the other.
    return claim.id + names.PAUSED in folder or claim.id + names.CLAIM in folder


class ControlLock:
    """Held by the one process that may pause or resume a claim, or write its pause note."""

    def __init__(self, folder: Folder, claim: ClaimRecord) -> None:
        name = claim.id + names.CONTROL
        with contextlib.suppress(FileExistsError), open(folder.create(name), "wb") as file:
            # Other users cannot open it, and so cannot keep the claim from being resumed.
            publish(file.fileno(), 0o600)
        opened = folder.open(name)
        if opened is None:
            raise OSError(errno.EACCES, f"{name} belongs to another user")
        self._descriptor = opened[0]

    def try_to_take(self) -> bool:
        return try_lock(self._descriptor)

    def close(self) -> None:
        unlock(self._descriptor)
        os.close(self._descriptor)
