"""Who asks for a claim, and what they get."""

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._records import (
    ClaimRecord,
    Command,
    Pool,
    Process,
    PythonCode,
    RankId,
    Reservation,
    Shell,
    Sweep,
)
from gpuselect._store.claim_files import ClaimFiles

if TYPE_CHECKING:
    from gpuselect._scheduling.gang import GangClaim, LocalRanks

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
    identity = import_module("gpuselect._ranks.identity")
    layout = None if is_alone else identity.Layout()
    return cast(Claimant, identity.identify(holder_type, process, environment, layout))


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
