"""What a waiter has to watch while it sleeps. This follows from the plan."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuselect._devices.gpu import Gpu
from gpuselect._records import ClaimRecord, Process, Waiter
from gpuselect._scheduling.gang import gangs_of
from gpuselect._scheduling.plan import Plan, Wait


class Watch(NamedTuple):
    """Only the front of the queue watches GPUs. It wakes the others when their turn comes."""

    place: int = 1
    is_front: bool = False
    # Those whose end could change the plan for this waiter.
    claims: Sequence[ClaimRecord] = ()
    waiters: Sequence[Waiter] = ()
    strangers: Sequence[Process] = ()
    # GPUs on which memory might be freed with no event to announce it.
    short_of_memory: Sequence[Gpu] = ()


def what_to_watch(plan: Plan, waiter: Waiter) -> Watch:
    verdict, snapshot = plan.verdicts[waiter.id], plan.snapshot
    if not isinstance(verdict, Wait):
        gangs = {each.record.id for each in gangs_of(waiter, snapshot.claims)}
        seated = [claim for claim in snapshot.claims if gangs.intersection(claim.outer)]
        launch = [each for each in snapshot.waiters if each.gang == waiter.gang]
        return Watch(claims=seated, waiters=[each for each in launch[:1] if each.id != waiter.id])
    availability, _ = plan.queue_of(waiter)
    ahead, watched = plan.ahead_of(waiter), availability.with_sharers(verdict.watched)
    # If the waiter just ahead is killed, it cannot wake anyone, so the next one notices.
    waiters = ahead[-1:] + (plan.starting() if watched else [])
    short = [
        availability.gpus[uuid]
        for uuid in (() if verdict.is_over_limit else verdict.watched)
        if uuid in availability.gpus
        and uuid not in availability.drains(waiter)
        and (waiter.requires.memory is not None or not availability.load(waiter, uuid).rivals)
    ]
    owners = (snapshot.owners.get(each.pid) for gpu in short for each in gpu.processes or ())
    return Watch(
        len(ahead) + 1,
        bool(watched or verdict.held_back),
        [each for each in (*snapshot.claims, *snapshot.drains) if watched.intersection(each.gpus)],
        waiters,
        [owner.process for owner in owners if owner and owner.process and not owner.claims],
        short,
    )
