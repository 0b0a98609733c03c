"""Replay a `submit,user,gpus,duration` CSV through the product's own plan.

python -m benchmarks.simulator [TRACE.csv] [--gpus 8]

Times are seconds. With no file, it replays a seeded synthetic lab. Every start is checked.
"""

import argparse
import csv
import heapq
import math
import random
import statistics
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple
from unittest import mock

from benchmarks.timing import Rows
from gpuselect._base.records import (
    ClaimRecord,
    Drain,
    Moment,
    RecentUse,
    Requirements,
    Terms,
    Waiter,
)
from gpuselect._base.settings import Limits, Settings
from gpuselect._devices.backend import Machine, find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._scheduling import queue as queue_rules
from gpuselect._scheduling.load import Snapshot
from gpuselect._scheduling.plan import Start, make_plan

_HOUR, _DAY = 3600, 86400
# The calendar time of a trace's second 0.
_EPOCH = 1e9
# Each name, with its site's queue, whether jobs state their exact times, and whether it has rules.
SCHEMES = {
    "first come, first served": ("fifo", False, False),
    "turns": ("turns", False, False),
    "turns, exact times": ("turns", True, False),
    "turns, drains and limits": ("turns", False, True),
    "turns, exact times, drains and limits": ("turns", True, True),
}


class Job(NamedTuple):
    submit: float
    user: str
    gpus: int
    duration: float
    # Its --time, where the jobs do not all state their exact times.
    time: float | None = None


def read_trace(path: str, gpu_count: int) -> list[Job]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = csv.DictReader(file, skipinitialspace=True)
        try:
            jobs = [_read_job(row, gpu_count) for row in rows if any(row.values())]
        except (KeyError, TypeError, ValueError) as error:
            sys.exit(
                f"{path}, line {rows.line_num}: cannot read it ({error}); give the columns "
                f"submit,user,gpus,duration, with times in seconds and 1 to {gpu_count} GPUs"
            )
    if not jobs:
        sys.exit(f"{path} has no jobs; give a CSV with the columns submit,user,gpus,duration")
    return sorted(jobs, key=lambda job: job.submit)


def _read_job(row: dict[str, str], gpu_count: int) -> Job:
    job = Job(float(row["submit"]), row["user"].strip(), int(row["gpus"]), float(row["duration"]))
    if not (1 <= job.gpus <= gpu_count and 0 <= job.submit + job.duration < math.inf):
        raise ValueError("out of range")
    return job


def synthetic_lab(seed: int = 1, days: int = 28) -> list[Job]:
    """Two users run sweeps, one trains large models, and three try things out."""
    dice, jobs = random.Random(seed), []

    def arrivals(per_day: float) -> Iterator[float]:
        moment = 0.0
        while (moment := moment + dice.expovariate(per_day / _DAY)) < days * _DAY:
            yield moment

    for user in ("sweeps-1", "sweeps-2"):
        for moment in arrivals(0.3):
            length = dice.uniform(0.5, 2.5) * _HOUR
            runs = range(dice.randint(20, 100))
            jobs += [Job(moment, user, 1, length * dice.uniform(0.8, 1.2)) for _ in runs]
    for moment in arrivals(0.5):
        jobs.append(Job(moment, "large", dice.choice([4, 8]), dice.uniform(4, 20) * _HOUR))
    for user in ("trials-1", "trials-2", "trials-3"):
        for moment in arrivals(6):
            length = dice.lognormvariate(math.log(900), 1.2)
            jobs.append(Job(moment, user, dice.choice([1, 1, 1, 2]), length))
    return sorted(jobs, key=lambda job: job.submit)


def replay(
    jobs: Sequence[Job], gpu_count: int, queue: str, has_times: bool, has_rules: bool = False
) -> list[float]:
    """Each job's start. Plans are made whenever something begins or ends, as in a real queue."""
    machine, settings = _idle_machine(gpu_count), Settings()._replace(queue=queue)
    uuids = tuple(gpu.uuid for gpu in machine.gpus)
    uids = {user: uid for uid, user in enumerate(dict.fromkeys(job.user for job in jobs))}
    drains = _weekly_drains(jobs, uuids) if has_rules else []
    limits = {uids[user]: each for user, each in _user_limits(jobs, gpu_count).items() if has_rules}
    drain_ends = deque(sorted(each.holder.expires.uptime for each in drains))
    coming, starts = deque(enumerate(jobs)), [0.0] * len(jobs)
    waiters: dict[str, Waiter] = {}
    running: list[tuple[float, str, ClaimRecord]] = []
    use = dict.fromkeys(uids.values(), RecentUse())
    while coming or running or (waiters and drain_ends):
        now = min([*(job.submit for _, job in islice(coming, 1)), *islice(drain_ends, 1), math.inf])
        now = min(now, running[0][0]) if running else now
        while drain_ends and drain_ends[0] <= now:
            drain_ends.popleft()
        while running and running[0][0] <= now:
            claim = heapq.heappop(running)[2]
            use[claim.uid] = use[claim.uid].with_claim(claim, _EPOCH + now)
        while coming and coming[0][1].submit <= now:
            number, job = coming.popleft()
            time = job.duration if has_times else job.time
            terms, requires = Terms(time=time, enforced_time=time), Requirements(job.gpus, uuids)
            waiter = Waiter(str(number), uids[job.user], number, None, requires, terms=terms)
            waiters[waiter.id] = waiter._replace(requested=_EPOCH + now)
        claims, moment = [claim for _, _, claim in running], _moment(now)
        snapshot = Snapshot(machine, claims, [*waiters.values()], settings, moment, {}, use)
        plan = make_plan(snapshot._replace(drains=drains, limits=limits))
        for waiter_id, verdict in plan.verdicts.items():
            if isinstance(verdict, Start):
                number = waiters.pop(waiter_id).ticket
                starts[number], job = now, jobs[number]
                others = [claim for _, _, claim in running]
                _check(job, verdict.claim, others, limits.get(uids[job.user], Limits()))
                _check_drains(verdict.claim, now, now + job.duration * has_times, drains)
                heapq.heappush(running, (now + job.duration, waiter_id, verdict.claim))
            elif waiter_id in plan.kept_idle_for and not waiters[waiter_id].held_back_since:
                waiters[waiter_id] = waiters[waiter_id]._replace(held_back_since=moment.wall)
    assert not waiters, "the plan left jobs waiting on an empty machine"
    return starts


def _moment(seconds: float) -> Moment:
    return Moment("", seconds, _EPOCH + seconds)


def _weekly_drains(jobs: Sequence[Job], uuids: tuple[str, ...]) -> list[ClaimRecord]:
    """All are announced at the start: each week, all GPUs for 4 hours, and one for 2 days."""
    drains = []
    for week in range(int(jobs[-1].submit // (7 * _DAY)) + 1):
        for day, seconds, gpus in ((4.75, 4 * _HOUR, uuids), (1, 2 * _DAY, uuids[:1])):
            starts = _moment((7 * week + day) * _DAY)
            drains.append(
                ClaimRecord(f"{week}-{day}", 0, Drain(starts.plus(seconds), starts), gpus)
            )
    return drains


def _user_limits(jobs: Sequence[Job], gpu_count: int) -> dict[str, Limits]:
    """Each user may hold half of the GPUs, or as many as their largest job needs."""
    most: dict[str, float] = defaultdict(lambda: gpu_count / 2)
    for job in jobs:
        most[job.user] = max(most[job.user], job.gpus)
    return {user: Limits(count) for user, count in most.items()}


def _check(job: Job, claim: ClaimRecord, others: Sequence[ClaimRecord], limits: Limits) -> None:
    assert len(set(claim.gpus)) == job.gpus, "a job got a part of its GPUs"
    assert all(set(claim.gpus).isdisjoint(each.gpus) for each in others), "two claims overlap"
    held = sum(len(each.gpus) for each in (claim, *others) if each.uid == claim.uid)
    assert held <= (limits.gpus_per_user or math.inf), "a user is over the limit"


def _check_drains(
    claim: ClaimRecord, start: float, end: float, drains: Sequence[ClaimRecord]
) -> None:
    for each in drains:
        meets = each.holder.starts.uptime <= end and start < each.holder.expires.uptime
        assert not meets or set(claim.gpus).isdisjoint(each.gpus), "a job runs into a drain"


class _Unlinked:
    def nvlinks(self, a: Gpu, b: Gpu) -> int:
        return 0

    pcie_distance = nvlinks


def _idle_machine(gpu_count: int) -> Machine:
    gpus = tuple(Gpu(index=n, uuid=f"GPU-{n}", name="", processes=()) for n in range(gpu_count))
    return Machine(gpus, _Unlinked(), find_backend(None, "dgx-a100"))


def _mean_over_users(jobs: Sequence[Job], waits: Sequence[float]) -> float:
    """Each user counts once, however many jobs they submit."""
    by_user = defaultdict(list)
    for job, wait in zip(jobs, waits, strict=True):
        by_user[job.user].append(wait)
    return statistics.mean(map(statistics.mean, by_user.values()))


def compare(name: str, jobs: Sequence[Job], gpu_count: int = 8) -> Rows:
    baseline = None
    for scheme, site in SCHEMES.items():
        starts = replay(jobs, gpu_count, *site)
        waits = [start - job.submit for start, job in zip(starts, jobs, strict=True)]
        end = max(start + job.duration for start, job in zip(starts, jobs, strict=True))
        figures = (statistics.mean(waits), _mean_over_users(jobs, waits), max(waits), end)
        baseline = baseline or figures
        labels = ("mean wait", "by user", "longest", "all done")
        parts = (
            f"{label} {figure / _HOUR:.1f} h" + (f" ({figure / first:.2f})" if first else "")
            for label, figure, first in zip(labels, figures, baseline, strict=True)
        )
        yield f"{name}, {len(jobs)} jobs", scheme, ", ".join(parts)


def compare_loans(name: str, jobs: Sequence[Job], gpu_count: int = 8) -> Rows:
    """A server holds one GPU for two days of each week. Only short jobs give a time, of 1h."""
    jobs = [job._replace(time=_HOUR if job.duration <= _HOUR else None) for job in jobs]
    weeks = range(int(jobs[-1].submit // (7 * _DAY)) + 1)
    servers = [Job((7 * week + 1) * _DAY, "server", 1, 2 * _DAY) for week in weeks]
    everything = sorted([*jobs, *servers], key=lambda job: job.submit)
    for scheme, longest in (("no loans", 0), ("loans", queue_rules.LONGEST_LOAN)):
        with mock.patch.object(queue_rules, "LONGEST_LOAN", longest):
            starts = replay(everything, gpu_count, "turns", has_times=False)
        waits = defaultdict(list)
        for job, start in zip(everything, starts, strict=True):
            small = "short" if job.time else "long"
            if job not in servers:
                waits["all GPUs" if job.gpus == gpu_count else small].append(start - job.submit)
        parts = (
            f"{len(each)} {kind}: mean wait {statistics.mean(each) / _HOUR:.1f} h, "
            f"longest {max(each) / _HOUR:.1f} h"
            for kind, each in sorted(waits.items())
        )
        yield f"{name}, with a server", scheme, "; ".join(parts)


def lab_queue() -> Rows:
    yield from compare("synthetic lab", synthetic_lab())
    yield from compare_loans("synthetic lab", synthetic_lab())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?")
    parser.add_argument("--gpus", type=int, default=8)
    options = parser.parse_args()
    jobs = read_trace(options.trace, options.gpus) if options.trace else synthetic_lab()
    for comparison in (compare, compare_loans):
        for row in comparison(options.trace or "synthetic lab", jobs, options.gpus):
            print(*row, sep="  ", flush=True)


if __name__ == "__main__":
    main()
