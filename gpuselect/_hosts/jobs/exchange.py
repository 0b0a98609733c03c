"""What the dispatcher and a host's agent tell each other, a few times a second.

Each message has the whole present state, so a new connection simply goes on from there.
"""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from distributed.comm.core import Comm
from distributed.protocol.serialize import ToPickle

from gpuselect._records import Process, Sweep
from gpuselect._sweeps.order import Order
from gpuselect._sweeps.outcome import Outcome

# After this many seconds without a word, each side takes the other for gone.
SILENCE = 15.0


class Want(NamedTuple):
    """A submission asks for the GPUs of one more job."""

    # It has the job's request, and only the variables that travel.
    order: Order
    sweep: Sweep | None
    program: str
    # As `Claimant` has them.
    set_aside: frozenset[str] = frozenset()
    last_choice: frozenset[str] = frozenset()


class Assignment(NamedTuple):
    """The job to start on GPUs that were offered."""

    claim_id: str
    command: str | list[str]
    variables: dict[str, str]


class Follow(NamedTuple):
    # How much of the attempt's output has arrived.
    offset: int
    is_cancelled: bool
    reason: str | None


class Instructions(NamedTuple):
    # By the submission's name.
    assignments: Mapping[str, Assignment]
    wants: Mapping[str, Want]
    # By the claim's ID.
    follows: Mapping[str, Follow]
    # The attempts whose ends are in the journal, so that the host can delete them.
    collected: Sequence[str]


class Offer(NamedTuple):
    """GPUs that the host has granted, and keeps until the next instructions."""

    claim_id: str
    # As the journal's start of an attempt has them.
    details: dict[str, Any]


class Standing(NamedTuple):
    """How far the host has come with the request that has these words."""

    words: dict[str, Any]
    offer: Offer | None = None
    is_waiting: bool = False
    trouble: str | None = None
    # The exit status to give the job, if the trouble will not pass.
    refusal: int | None = None


class Progress(NamedTuple):
    output: bytes = b""
    # None if the command has not begun, or the host knows nothing of it.
    process: Process | None = None
    peak: int | None = None
    is_over: bool = True
    outcome: Outcome | None = None
    # Its length in seconds, once it is over. The news of that may come much later.
    ran: float | None = None


class News(NamedTuple):
    standings: Mapping[str, Standing]
    progress: Mapping[str, Progress]


async def send(connection: Comm, message: Instructions | News) -> None:
    await asyncio.wait_for(connection.write({"message": ToPickle(message)}), SILENCE)


async def receive(connection: Comm) -> Any:
    return (await asyncio.wait_for(connection.read(), SILENCE))["message"]
