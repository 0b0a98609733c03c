"""Ending or extending a claim from outside its job, and withdrawing a waiting request."""

from gpuselect._claims.commit import finish
from gpuselect._claims.draining import refuse_to_run_into_drain
from gpuselect._claims.planning import read_waiters
from gpuselect._errors import UsageError
from gpuselect._records import ClaimRecord, Drain, Gang, Reservation, Waiter
from gpuselect._store import clock
from gpuselect._store.claim_files import change_expiry, remove_files
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents, scan
from gpuselect._store.waiters import withdraw


def release(folder: Folder, contents: Contents, claim: ClaimRecord, reason: str) -> None:
    """End the claim and those of its ranks. No process is signalled."""
    ranks = (c for c in contents.claims if c.seat is not None and c.outer[:1] == (claim.id,))
    for each in (*ranks, claim):
        finish(folder, each, reason)
    if isinstance(claim.holder, Reservation | Drain | Gang):
        # No process holds its files, so none will come to clear them away.
        remove_files(folder, claim)


def withdraw_request(folder: Folder, contents: Contents, waiter: Waiter) -> None:
    """The ranks of one launch are one request, so all of them leave the queue."""
    others = read_waiters(folder, contents) if waiter.gang else []
    for each in [each for each in others if each.gang == waiter.gang] or [waiter]:
        withdraw(folder, each)


def extend(folder: Folder, reservation: ClaimRecord, seconds: float) -> ClaimRecord:
    """Make the reservation end this many seconds from now."""
    with folder.lock():
        # Once it has ended, someone else may have its GPUs.
        contents = scan(folder)
        if not any(claim.id == reservation.id for claim in contents.claims):
            raise UsageError(f"reservation {reservation.id} has just ended", "make a new one")
        expires = clock.now().plus(seconds)
        refuse_to_run_into_drain(reservation, expires, contents.drains)
        return change_expiry(folder, reservation, expires)
