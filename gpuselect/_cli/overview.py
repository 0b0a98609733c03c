"""The whole machine at one moment, for people and programs that only look."""

import functools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.config import limits_of
from gpuselect._base.messages import plural
from gpuselect._base.records import Activity, ClaimRecord, Drain, Moment, Process, Unknown, Waiter
from gpuselect._base.settings import Limits
from gpuselect._base.units import format_duration
from gpuselect._claims.harm import Stranger, find_strangers
from gpuselect._claims.job_processes import processes_of
from gpuselect._claims.site import Site, read_plan
from gpuselect._claims.wording import why_waiting
from gpuselect._cli import tables
from gpuselect._devices.backend import Machine
from gpuselect._devices.gpu import Gpu
from gpuselect._scheduling.availability import Availability, drains_within
from gpuselect._scheduling.forecast import start_times
from gpuselect._scheduling.load import (
    Load,
    Snapshot,
    claims_inside,
    measure_load,
    memory_used_by,
    outer_claim,
    with_reserved_use,
)
from gpuselect._scheduling.plan import Plan, Start, Wait
from gpuselect._scheduling.queue import counts_towards_limits, gpus_held
from gpuselect._scheduling.request import never_offered, selected
from gpuselect._store.notes import read_activity
from gpuselect._store.scan import lost_records
from gpuselect._supervisor.attaching import restart_supervisors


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
            "preemptible": record.gives_way,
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

    def state_of(self, load: Load) -> tuple[str, str]:
        """A few words, and their style."""
        gpu = load.gpu
        if gpu.fault:
            return "fault", "bold red"
        if self.is_drained(gpu):
            return "draining" if load.rivals else "drained", "magenta"
        if load.is_held_whole():
            reserved = any(rival.is_reservation for rival in load.rivals)
            return "reserved" if reserved else "held", ""
        if load.rivals:
            return f"shared, {tables.gibibytes(load.room and max(0, load.room))} left", ""
        if gpu in self.never_offered:
            return "never offered", "dim"
        if gpu.compute_mode == "prohibited":
            return "prohibited", "dim"
        if load.has_strangers or load.has_hidden_user():
            return "unclaimed use", "yellow"
        if gpu.uuid in self.held_back:
            return "held back", "magenta"
        return "free", "bold green"

    def count_gpus(self) -> str:
        """Such as "8 GPUs, 3 free"."""
        states = [self.state_of(load)[0] for load in self.loads]
        return f"{plural(len(states), 'GPU')}, {states.count('free')} free"

    def gpu_list(self, uuids: Iterable[str]) -> str:
        return tables.gpu_list(uuids, self.plan.snapshot.gpus())

    def waiting_count(self) -> int:
        """With the queued jobs of sweeps that stand back from the queue for now."""
        records = sorted((each.record for each in self.holdings), key=lambda e: e.started or 0)
        # A sweep's latest claim has the count, which includes that claim's own job.
        left = {each.sweep.id: max(0, each.sweep.queued - 1) for each in records if each.sweep}
        left |= {each.record.sweep.id: 0 for each in self.queue if each.record.sweep}
        return sum(queued.job_count() for queued in self.queue) + sum(left.values())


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


def _queue(plan: Plan, pids: "LivingPids") -> Iterator[Queued]:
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


# A PID for each claim and waiter that means something to the person who is looking.
#
# The PID in a record may have ended, leaving a child to keep the claim. Or it may be a container's
# own number, which here belongs to some other process.


class LivingPids:
    def __init__(self, snapshot: Snapshot) -> None:
        self._owners = snapshot.owners

    def of(self, request: ClaimRecord | Waiter) -> int | None:
        """None if no process of it can be seen from here."""
        process = request.process
        if process is None or request.uid is None:
            return None
        if not process.space.startswith(proc.boot_id()):
            # The record is from another boot, whose processes cannot be looked up.
            return process.pid
        if process.space == proc.own_space():
            if proc.is_running(process) is not False:
                return process.pid
        elif pid := self._pid_outside_container(process):
            return pid
        job = ClaimRecord(request.id, request.uid, Unknown(process), ())
        on_gpus = (pid for pid, owner in self._owners.items() if request.id in owner.claims)
        return next(on_gpus, None) or next((each.pid for each in processes_of(job)), None)

    def _pid_outside_container(self, process: Process) -> int | None:
        started_together = self._pids_by_start.get(process.start, ())
        matches = [pid for pid in started_together if _is_same_process(pid, process)]
        return matches[0] if len(matches) == 1 else None

    @functools.cached_property
    def _pids_by_start(self) -> dict[int, list[int]]:
        pids: dict[int, list[int]] = {}
        for process in filter(None, map(proc.find, proc.all_pids())):
            pids.setdefault(process.start, []).append(process.pid)
        return pids


def _is_same_process(pid: int, process: Process) -> bool:
    # This gives the PID in our namespace, and then in each namespace further in.
    inner = proc.values(pid, "status", "NSpid:")[1:]
    # Only root and the process's owner may read its namespace.
    return inner[-1:] == [str(process.pid)] and process.space.endswith(proc.link(pid, "ns/pid"))


# Which claims break the site's limits, whichever site file their owners have read.

# A record's times are rounded, and are not all read in one instant.
_SLACK = 1.0


def limits_for(claim: ClaimRecord, snapshot: Snapshot) -> Limits:
    """No limits for a claim that makes way for others, or whose owner is not known."""
    if claim.is_member or not counts_towards_limits(claim) or claim.uid is None:
        return Limits()
    return limits_of(claim.uid, snapshot.settings.rules)


def seconds_overdue(claim: ClaimRecord, limits: Limits, now: Moment) -> float:
    """By its own time limit or by the site's. Zero if it is within both."""
    late = [0.0, -now.seconds_until(claim.ends_by) if claim.ends_by else 0.0]
    # Only its supervisor knows for how long a preemptible job has been unable to give way.
    if limits.time and not (claim.preemptible or claim.is_reservation):
        late.append(claim.running_time(claim.clock(now)) - limits.time)
    return max(late)


def broken_limits(claim: ClaimRecord, limits: Limits, machine: Availability) -> Iterator[str]:
    """Each one in words."""
    now, length = machine.snapshot.now, claim.running_time(claim.clock(machine.snapshot.now))
    is_outermost = claim in machine.rivals or claim.seat is not None
    if limits.gpus_per_user and claim.uid is not None and is_outermost:
        held = round(gpus_held(machine)[claim.uid], 6)
        if held > limits.gpus_per_user:
            yield f"its user holds {held:g} GPUs, but gpus_per_user is {limits.gpus_per_user:g}"
    left = now.seconds_until(claim.ends_by) if claim.ends_by else 0.0
    if claim.is_reservation:
        times = {"reservation": left, "reservation_total": length + left}
    else:
        times = {} if claim.preemptible else {"time": length + left}
    for key, seconds in times.items():
        most = getattr(limits, key)
        if most is not None and seconds > most + _SLACK * bool(claim.ends_by):
            yield f"it lasts {format_duration(seconds)}, but {key} is {format_duration(most)}"
