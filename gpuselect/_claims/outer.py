"""Finding the claim that a new claim lies inside."""

import os
from collections.abc import Iterator, Sequence

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.usage import CLAIM_VARIABLE
from gpuselect._errors import NoSuchGpuError
from gpuselect._store.record import Record


def find_outer(
    claimant: Claimant, reservation: str | None, claims: Sequence[Record]
) -> Record | None:
    if not claims and reservation is None:
        return None
    own = {claim.id: claim for claim in claims if claim.uid == os.geteuid()}
    if reservation is None and claimant.inside in own:
        return own[claimant.inside]
    around = list(_of_ancestors(claimant, claims))
    named = (claimant.inside, claimant.environment.get(CLAIM_VARIABLE))
    around += [own[each] for each in named if each in own]
    if reservation is not None:
        if reservation not in own or own[reservation].kind != "reservation":
            raise NoSuchGpuError(
                f"you have no reservation {reservation!r}; see `gpuselect status` for live ones"
            )
        around = [claim for claim in around if reservation in claim.outer] + [own[reservation]]
    enclosing = {each for claim in around for each in claim.outer}
    return next((claim for claim in around if claim.id not in enclosing), None)


def _of_ancestors(claimant: Claimant, claims: Sequence[Record]) -> Iterator[Record]:
    """The claims of the processes above the claimant, nearest and latest first."""
    lasting = [claim for claim in reversed(claims) if claim.kind not in ("gang", "pool", "unknown")]
    child = None
    for ancestor in _processes.lineage(claimant.process.pid) if lasting else ():
        held = [claim for claim in lasting if claim.process == ancestor and _is_genuine(claim)]
        # A thread's claim covers only what that thread started.
        yield from (
            claim
            for claim in held
            if claim.thread is not None and child in _processes.children(ancestor.pid, claim.thread)
        )
        yield from (claim for claim in held if claim.thread is None)
        child = ancestor.pid


def _is_genuine(claim: Record) -> bool:
    """Anyone can write a record that names PID 1, and must not become everyone's outer claim."""
    owner = claim.process and _processes.owner(claim.process.pid)
    return claim.uid in (0, os.geteuid(), owner)
