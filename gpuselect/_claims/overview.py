"""The whole machine at one moment, for people and programs that only look."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuselect._claims.living_pids import LivingPids
from gpuselect._claims.over_limits import broken_limits, limits_for, seconds_overdue
from gpuselect._claims.planning import Site, read_plan
from gpuselect._claims.strangers import Stranger, find_strangers
from gpuselect._claims.unsupervised import restart_supervisors
from gpuselect._claims.wording import why_waiting
from gpuselect._devices.gpu import Gpu, Machine
from gpuselect._records import Activity, ClaimRecord, Drain, Waiter
from gpuselect._scheduling.availability import Availability
from gpuselect._scheduling.drains import drains_within
from gpuselect._scheduling.forecast import start_times
from gpuselect._scheduling.load import Load, measure_load, memory_used_by, with_reserved_use
from gpuselect._scheduling.plan import Plan, Start, Wait
from gpuselect._scheduling.request import never_offered, selected
from gpuselect._scheduling.snapshot import Snapshot, claims_inside, outer_claim
from gpuselect._store.notes import read_activity
from gpuselect._store.scan import lost_records


class Holding(NamedTuple):
    """A claim, with what can be seen of it now."""

    record: ClaimRecord
    # The claim that it lies inside, other than its gang.
    outer: ClaimRecord | None
    # What its processes use on each of its GPUs, by UUID.
    used: dict[str, int | None]
    # Whether, on each of its GPUs, it holds no memory or nothing at all is running.
    idle: bool | None
    activity: Activity = Activity()
    is_paused: bool = False
    # A running process of it, by its number outside any container.
    pid: int | None = None
    # Whether none of its GPUs works, or can be found.
    is_on_lost_gpu: bool = False
    # These two go by the site file of whoever looks.
    seconds_overdue: float = 0.0
    broken_limits: tuple[str, ...] = ()

    def most_used(self) -> int | None:
        """The use of its fullest GPU."""
        sizes = list(self.used.values())
        return None if None in sizes else max(filter(None, sizes), default=0)

    def flags(self) -> dict[str, bool]:
        """What every view says of it, under the keys of `status --json`."""
        record = self.record
        budgets = zip(record.gpus, record.budgets or (), strict=False)
        is_over = any((self.used[uuid] or 0) > budget for uuid, budget in budgets)
        return {
            "overdue": self.seconds_overdue > 0,
            "over_budget": is_over and record.sweep_budget is None,
            "over_limit": bool(self.broken_limits),
            "mps": record.mps_group is not None,
            "preemptible": record.pause.preemptible if record.pause else record.preemptible,
        }

    def ends_by(self) -> float | None:
        """Unknown while it is paused, since paused time does not count."""
        return self.record.ends_by.wall if self.record.ends_by and not self.is_paused else None

    def idle_since(self) -> float | None:
        return self.activity.idle_since if self.idle else None


class Queued(NamedTuple):
    """A waiting request, with what the plan says about it."""

    record: Waiter
    pid: int | None
    # Its place in the machine's queue, or in the queue inside its outer claim.
    place: int
    held_back: list[str]
    starts_by: float | None
    reason: str

    def job_count(self) -> int:
        """A sweep stands in the queue with one request, for the next of its queued jobs."""
        return max(1, self.record.sweep.queued) if self.record.sweep else 1


class Overview(NamedTuple):
    machine: Machine
    # A gang stands here only with the GPUs that it keeps for ranks that are not running.
    holdings: list[Holding]
    # One for each request, in the order in which they would be served.
    queue: list[Queued]
    strangers: list[Stranger]
    plan: Plan
    # One for each of the machine's GPUs, as a new request would find it.
    loads: list[Load]
    never_offered: list[Gpu]
    # The UUIDs of the GPUs that are held back for any waiter.
    held_back: set[str]
    # The paths of damaged records, which may have been reservations.
    lost_records: list[str]
    # If set, `holdings`, `queue` and `strangers` are only this user's.
    uid: int | None = None

    def of_user(self, uid: int) -> "Overview":
        return self._replace(
            holdings=[each for each in self.holdings if each.record.uid == uid],
            queue=[each for each in self.queue if each.record.uid == uid],
            strangers=[each for each in self.strangers if each.uid == uid],
            uid=uid,
        )

    def drains(self) -> list[tuple[ClaimRecord, Drain]]:
        """Those that have begun, and those to come."""
        here = (each for each in self.plan.snapshot.drains if _concerns(self.machine, each.gpus))
        return [(each, each.holder) for each in here if isinstance(each.holder, Drain)]

    def is_drained(self, gpu: Gpu) -> bool:
        return gpu.uuid in drains_within(self.plan.snapshot, 0.0)

    def waiting_count(self) -> int:
        return sum(queued.job_count() for queued in self.queue)


def read_overview(site: Site) -> Overview:
    settings, backend = site
    machine = backend.read()
    with site.visit(machine) as (folder, contents):
        plan = read_plan(machine, settings, folder, contents)
        shown = [c for c in (*contents.claims, *contents.paused) if _concerns(machine, c.gpus)]
        activities = {claim.id: read_activity(folder, claim) for claim in shown if folder}
        lost = lost_records(folder, contents) if folder else []
        if folder:
            restart_supervisors(folder, shown, backend)
    snapshot = plan.snapshot
    pids, working = LivingPids(snapshot), {gpu.uuid for gpu in machine.gpus if not gpu.fault}
    holdings, before_the_plan = [], Availability(snapshot, None)
    for claim in shown:
        limits = limits_for(claim, snapshot)
        holding = _holding(claim.as_share(), snapshot)._replace(
            activity=activities[claim.id],
            pid=pids.of(claim),
            is_on_lost_gpu=working.isdisjoint(claim.gpus),
            seconds_overdue=seconds_overdue(claim, limits, snapshot.now),
            broken_limits=tuple(broken_limits(claim, limits, before_the_plan)),
        )
        # A job that is being resumed has its GPUs again, but does not run yet.
        if claim in contents.paused or (claim.pause and claim.pause.step not in (None, "pausing")):
            holding = holding._replace(is_paused=True, idle=None)
        if holding.record.gpus:
            holdings.append(holding)
    queue = [each for each in _queue(plan, pids) if _concerns(machine, each.record.requires.gpus)]
    outermost = claims_inside(None, snapshot.claims)
    return Overview(
        machine,
        holdings,
        queue,
        list(find_strangers(machine.gpus, snapshot.claims, snapshot.owners)),
        plan,
        [measure_load(gpu, outermost, snapshot.owners) for gpu in machine.gpus],
        selected(never_offered(settings), machine.gpus),
        {uuid for queued in queue for uuid in queued.held_back},
        lost,
    )


def _concerns(machine: Machine, uuids: Sequence[str]) -> bool:
    """All described machines share one folder, so each shows only what is on its own GPUs.

    On real hardware everything is shown, since a GPU that cannot be found may have been lost.
    """
    is_here = not uuids or any(gpu.uuid in ("", *uuids) for gpu in machine.gpus)
    return machine.backend.is_real or is_here


def _holding(claim: ClaimRecord, snapshot: Snapshot) -> Holding:
    claims = snapshot.claims
    if claim.is_gang:
        seated = {uuid for each in claims if claim.id in each.outer for uuid in each.gpus}
        claim = claim.with_gpus(tuple(uuid for uuid in claim.gpus if uuid not in seated))
    outer = outer_claim(claim, [each for each in claims if not each.is_gang])
    used: dict[str, int | None] = dict.fromkeys(claim.gpus)
    # Nothing runs on a described machine.
    if not snapshot.machine.backend.is_real:
        return Holding(claim, outer, used, None)
    gpus = [gpu for gpu in snapshot.machine.gpus if gpu.uuid in claim.gpus]
    used |= {gpu.uuid: _used_by(claim, gpu, snapshot) for gpu in gpus}
    idle = [_is_idle(used[gpu.uuid], gpu.utilization) for gpu in gpus]
    if False in idle:
        return Holding(claim, outer, used, False)
    return Holding(claim, outer, used, True if idle.count(True) == len(used) else None)


def _used_by(claim: ClaimRecord, gpu: Gpu, snapshot: Snapshot) -> int | None:
    # Without its record, we cannot tell which processes are the claim's.
    if claim.uid is None:
        return None
    # Some processes are tied to a claim only by their environment, which other users cannot read.
    owners = (snapshot.owners.get(each.pid) for each in gpu.processes or () if not each.graphics)
    if os.geteuid() not in (0, claim.uid) and any(
        owner and not owner.claims and owner.uid == claim.uid for owner in owners
    ):
        return None
    return memory_used_by(claim.id, gpu, with_reserved_use(claim, snapshot.owners))


def _is_idle(used: int | None, utilization: int | None) -> bool | None:
    if 0 in (used, utilization):
        return True
    return None if used is None or utilization is None else False


def _queue(plan: Plan, pids: LivingPids) -> Iterator[Queued]:
    starts = start_times(plan)
    for _, order in plan.queues:
        previous, reason = None, ""
        for place, waiter in enumerate(plan.requests(order), 1):
            verdict = plan.verdicts[waiter.id]
            held_back = list(verdict.held_back) if isinstance(verdict, Wait) else []
            held_back += verdict.claim.gpus if isinstance(verdict, Start) else ()
            # The plan gives like waiters the same verdict, and wording it takes a look at /proc.
            if verdict is not previous or waiter.is_stopped:
                reason = _reason(plan, waiter)
            previous = None if waiter.is_stopped else verdict
            # Whole seconds, so that the figure stays the same from one reading to the next.
            starts_by = math.ceil(starts[waiter.id]) if waiter.id in starts else None
            yield Queued(waiter, pids.of(waiter), place, held_back, starts_by, reason)


def _reason(plan: Plan, waiter: Waiter) -> str:
    if waiter.is_stopped:
        return "its process is stopped, and others pass it until it is continued"
    if isinstance(plan.verdicts[waiter.id], Start):
        return "its GPUs are free, and it is about to start"
    return why_waiting(plan, waiter)
