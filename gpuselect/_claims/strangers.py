"""Processes that compute on a GPU without a claim on it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.job_processes import find_owners
from gpuselect._devices.gpu import Gpu, GpuProcess, short_name
from gpuselect._records import ClaimRecord, Gang, Reservation
from gpuselect._scheduling.load import is_beyond_context
from gpuselect._scheduling.snapshot import Owner
from gpuselect._store.folder import Folder
from gpuselect._store.scan import scan


class Stranger(NamedTuple):
    """A process that computes on a GPU with no claim on it."""

    gpu: Gpu
    pid: int
    memory: int | None
    uid: int | None = None
    program: str | None = None
    # Its claim, if it has one on other GPUs.
    claim: ClaimRecord | None = None

    def user(self) -> str | None:
        return None if self.uid is None else _processes.user_name(self.uid)


def find_strangers(
    gpus: Sequence[Gpu], claims: Sequence[ClaimRecord], owners: Mapping[int, Owner]
) -> Iterator[Stranger]:
    for gpu in gpus:
        here = [claim for claim in claims if gpu.uuid in claim.gpus]
        for process in gpu.processes or ():
            owner = owners.get(process.pid)
            is_astray = is_beyond_context(process) and _is_off_its_seat(owner, gpu, claims)
            if is_astray or not (process.graphics or _is_covered(owner, here)):
                yield _stranger(gpu, process, owner, claims)


def stranger_notice(
    folder: Folder, claim: ClaimRecord, gpus: Sequence[Gpu], pids: Collection[int]
) -> str | None:
    """What to tell the holder of an exclusive claim, if one of these processes is a stranger."""
    claims = scan(folder).claims
    around = (each.holder for each in claims if each.id in claim.outer)
    # The outermost claim of a job speaks for all of them.
    if not all(isinstance(holder, Gang | Reservation) for holder in around):
        return None
    for each in find_strangers(gpus, claims, find_owners(gpus, claims, described=False)):
        # The wrapper's table tells of a rank on its sibling's GPU.
        is_sibling = each.claim and claim.seat is not None and claim.outer[0] in each.claim.outer
        if each.pid in pids and each.uid is not None and not is_sibling:
            return (
                f"process {each.pid} of {each.user()} ({each.program}) has started to compute on "
                f"GPU {short_name(each.gpu)} without a claim on it, so this job may slow down or "
                "run out of memory; ask them to use gpuselect"
            )
    return None


def _is_covered(owner: Owner | None, claims_on_gpu: Sequence[ClaimRecord]) -> bool:
    if owner is None:
        # The PID means nothing here, so the process may well be the holder's own.
        return bool(claims_on_gpu)
    # Another user's environment cannot be read, so their reservation covers all that they run.
    return any(
        claim.id in owner.claims or (claim.is_reservation and claim.uid == owner.uid)
        for claim in claims_on_gpu
    )


def _is_off_its_seat(owner: Owner | None, gpu: Gpu, claims: Sequence[ClaimRecord]) -> bool:
    """A launch's claim covers all its ranks' GPUs, but each rank has been given only its own."""
    if owner is None or owner.is_mps_server:
        return False
    seats = [each for each in claims if each.id in owner.claims and each.seat is not None]
    return bool(seats) and all(gpu.uuid not in each.gpus for each in seats)


def _stranger(
    gpu: Gpu, process: GpuProcess, owner: Owner | None, claims: Sequence[ClaimRecord]
) -> Stranger:
    if owner is None or owner.uid is None:
        return Stranger(gpu, process.pid, process.memory)
    own = (claim for claim in claims if claim.id in owner.claims)
    innermost = max(own, key=lambda claim: len(claim.outer), default=None)
    program = _processes.program_name(process.pid)
    return Stranger(gpu, process.pid, process.memory, owner.uid, program, innermost)
