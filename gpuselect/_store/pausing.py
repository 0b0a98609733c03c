"""Turning a claim into a paused one that holds no GPU, and back. Call these with the folder's lock.

The record is only renamed, so the job keeps its lock on it. The job also keeps its marks, and a
tombstone tells every release to ignore those. Between the two steps, the GPUs count as held.
"""

from gpuselect._records import ClaimRecord
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.lease import ring_bell


def set_aside(folder: Folder, claim: ClaimRecord) -> None:
    folder.rename(claim.id + names.CLAIM, claim.id + names.PAUSED)
    if claim.id + names.PAUSED in folder:
        folder.touch(claim.id + names.TOMBSTONE, claim.uid)
        ring_bell(folder, claim.id)


def take_back(folder: Folder, claim: ClaimRecord) -> bool:
    """False if the claim has ended meanwhile."""
    if claim.id + names.PAUSED not in folder:
        return False
    folder.remove(claim.id + names.TOMBSTONE)
    return folder.rename(claim.id + names.PAUSED, claim.id + names.CLAIM)
