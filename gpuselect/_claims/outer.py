"""Finding the claim that a new claim lies inside."""

import os
from collections.abc import Iterator, Sequence

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._devices.gpu import Gpu
from gpuselect._records import ClaimRecord, Command, Member, PythonCode, Shell


def find_outer(
    claimant: Claimant,
    reservation_id: str | None,
    claims: Sequence[ClaimRecord],
    fence: Sequence[Gpu] = (),
) -> ClaimRecord | None:
    """`fence` is the GPUs that the claimant can see."""
    if not claims and reservation_id is None:
        return None
    # A claim whose record was deleted has no known owner, but its own job still knows its ID.
    own = {claim.id: claim for claim in claims if claim.uid in (os.geteuid(), None)}
    if reservation_id is None and claimant.inside in own:
        return own[claimant.inside]
    around = list(_of_ancestors(claimant, claims))
    named = (claimant.inside, claimant.environment.get(CLAIM_VARIABLE))
    around += [own[each] for each in named if each in own]
    around = [claim for claim in around if not _is_another_tasks(claim, claimant)]
    around = _without_unrelated_tasks(around, claimant, fence)
    if reservation_id is not None:
        from gpuselect._claims.lookup import find_reservation

        reservation = find_reservation(reservation_id, claims)
        around = [claim for claim in around if reservation.id in claim.outer] + [reservation]
    enclosing = {each for claim in around for each in claim.outer}
    return next((claim for claim in around if claim.id not in enclosing), None)


def claims_of_ancestors(claimant: Claimant, claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """This user's claims that are held by processes above the claimant."""
    own = [claim for claim in claims if claim.uid == os.geteuid()]
    ancestors = list(_processes.lineage(claimant.process.pid))[1:] if own else []
    return [claim for claim in own if claim.process in ancestors]


def _is_another_tasks(claim: ClaimRecord, claimant: Claimant) -> bool:
    """The asyncio tasks of one process compete, although they share its thread and environment."""
    holder = claim.holder
    is_tasks = isinstance(holder, PythonCode) and holder.in_task
    return is_tasks and claim.process == claimant.process and claim.id != claimant.inside


def _without_unrelated_tasks(
    around: list[ClaimRecord], claimant: Claimant, fence: Sequence[Gpu]
) -> list[ClaimRecord]:
    """Nothing records which of a parent's tasks started this process, but its mask can tell.

    Where it does not, none of those tasks' claims is taken for the outer one.
    """
    of_tasks = [
        claim
        for claim in around
        if isinstance(claim.holder, PythonCode)
        and claim.holder.in_task
        and claim.process != claimant.process
    ]
    enclosing = {each for claim in of_tasks for each in claim.outer}
    rivals = {claim.id: claim for claim in of_tasks if claim.id not in enclosing}
    if len(rivals) < 2:
        return around
    seen = {gpu.uuid for gpu in fence}
    return [each for each in around if each not in of_tasks or (seen and seen <= set(each.gpus))]


def _of_ancestors(claimant: Claimant, claims: Sequence[ClaimRecord]) -> Iterator[ClaimRecord]:
    """The claims of the claimant's process and those above it, nearest and latest first."""
    threads = {
        claim.id: claim.holder.thread if isinstance(claim.holder, PythonCode | Member) else None
        for claim in claims
        if isinstance(claim.holder, PythonCode | Member | Command | Shell)
    }
    child = None
    for ancestor in _processes.lineage(claimant.process.pid) if threads else ():
        held = [each for each in claims[::-1] if each.id in threads and each.process == ancestor]
        held = list(filter(_is_genuine, held))
        # A thread's claim covers only the processes that the thread itself started.
        for claim in held:
            if (thread := threads[claim.id]) and child in _processes.children(ancestor.pid, thread):
                yield claim
        yield from (claim for claim in held if threads[claim.id] is None)
        child = ancestor.pid


def _is_genuine(claim: ClaimRecord) -> bool:
    """Whether this user, root or the owner of the process that it names wrote the record.

    Anyone can write a record that names PID 1, which must not become everyone's outer claim.
    """
    owner = claim.process and _processes.owner(claim.process.pid)
    return claim.uid in (0, os.geteuid(), owner)
