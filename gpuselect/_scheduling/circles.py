"""Finding the waiters that wait for each other in a circle, and so would wait for ever."""

from gpuselect._records import ClaimRecord, PythonCode, Waiter
from gpuselect._scheduling import limits, queue
from gpuselect._scheduling.plan import Plan, Wait


def circle_of_waits(plan: Plan) -> list[Waiter]:
    """Waiters that each hold GPUs, and can start only when one of them gives some up."""
    circle: list[Waiter] = []
    for availability, order in plan.queues:
        stuck = {
            waiter.id: (waiter, held)
            for waiter in order
            if isinstance(plan.verdicts[waiter.id], Wait)
            and (held := queue.claims_held_by(waiter, availability))
        }
        # A waiter that can start beside the stuck ones' claims is not stuck, and will end its own.
        while free := [each for each, _ in stuck.values() if _can_go(each, stuck, plan)]:
            for waiter in free:
                del stuck[waiter.id]
        processes = {waiter.process for waiter, _ in stuck.values()}
        # The threads and tasks of one process often just take turns on its GPUs. A claim that is
        # only planned does not show what will hold it, so it is left out.
        take_turns = len(processes) == 1 and all(
            isinstance(claim.holder, PythonCode) or claim.id in plan.verdicts
            for _, held in stuck.values()
            for claim in held
        )
        circle += [] if take_turns else [waiter for waiter, _ in stuck.values()]
    return circle


def _can_go(waiter: Waiter, stuck: dict[str, tuple[Waiter, list[ClaimRecord]]], plan: Plan) -> bool:
    availability, order = plan.queue_of(waiter)
    held = [claim for _, claims in stuck.values() for claim in claims]
    if limits.is_over_limit(waiter, availability, beside=held):
        return False
    # The GPUs that it needs may also be held back for an earlier waiter that is stuck.
    held_ids, left = {claim.id for claim in held}, set(waiter.requires.gpus)
    for earlier in order[: order.index(waiter)]:
        wait = plan.verdicts[earlier.id]
        if isinstance(wait, Wait) and not availability.can_start_beside(earlier, held_ids):
            left.difference_update(wait.held_back)
    fitting = sum(availability.fits_beside(waiter, uuid, held_ids) for uuid in left)
    return fitting >= waiter.requires.gpu_count or not availability.usable(waiter)
