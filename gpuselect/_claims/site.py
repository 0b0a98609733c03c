"""The site: its claims folder, what that holds, and the snapshot and the plan made from it."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpuselect._base import clock, features, proc
from gpuselect._base.config import limits_of
from gpuselect._base.errors import NoSuchGpuError, UsageError
from gpuselect._base.records import ClaimRecord, Process, RecentUse, Unknown, Waiter
from gpuselect._base.settings import Settings
from gpuselect._claims.job_processes import Membership, find_owners, is_tagged, processes_of
from gpuselect._devices.backend import Backend, Machine, find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._scheduling.load import Snapshot, is_beyond_context, memory_used_by
from gpuselect._scheduling.plan import Plan, make_plan
from gpuselect._store import names
from gpuselect._store.folder import Folder, explain_failures, folder_path
from gpuselect._store.notes import read_recent_use
from gpuselect._store.scan import Contents, scan

# Reading the machine and the folder into a snapshot, and making the plan from it.


class Site(NamedTuple):
    """Where claims are made: the settings, the back end, and the claims folder of those two."""

    settings: Settings
    backend: Backend

    @classmethod
    def of(cls, settings: Settings, backend_name: str | None = None) -> "Site":
        return cls(settings, find_backend(backend_name, settings.machine))

    @property
    def path(self) -> str:
        return folder_path(self.settings, self.backend.subfolder)

    @contextlib.contextmanager
    def open(self, create: bool = False) -> Iterator[Folder]:
        """A failure of the folder inside the block becomes an error with a remedy."""
        with explain_failures(self.path), Folder(self.path, create) as folder:
            yield folder

    @contextlib.contextmanager
    def visit(self, machine: Machine | None = None) -> Iterator[tuple[Folder | None, Contents]]:
        """The claims folder and what it holds. There is no folder until someone has claimed.

        Without `machine`, the claims whose records are missing are not among those found.
        """
        with explain_failures(self.path), contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(Folder(self.path))
            except FileNotFoundError:
                folder = None
            yield folder, read_contents(folder, machine) if folder else Contents()

    def requests(self) -> list[ClaimRecord | Waiter]:
        """The live claims, paused or not, and then the waiters."""
        with self.visit() as (folder, contents):
            return [*contents.claims, *contents.paused, *read_waiters(folder, contents)]

    def find(self, typed_id: str) -> ClaimRecord | Waiter | None:
        return find_by_id(typed_id, self.requests())


def read_contents(folder: Folder, machine: Machine | None) -> Contents:
    """Scan the folder, and see what ended claims have left behind.

    GPUs that release 0.1 claimed under an alias get their own UUIDs.
    """
    contents = scan(folder, uuids_of(machine) if machine else ())
    if contents.ended or contents.former:
        is_real = machine is not None and machine.backend.is_real
        contents = with_leftovers(contents, machine.gpus if machine and is_real else None)
    uuids = {gpu._alias: gpu.uuid for gpu in machine.gpus if gpu._alias} if machine else {}
    if not uuids:
        return contents
    claims = (c._replace(gpus=tuple(uuids.get(u, u) for u in c.gpus)) for c in contents.claims)
    return contents._replace(claims=tuple(claims))


def uuids_of(machine: Machine) -> list[str]:
    return [gpu.uuid for gpu in machine.gpus if gpu.uuid]


def read_waiters(folder: Folder | None, contents: Contents) -> list[Waiter]:
    """The live waiters, in the order of arrival."""
    reader = features.waiters.QueueReader()
    if folder:
        reader.read(folder, contents)
    return reader.waiters(contents)


def take_snapshot(
    machine: Machine,
    settings: Settings,
    folder: Folder | None,
    contents: Contents,
    waiters: list[Waiter],
) -> Snapshot:
    now = clock.now()
    use: dict[int, RecentUse] = {}
    if folder and len({waiter.uid for waiter in waiters}) > 1:
        use = read_recent_use(folder, contents.recent_use_files)
        # A job that has only just ended may not have been counted yet.
        for claim in contents.ended:
            if claim.uid is not None and claim.id in contents.marked:
                use[claim.uid] = use.get(claim.uid, RecentUse()).with_claim(claim, claim.clock(now))
    owners = find_owners(
        machine.gpus, contents.claims, not machine.backend.is_real, contents.former
    )
    snapshot = Snapshot(machine, contents.claims, waiters, settings, now, owners, use)
    limits = {uid: limits_of(uid, settings.rules) for uid in {waiter.uid for waiter in waiters}}
    return snapshot._replace(drains=contents.drains, limits=limits)


def read_plan(
    machine: Machine, settings: Settings, folder: Folder | None, contents: Contents
) -> Plan:
    """The plan for those who are waiting now."""
    waiters = read_waiters(folder, contents)
    return make_plan(take_snapshot(machine, settings, folder, contents, waiters))


# Finding a claim or a waiter by the ID that a user typed.


def matching_id(typed: str, *groups: Collection[str]) -> str | None:
    """The one ID in these groups that begins with what the user typed."""
    prefix = typed.strip().lower()
    # A whole ID is looked up, since a command line may give thousands of them.
    if any(prefix in group for group in groups):
        return prefix
    found = {each for group in groups for each in group if prefix and each.startswith(prefix)}
    if len(found) > 1:
        some = ", ".join(sorted(found)[:5])
        raise UsageError(f"{typed!r} is the start of several IDs ({some})", "give more of it")
    return next(iter(found), None)


def find_by_id(typed: str, requests: Sequence[ClaimRecord | Waiter]) -> ClaimRecord | Waiter | None:
    """Of two with the same ID, the first is taken."""
    found = matching_id(typed, {each.id for each in requests})
    return next((each for each in requests if each.id == found), None)


def find_reservation(typed: str, claims: Sequence[ClaimRecord]) -> ClaimRecord:
    """The caller's own."""
    own = [c for c in claims if c.is_reservation and c.uid == os.geteuid()]
    try:
        found = find_by_id(typed, own) or find_by_id(typed, claims)
    except UsageError as error:
        raise NoSuchGpuError(error.cause, error.remedy) from None
    if isinstance(found, ClaimRecord) and found in own:
        return found
    problem = f"you have no reservation {typed!r}"
    if isinstance(found, ClaimRecord) and found.is_reservation:
        problem += f", because that one belongs to {features.wording.name_holder(found)}"
    elif found:
        problem += (
            f", because that is the ID of a claim held by {features.wording.name_holder(found)}"
        )
    raise NoSuchGpuError(problem, "see `gpuselect status` for live ones")


def refuse_if_not_own(request: ClaimRecord | Waiter, action: str) -> None:
    """Root may act on anyone's."""
    if os.geteuid() not in (0, request.uid):
        whose = "a request of" if isinstance(request, Waiter) else "held by"
        raise UsageError(
            f"{request.id} is {whose} {features.wording.name_holder(request)}",
            f"only they can {action} it, or root",
        )


# The processes that a claim leaves behind, and what they keep from other requests.
#
# If a claim's holder ends without releasing it, the claim goes on for as long as it has leftovers.
# A claim that was released or has expired is over. While its processes keep memory on its GPUs it
# is a former claim, and those GPUs are given to no exclusive request.

# For its first minute, a process that has spent this part of its time on a processor is busy.
_LONGEST_START_UP, _BUSY_PART = 60.0, 0.1


def with_leftovers(contents: Contents, gpus: Sequence[Gpu] | None) -> Contents:
    """Sort the ended claims by what they have left behind. None means that no GPU was read."""
    claims, ended = list(contents.claims), list[ClaimRecord]()
    for claim in contents.ended:
        goes_on = may_go_on(claim, claims) and leftovers_of(claim, gpus or (), contents.claims)
        (claims if goes_on else ended).append(claim)
    contents = contents._replace(claims=tuple(claims), ended=tuple(ended))
    if gpus is None:
        return contents
    former = [claim for claim in ended if keeps_memory(claim, gpus)]
    litter = list(contents.litter)
    for claim in contents.former:
        if keeps_memory(claim, gpus) or not _can_be_judged(claim, gpus):
            former.append(claim)
        else:
            litter.append(claim.id + names.FORMER)
    return contents._replace(former=tuple(former), litter=tuple(litter))


def may_go_on(claim: ClaimRecord, others: Sequence[ClaimRecord]) -> bool:
    """Not if another claim has taken its place."""
    if claim.process is None or isinstance(claim.holder, Unknown):
        return False
    rivals = (
        other
        for other in others
        if other.id not in (claim.id, *claim.outer) and claim.id not in other.outer
        if not set(other.gpus).isdisjoint(claim.gpus)
    )
    # The ranks of a launch may share a GPU without budgets.
    return all(
        (claim.budgets and other.budgets) or (claim.seat is not None and claim.outer == other.outer)
        for other in rivals
    )


def leftovers_of(
    claim: ClaimRecord, gpus: Sequence[Gpu], claims: Sequence[ClaimRecord]
) -> list[Process]:
    """Those on its GPUs or on their way there. An inner command is another job."""
    found = list(_on_its_gpus(claim, gpus))
    if claim.is_shell:
        found += _background_jobs(claim)
    elif claim.is_command and claim.gpus and not claim.is_submitted:
        found += filter(_is_starting_up, _background_jobs(claim))
    inner = Membership(c for c in claims if claim.id in c.outer and c.is_command)
    return [process for process in found if not inner.claims_of(process.pid)]


def keeps_memory(claim: ClaimRecord, gpus: Sequence[Gpu]) -> bool:
    """Whether a process of this ended claim has more than a context on one of its GPUs."""
    own = [gpu for gpu in gpus if gpu.uuid in claim.gpus]
    large = {
        each.pid for gpu in own for each in gpu.processes or () if is_beyond_context(each, claim)
    }
    owners = find_owners(own, (), described=False, former=[claim]) if large else {}
    return any(owners[pid].former for pid in large & owners.keys())


def _can_be_judged(claim: ClaimRecord, gpus: Sequence[Gpu]) -> bool:
    """A container may not show the claim's GPUs, or the processes on them."""
    own = [gpu for gpu in gpus if gpu.uuid in claim.gpus]
    pids = (each.pid for gpu in own for each in gpu.processes or ())
    return bool(own) and (proc.in_host_namespace() or all(map(proc.stat, pids)))


def _on_its_gpus(claim: ClaimRecord, gpus: Sequence[Gpu]) -> Iterator[Process]:
    own = [gpu for gpu in gpus if gpu.uuid in claim.gpus]
    owners = find_owners(own, [claim], described=False)
    for each in (each for gpu in own for each in gpu.processes or () if is_beyond_context(each)):
        if (owner := owners.get(each.pid)) and owner.process and claim.id in owner.claims:
            yield owner.process
    if any(memory_used_by(claim.id, gpu, owners) is None for gpu in own):
        # The driver does not say whose memory is whose, as in some containers.
        yield from (each for each in processes_of(claim) if proc.has_loaded_cuda(each.pid))


def _is_starting_up(process: Process) -> bool:
    """A trainer that a launcher has left is busy with its imports. An idle helper is not."""
    found, ticks = proc.stat(process.pid), os.sysconf("SC_CLK_TCK")
    age = clock.now().uptime - process.start / ticks
    if found is None or age > _LONGEST_START_UP:
        return False
    is_busy = (found.user_ticks + found.system_ticks) / ticks > _BUSY_PART * age
    # These states are running, and waiting for a disk or a file server.
    return is_busy or found.state in "RD"


def _background_jobs(claim: ClaimRecord) -> list[Process]:
    """They count from their start, since a program takes seconds to reach the GPU."""
    pids = [pid for pid in proc.all_pids() if is_tagged(pid, claim.id)]
    tagged = [each for each in processes_of(claim, among=pids) if each != claim.process]
    daemons = {each.pid for each in tagged if proc.is_daemon(each.pid)}
    return [each for each in tagged if proc.session(each.pid) not in daemons]
