"""Everything that a plan depends on, as it was at one moment."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._records import ClaimRecord, Moment, Process, RecentUse, Waiter
from gpuselect._settings import Limits, Settings


class Owner(NamedTuple):
    """What is known about a running process that the driver lists on a GPU."""

    process: Process | None = None
    # The IDs of the claims that it works under, outer ones included.
    claims: frozenset[str] = frozenset()
    uid: int | None = None
    # Whether it is a private MPS server, which works for all those claims and belongs to no job.
    is_mps_server: bool = False
    # The claims that it worked under, and that have ended.
    former: tuple[ClaimRecord, ...] = ()


class Snapshot(NamedTuple):
    machine: Machine
    claims: Sequence[ClaimRecord]
    # In the order of arrival.
    waiters: Sequence[Waiter]
    settings: Settings
    now: Moment
    # By PID. A process that the driver lists and /proc does not is left out.
    owners: Mapping[int, Owner] = {}
    # By user ID.
    recent_use: Mapping[int, RecentUse] = {}
    # GPUs on which a claim has just ended. A dead job's memory is freed later than its lock.
    settling: frozenset[str] = frozenset()
    # The drains that have begun or are to come.
    drains: Sequence[ClaimRecord] = ()
    # By user ID, if the site has rules for groups or users.
    limits: Mapping[int, Limits] = {}

    def limits_of(self, uid: int) -> Limits:
        return self.limits.get(uid, self.settings.limits)

    def gpus(self) -> dict[str, Gpu]:
        return {gpu.uuid: gpu for gpu in self.machine.gpus}


def outer_claim(inner: ClaimRecord | Waiter, claims: Sequence[ClaimRecord]) -> ClaimRecord | None:
    """The nearest of its outer claims that is still alive."""
    return next((claim for each in inner.outer for claim in claims if claim.id == each), None)


def claims_inside(outer: ClaimRecord | None, claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """The claims that compete for the GPUs of `outer` or, given None, for the whole machine."""
    return [
        claim
        for claim in claims
        if outer_claim(claim, claims) is outer and not (outer and claim.is_member)
    ]
