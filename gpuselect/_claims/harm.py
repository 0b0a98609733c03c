"""Noticing that a job takes what another claim holds: its GPU, or memory out of its budget."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from gpuselect._base import proc
from gpuselect._base.config import refreshed
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.records import ClaimRecord, Gang, Process, Reservation, Shell
from gpuselect._base.settings import Settings
from gpuselect._base.units import MIB, format_size
from gpuselect._claims.job_processes import KnownOwners, Membership, find_owners, has_prompt_in
from gpuselect._claims.peak import BUDGET_SLACK, Excess
from gpuselect._claims.wording import name_holders
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu, GpuProcess, short_name
from gpuselect._scheduling.load import (
    BARE_CONTEXT,
    Owner,
    claims_inside,
    is_beyond_context,
    memory_used_by,
    outer_claim,
    with_reserved_use,
)
from gpuselect._store.folder import Folder
from gpuselect._store.scan import scan

_SECONDS_BETWEEN_LOOKS = 0.15
# While a job stays over its budget and no memory changes hands, only a new claim can matter.
_SECONDS_BETWEEN_SCANS = 1.0
END_REASONS = {"trespass": "used another claim's GPU", "budget": "over budget"}


class Harm(NamedTuple):
    kind: Literal["trespass", "budget"]
    cause: str
    remedy: str
    # Those that do it. A rank that MPI has spawned is in no claim, so it has to be named.
    processes: Sequence[Process]

    def ending_message(self) -> str:
        return f"this job is being ended, because {self.cause}; {self.remedy}"


class UseElsewhere(NamedTuple):
    gpu: Gpu
    # The bytes that each of the job's processes holds there.
    sizes: dict[Process, int]

    def total(self) -> int:
        return sum(self.sizes.values())


class Guard:
    """Follows one claim. `gpus` are readings of the whole machine from when that began.

    `end` is called at most once, to end the job. Work that somebody is typing into is only told.
    """

    def __init__(
        self,
        claim: ClaimRecord,
        gpus: Sequence[Gpu],
        backend: Backend,
        folder: Folder,
        settings: Settings,
        tell: Callable[[str], None],
        end: Callable[[Harm], None] | None,
    ) -> None:
        self.other_gpus = OtherGpus(claim, gpus, backend)
        self._claim = claim
        self._mask = backend.mask_names[0]
        self._folder = folder
        self._settings = settings
        self._tell = tell
        self._end = end
        # By UUID and PID, the memory that was taken while it harmed nobody.
        self._harmless = {
            (gpu.uuid, each.pid): each.memory or 0 for gpu in gpus for each in gpu.processes or ()
        }
        self._told: set[str] = set()
        self._has_ended = False
        self._next_look = self._next_scan = 0.0
        self._free_at_scan: int | None = None

    def look(self, excess: Excess | None) -> None:
        """Call it after each look at the claim's own GPUs."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
        self.other_gpus.look()
        with contextlib.suppress(OSError, ImportError):
            if not self._has_ended and (harm := self._trespass() or self._overspending(excess)):
                self._act_on(harm)

    def _act_on(self, harm: Harm) -> None:
        is_reserved = self._claim.is_reservation
        if self._end and not (is_reserved or has_prompt_in(self._claim, harm.processes)):
            self._has_ended = True
            self._end(harm)
        elif harm.kind not in self._told:
            self._told.add(harm.kind)
            self._tell(f"this job harms another, because {harm.cause}; {harm.remedy}")

    def _trespass(self) -> Harm | None:
        uses = self.other_gpus.uses.values()
        sizes = {(use.gpu.uuid, p.pid): size for use in uses for p, size in use.sizes.items()}
        self._harmless = {key: min(size, self._harmless.get(key, 0)) for key, size in sizes.items()}
        for use in uses:
            own = {key: size for key, size in sizes.items() if key[0] == use.gpu.uuid}
            if sum(size - self._harmless[key] for key, size in own.items()) > BARE_CONTEXT:
                harm = self._judge(use)
                self._harmless |= own
                if harm:
                    return harm
        return None

    def _judge(self, use: UseElsewhere) -> Harm | None:
        """Whether this use, which has grown, is on a GPU that only other jobs have claimed."""
        claim, contents = self._claim, scan(self._folder)
        here = [each for each in contents.claims if use.gpu.uuid in each.gpus]
        own = {claim.id, *claim.outer}
        own |= {c.id for c in here if c.is_reservation and c.uid == claim.uid}
        if not here or any(each.id in own for each in here):
            return None
        # A process may have, or have had, a claim there. An inner command answers for itself.
        excusing = {each.id for each in (*here, *contents.former) if use.gpu.uuid in each.gpus}
        excusing |= {
            each.id for each in contents.claims if claim.id in each.outer and each.is_command
        }
        membership = Membership([*contents.claims, *contents.former])
        sizes = {p: n for p, n in use.sizes.items() if not excusing & membership.claims_of(p.pid)}
        if sum(sizes.values()) <= BARE_CONTEXT:
            return None
        largest = max(sizes, key=sizes.__getitem__)
        holders = name_holders([each for each in here if not each.is_gang] or here)
        return Harm(
            "trespass",
            f"process {largest.pid} took {format_size(sum(sizes.values()))} on GPU "
            f"{short_name(use.gpu)}, which is claimed by {holders}",
            f"use only the claimed device, and leave {self._mask} as gpuselect set it; start "
            "subprocesses and pools inside the claim, and make that claim on the main thread",
            list(sizes),
        )

    def _overspending(self, excess: Excess | None) -> Harm | None:
        """Whether the GPU's free memory no longer covers what the other budgets still promise."""
        if excess is None:
            return None
        claim, gpu, now = self._claim, excess.gpu, time.monotonic()
        is_as_before = gpu.memory_free == self._free_at_scan and now < self._next_scan
        if gpu.memory_free is None or is_as_before:
            return None
        self._free_at_scan, self._next_scan = gpu.memory_free, now + _SECONDS_BETWEEN_SCANS
        if refreshed(self._settings).limits.over_budget == "warn":
            return None
        claims = [each.as_share() for each in scan(self._folder).claims if gpu.uuid in each.gpus]
        if (total := excess_of_process(excess, claim, claims)) is None:
            return None
        owners, unused = find_owners([gpu], claims, described=False), {}
        for other in _neighbours(claim, claims):
            used = memory_used_by(other.id, gpu, with_reserved_use(other, owners))
            # Where the driver does not show a neighbour's use, it may have all its budget already.
            if used is not None and (left := (other.budget(gpu.uuid) or 0) - used) > 0:
                unused[other] = left
        if sum(unused.values()) <= gpu.memory_free:
            return None

        return Harm(
            "budget",
            f"its use of {format_size(total.used)} on GPU {short_name(gpu)} is over its budget of "
            f"{format_size(total.budget)} and takes from that of {name_holders(list(unused))}",
            "ask for a larger budget, or use less",
            [each.process for each in owners.values() if each.process and claim.id in each.claims],
        )


def excess_of_process(
    excess: Excess, claim: ClaimRecord, claims: Iterable[ClaimRecord]
) -> Excess | None:
    """The driver counts memory by process, so the claims of one program's threads add up."""
    if not claim.is_python:
        return excess
    uuid = excess.gpu.uuid
    own = {c.id: c for c in (*claims, claim) if c.process == claim.process and uuid in c.gpus}
    budgets = [each.budget(uuid) for each in own.values() if own.keys().isdisjoint(each.outer)]
    total = sum(filter(None, budgets))
    is_within = None in budgets or excess.used <= total + BUDGET_SLACK
    return None if is_within else excess._replace(budget=total)


def _neighbours(claim: ClaimRecord, claims: Sequence[ClaimRecord]) -> list[ClaimRecord]:
    """Its rivals, and those of the claims around it that nobody ends for their budgets."""
    outer = outer_claim(claim, claims)
    beside = [
        each
        for each in claims_inside(outer, claims)
        if each.id != claim.id and not (each.process and each.process == claim.process)
    ]
    is_unguarded = outer and isinstance(outer.holder, Gang | Reservation | Shell)
    return beside + (_neighbours(outer, claims) if outer and is_unguarded else [])


# What a job's processes hold on the GPUs that it has not claimed.

# Every job on the machine looks at every GPU. So it lists a GPU's processes only when the free
# memory there has changed by half a context, or after this many seconds for each process.
_NOTABLE_CHANGE = 256 * MIB
_LONGEST_PAUSE_EACH = 1.0
# Open MPI and MPICH set these in the ranks that MPI_Comm_spawn starts.
_SPAWN_VARIABLES = ("OMPI_PARENT_PORT", "PMI_SPAWNED")
_MPI_LAUNCHERS = ("mpirun", "mpiexec", "prterun", "prted", "orterun", "orted", "hydra_pmi_proxy")


class OtherGpus:
    """`gpus` are readings of the whole machine."""

    def __init__(self, claim: ClaimRecord, gpus: Sequence[Gpu], backend: Backend) -> None:
        # By UUID, the GPUs on which the job holds memory now.
        self.uses: dict[str, UseElsewhere] = {}
        self._claim = claim
        self._backend = backend
        self._gpus = {
            gpu.uuid: gpu
            for gpu in gpus
            if gpu.uuid not in claim.gpus and gpu.processes is not None and not gpu.fault
        }
        self._owners = {uuid: KnownOwners(claim) for uuid in self._gpus}
        self._next_listing = dict.fromkeys(self._gpus, 0.0)

    def look(self) -> None:
        for uuid, gpu in self._gpus.items():
            with contextlib.suppress(GpuSelectError, OSError):
                if time.monotonic() >= self._next_listing[uuid] or self._has_changed(gpu):
                    self._list(self._backend.read_again(gpu))

    def _has_changed(self, gpu: Gpu) -> bool:
        free = self._backend.free_memory(gpu)
        return abs((free or 0) - (gpu.memory_free or 0)) >= _NOTABLE_CHANGE

    def _list(self, gpu: Gpu) -> None:
        uuid, listed = gpu.uuid, gpu.processes or ()
        self._gpus[uuid] = gpu
        self._next_listing[uuid] = time.monotonic() + _LONGEST_PAUSE_EACH * (1 + len(listed))
        owners = self._owners[uuid].find([gpu])
        sizes = {
            owner.process: each.memory
            for each in listed
            if each.memory and not each.graphics and (owner := owners.get(each.pid))
            if owner.process and self._is_the_jobs(owner.process, owner)
        }
        # Other threads read it, so it is replaced and never changed.
        others = {each: use for each, use in self.uses.items() if each != uuid}
        self.uses = others | ({uuid: UseElsewhere(gpu, sizes)} if sizes else {})

    def _is_the_jobs(self, process: Process, owner: Owner) -> bool:
        claim = self._claim
        if owner.is_mps_server:
            return False
        if claim.id not in owner.claims:
            # The first rank answers for those that its launch has spawned.
            is_first = not claim.seat and owner.uid == claim.uid
            return bool(is_first and claim.process and _is_spawned_beside(process, claim.process))
        # A program's child from before the claim may have nothing to do with it.
        is_older = claim.began and proc.started_before(process.start, claim.began.uptime)
        return process == claim.process or not is_older


@functools.lru_cache(maxsize=1024)
def _is_spawned_beside(process: Process, rank: Process) -> bool:
    """A spawned rank gets its launcher's environment, so only that launcher ties it to the job."""
    if proc.environment(process.pid).keys().isdisjoint(_SPAWN_VARIABLES):
        return False
    above = set(proc.lineage(rank.pid))
    common = next((each for each in proc.lineage(process.pid) if each in above), None)
    return bool(common and (proc.program_name(common.pid) or "").startswith(_MPI_LAUNCHERS))


# Processes that compute on a GPU without a claim on it.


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
        return None if self.uid is None else proc.user_name(self.uid)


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
    program = proc.program_name(process.pid)
    return Stranger(gpu, process.pid, process.memory, owner.uid, program, innermost)
