"""The names of the files in the claims folder. Most are an ID with one of these suffixes."""

import math
import os
import re

from gpuselect._base.records import ClaimRecord, Drain, Reservation

# A claim's record, and the same file while the claim is paused.
CLAIM, PAUSED = ".claim", ".paused"
# A FIFO that hangs up when the claim ends.
BELL = ".bell"
# Says that the claim was released, although its job may still hold its files open.
TOMBSTONE = ".ended"
# The record of a claim that has ended, while its processes keep memory on its GPUs.
FORMER = ".former"
# Notes on a claim.
ACTIVITY, PAUSE_NOTE, NEED = ".activity", ".pause", ".need"
# Says who ends the claim or the request, and why.
ENDING = ".ending"
# Locked by the process that is pausing or resuming the claim.
CONTROL = ".control"
# A FIFO on which the claim's supervisor listens, if it has one.
WATCH = ".watch"
# An empty file for each GPU of a reservation. Its name repeats what the record says.
RESERVED = ".reserved"
# An empty file which says that this folder knows of a saved reservation or drain.
SAVED = ".saved"
# A waiter's record. Its name begins with the ticket.
WAIT = ".wait"
# A FIFO that anyone may write to, to wake a waiter.
DOORBELL = ".wake"
# An empty file, made when GPUs are first left idle for a waiter.
TURN = ".turn"
# An empty file that tells a waiter to leave the queue.
WITHDRAWN = ".withdrawn"
# A file that is being written, and will replace another.
DRAFT = ".draft"


def new_id() -> str:
    return os.urandom(4).hex()


def is_record(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{8}\.claim", name))


def waiter_name(ticket: int, waiter_id: str) -> str:
    return f"{ticket}-{waiter_id}{WAIT}"


def reserved_names(claim: ClaimRecord) -> list[str]:
    if not isinstance(claim.holder, Reservation | Drain):
        return []
    until = math.ceil(claim.holder.expires.wall)
    return [f"{claim.id}.{until}.{uuid.replace('/', '+')}{RESERVED}" for uuid in claim.gpus]


def read_reserved_name(name: str) -> tuple[int, str] | None:
    """The Unix time at which the reservation ends, and the GPU's UUID."""
    until, _, uuid = name.removesuffix(RESERVED).partition(".")[2].partition(".")
    is_time = until.isascii() and until.isdigit() and len(until) < 12
    return (int(until), uuid.replace("+", "/")) if is_time and uuid else None
