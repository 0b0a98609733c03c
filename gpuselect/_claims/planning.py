"""Reading the machine and the folder into a snapshot, and making the plan from it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from gpuselect._claims.claimant import Claimant
from gpuselect._claims.job_processes import find_owners
from gpuselect._claims.lookup import find_by_id
from gpuselect._claims.matching import Match, match_request
from gpuselect._claims.outer import claims_of_ancestors
from gpuselect._config import limits_of
from gpuselect._devices.backend import Backend, find_backend
from gpuselect._devices.gpu import Machine
from gpuselect._devices.watchdog import timeout_for_a_look
from gpuselect._records import ClaimRecord, RecentUse, Waiter
from gpuselect._scheduling.plan import Follow, Plan, Start, Wait, make_plan
from gpuselect._scheduling.request import Request
from gpuselect._scheduling.requirements import refuse_long_time
from gpuselect._scheduling.snapshot import Snapshot
from gpuselect._settings import Settings
from gpuselect._store import clock, recent_use
from gpuselect._store.folder import Folder, explain_failures, folder_path
from gpuselect._store.scan import Contents, scan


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
        from gpuselect._claims.leftovers import with_leftovers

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
    from gpuselect._store.waiters import QueueReader

    reader = QueueReader()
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
        use = recent_use.read(folder, contents.recent_use_files)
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


def completed(match: Match, claimant: Claimant, contents: Contents) -> Waiter:
    """The waiter, with the details that are slow to read and that only the plan needs."""
    waiter, ranks = match.waiter, match.ranks
    if ranks and ranks.read_bindings:
        rank_cpus = tuple(filter(None, ranks.read_bindings()))
        waiter = waiter._replace(prefers=waiter.prefers._replace(rank_cpus=rank_cpus))
    above = claims_of_ancestors(claimant, contents.claims) if contents.queue else []
    return waiter._replace(ancestor_claims=tuple(c.id for c in above if c.id not in waiter.outer))


class Preview(NamedTuple):
    """What would happen to a request if it were made now."""

    match: Match
    plan: Plan
    waiter: Waiter

    @property
    def verdict(self) -> Start | Wait:
        verdict = self.plan.verdicts[self.waiter.id]
        assert not isinstance(verdict, Follow)
        return verdict


def preview(request: Request, claimant: Claimant, settings: Settings) -> Preview:
    """Plan a request without claiming or creating anything."""
    site = Site.of(settings, request.backend)
    machine = site.backend.read(timeout_for_a_look(request.timeout))
    with site.visit(machine) as (folder, contents):
        match = match_request(request, claimant, settings, machine, folder, contents)
        refuse_long_time(match.time_limit, match.waiter.terms, settings)
        # Without its gang key, a rank is planned as if it were the first of its launch.
        waiter = completed(match, claimant, contents)._replace(id="preview", gang=None)
        waiters = [*read_waiters(folder, contents), waiter]
        plan = make_plan(take_snapshot(machine, settings, folder, contents, waiters))
    return Preview(match, plan, waiter)
