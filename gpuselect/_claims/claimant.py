"""Who asks for a claim, and what they get."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuselect._base import features, proc
from gpuselect._base.config import CLAIM_VARIABLE
from gpuselect._base.records import (
    ClaimRecord,
    Command,
    Member,
    Pool,
    Process,
    PythonCode,
    RankId,
    Reservation,
    Shell,
    Sweep,
)
from gpuselect._base.units import size_in_bytes
from gpuselect._claims.site import find_reservation
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import Gpu, capacity
from gpuselect._scheduling.request import Request
from gpuselect._store.claim_files import ClaimFiles

if TYPE_CHECKING:
    from gpuselect._scheduling.rank_map import GangClaim, LocalRanks

# Every launcher gives its ranks their local number in a variable with such a name.
RANK_VARIABLE = re.compile(r"LOCAL_?(RANK|ID)")

HolderType = type[PythonCode | Command | Shell | Pool | Reservation]


class Claimant(NamedTuple):
    holder_type: HolderType
    # The claim lasts as long as this process, unless it is a reservation.
    process: Process
    environment: Mapping[str, str]
    # The ID to give the request, if the caller has one for it already.
    id: str | None = None
    # Gives the GPUs that CUDA shows the process, or None while its mask still decides that.
    runtime_gpus: Callable[[Machine], list[Gpu] | None] | None = None
    thread: int | None = None
    in_task: bool = False
    # The ID of its outer claim, if it knows one.
    inside: str | None = None
    # Whether a launcher started it. Its node's only rank has no `rank`.
    is_rank: bool = False
    rank: RankId | None = None
    # The ranks or workers that it claims together with.
    ranks: "LocalRanks | None" = None
    # Whether a request for just what the outer claim has makes it a member of that claim.
    may_join: bool = False
    # Whether it shares a claim of its parent, or of another rank, if it asks for the same again.
    may_repeat: bool = False
    # Whether its launcher has all ranks run one script, in which they claim the same GPUs.
    reruns_script: bool = False
    # Whether it may claim although CUDA shows it GPUs that may be other people's.
    allow_late: bool = True
    # Names the workers that keep their claims until every one of them has been served.
    team: str | None = None
    # The IDs of the claims that only the waiting thread would end.
    lasting: frozenset[str] = frozenset()
    # A claim that ends as this one begins.
    replaces: ClaimRecord | None = None
    # A paused claim that is to get its GPUs back.
    resumes: ClaimRecord | None = None
    # For a reservation, its length in seconds.
    duration: float | None = None
    sweep: Sweep | None = None
    is_submitted: bool = False
    # The group whose MPS servers its job will join, if that group has other jobs.
    mps_group: str | None = None
    # By UUID, the GPUs that it keeps off while enough others suit it, and those that it takes last.
    set_aside: frozenset[str] = frozenset()
    last_choice: frozenset[str] = frozenset()
    # Whether it will start the claim's process after the grant, and then name it in the record.
    starts_process: bool = False
    # Whether its job can be ended and queued again, where it cannot be paused.
    may_requeue: bool = False
    # The name of the program that it will run, if that is not the one it is running now.
    program: str | None = None


def find_claimant(
    holder_type: HolderType, process: Process, environment: Mapping[str, str], is_alone: bool
) -> Claimant:
    """Who is asking. Unless `is_alone`, a rank claims together with the other ranks on its node."""
    if not RANK_VARIABLE.search(" ".join(environment)):
        return Claimant(holder_type, process, environment)
    layout = None if is_alone else features.rank_map.Layout()
    return features.launchers.identify(holder_type, process, environment, layout)


class Grant(NamedTuple):
    files: ClaimFiles
    machine: Machine
    gpus: list[Gpu]
    # The GPUs that the claimant could see before, and the environment that showed it those.
    fence: list[Gpu]
    environment: Mapping[str, str]
    outer: ClaimRecord | None = None
    gang: "GangClaim | None" = None

    @property
    def record(self) -> ClaimRecord:
        return self.files.record


# Finding the claim that a new claim lies inside.


def find_outer(
    claimant: Claimant,
    reservation_id: str | None,
    claims: Sequence[ClaimRecord],
    fence: Sequence[Gpu] = (),
) -> ClaimRecord | None:
    """`fence` is the GPUs that the claimant can see."""
    if claimant.is_submitted and reservation_id and not _is_live(reservation_id, claims):
        # A sweep that outlasts its reservation goes on in the machine's queue.
        reservation_id = None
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
        reservation = find_reservation(reservation_id, claims)
        around = [claim for claim in around if reservation.id in claim.outer] + [reservation]
    enclosing = {each for claim in around for each in claim.outer}
    return next((claim for claim in around if claim.id not in enclosing), None)


def _is_live(typed_id: str, claims: Sequence[ClaimRecord]) -> bool:
    return any(claim.id.startswith(typed_id.strip().lower()) for claim in claims)


def claims_of_ancestors(claimant: Claimant, claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """This user's claims that are held by processes above the claimant."""
    own = [claim for claim in claims if claim.uid == os.geteuid()]
    ancestors = list(proc.lineage(claimant.process.pid))[1:] if own else []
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
    for ancestor in proc.lineage(claimant.process.pid) if threads else ():
        held = [each for each in claims[::-1] if each.id in threads and each.process == ancestor]
        held = list(filter(_is_genuine, held))
        # A thread's claim covers only the processes that the thread itself started.
        for claim in held:
            if (thread := threads[claim.id]) and child in proc.children(ancestor.pid, thread):
                yield claim
        yield from (claim for claim in held if threads[claim.id] is None)
        child = ancestor.pid


def _is_genuine(claim: ClaimRecord) -> bool:
    """Whether this user, root or the owner of the process that it names wrote the record.

    Anyone can write a record that names PID 1, which must not become everyone's outer claim.
    """
    owner = claim.process and proc.owner(claim.process.pid)
    return claim.uid in (0, os.geteuid(), owner)


# Finding the claim that a child or a rank repeats. It shares that one instead of waiting.


def repeated_claim(
    request: Request,
    claimant: Claimant,
    outer: ClaimRecord | None,
    fence: Sequence[Gpu],
    claims: Sequence[ClaimRecord],
) -> ClaimRecord | None:
    """A spawned worker imports its parent's script again, and with it the parent's claim."""
    if outer:
        return outer if _asks_for_all_of(outer, request, claimant, fence) else None
    # Lightning's ranks reach their script's next claim one by one, and the parent may come last.
    for claim in claims:
        if _is_of_same_launch(claim, claimant) and _asks_for_all_of(
            claim, request, claimant, fence
        ):
            has_no_choice = claim.budgets is None and len(fence) == len(claim.gpus)
            if claimant.reruns_script or has_no_choice:
                return claim
    return None


def _asks_for_all_of(
    claim: ClaimRecord, request: Request, claimant: Claimant, fence: Sequence[Gpu]
) -> bool:
    if not isinstance(claim.holder, PythonCode | Member) or claim.process == claimant.process:
        return False
    gpus = [gpu for gpu in fence if gpu.uuid in claim.gpus]
    if not (request.gpu_count or 1) == len(gpus) == len(claim.gpus):
        return False
    memory = request.memory
    return memory is None or all(
        size_in_bytes(memory, capacity(gpu) or 0) >= (claim.budget(gpu.uuid) or float("inf"))
        for gpu in gpus
    )


def _is_of_same_launch(claim: ClaimRecord, claimant: Claimant) -> bool:
    if claim.rank is None or claim.seat is not None or claim.process is None:
        return False
    if claimant.rank:
        return claim.rank.launch == claimant.rank.launch and not claim.rank.is_same(claimant.rank)
    return claim.process.pid in proc.children(claimant.process.pid)
