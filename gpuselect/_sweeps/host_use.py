"""The host memory and processors that a job takes, and whether the host has room for another."""

import math
import operator
import os
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._devices import sysfs
from gpuselect._host_memory import cgroups, host_room, read_table, read_text
from gpuselect._processes import Process

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
# A job's use of the processors is its mean over about this many seconds.
_SECONDS_AVERAGED = 2.0
# The idle processors are counted over a time between these two.
_SHORTEST_COUNT, _LONGEST_COUNT = 0.2, 2.0
# Processors can be shared, so a job starts even if this part of one is missing.
_PROCESSOR_SLACK = 0.5
_MEMORY_FIGURES = (
    ("smaps_rollup", ("Pss_Anon:", "Pss_Shmem:")),
    ("smaps_rollup", ("Pss:",)),
    ("status", ("VmRSS:",)),
)


class HostUse(NamedTuple):
    memory: int = 0
    processors: float = 0.0

    def at_least(self, other: "HostUse") -> "HostUse":
        return HostUse(max(self.memory, other.memory), max(self.processors, other.processors))


class HostMeter:
    """Follows one job. `use` has its largest memory so far, and its processors of late."""

    def __init__(self) -> None:
        self.use = HostUse()
        self._ticks: dict[Process, int] = {}
        # The time of each recent sample, and the ticks of all the job's processes until then.
        self._samples = deque([(time.monotonic(), 0)])

    def sample(self, processes: Sequence[Process]) -> None:
        memory = 0
        for process in processes:
            if found := _processes.stat(process.pid):
                self._ticks[process] = found.user_ticks + found.system_ticks
                memory += _own_memory(process.pid)
        now, ticks, samples = time.monotonic(), sum(self._ticks.values()), self._samples
        while len(samples) > 1 and now - samples[1][0] >= _SECONDS_AVERAGED:
            samples.popleft()
        seconds = max(now - samples[0][0], _SECONDS_AVERAGED)
        processors = (ticks - samples[0][1]) / _TICKS_A_SECOND / seconds
        samples.append((now, ticks))
        self.use = HostUse(max(memory, self.use.memory), round(processors, 2))


def _own_memory(pid: int) -> int:
    """Loader workers share most of their pages, and pages of files can be dropped."""
    # Before Linux 5.3 the kinds of page are not told apart, and before 4.14 the sharers are not.
    for file, keys in _MEMORY_FIGURES:
        if sizes := [size for key in keys for size in _processes.values(pid, file, key)[:1]]:
            return 1024 * sum(map(int, sizes))
    return 0


class Host:
    """What is free on the machine, and within the quotas of this process's control groups."""

    def __init__(self) -> None:
        self._counted = (0.0, [0.0])
        self._idle_processors = 0.0

    def shortage(
        self, need: HostUse, count: int, running: int, cpus: Collection[int]
    ) -> str | None:
        """What the host lacks for `count` more jobs beside the `running` ones, if anything."""
        if need.memory * count > host_room(os.getpid(), Path(sysfs.path(""))).size:
            return "memory"
        missing = need.processors * count - _PROCESSOR_SLACK
        is_over_quota = need.processors * (running + 1) - _PROCESSOR_SLACK > processor_quota()
        is_short = is_over_quota or (missing > 0 and missing > self._count_idle(cpus))
        return "processors" if is_short else None

    def _count_idle(self, cpus: Collection[int]) -> float:
        if time.monotonic() - self._counted[0] > _LONGEST_COUNT:
            self._counted = (time.monotonic(), _idle_seconds(cpus))
            time.sleep(_SHORTEST_COUNT)
        then, earlier = self._counted
        if time.monotonic() - then >= _SHORTEST_COUNT:
            self._counted = now, latest = time.monotonic(), _idle_seconds(cpus)
            self._idle_processors = min(map(operator.sub, latest, earlier)) / (now - then)
        return self._idle_processors


def processor_quota() -> float:
    """How many processors the control groups of this process allow. Infinite without a quota."""
    return min((quota for quota, _ in _quotas()), default=math.inf)


def _idle_seconds(cpus: Collection[int]) -> list[float]:
    """Counters of unused processor time: that of these CPUs, and that of each quota."""
    names = {f"cpu{cpu}" for cpu in cpus}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    # The fourth and fifth numbers of a CPU's line are its idle time and its wait for disks.
    ticks = sum(int(line[4]) + int(line[5]) for line in lines if line[0] in names)
    return [
        ticks / _TICKS_A_SECOND,
        *(quota * time.monotonic() - used for quota, used in _quotas()),
    ]


def _quotas() -> Iterator[tuple[float, float]]:
    """Each quota in processors, with the seconds that its group has used."""
    for folder, _ in cgroups(os.getpid(), "cpu", Path(sysfs.path(""))):
        # Version 2 has both figures in one file.
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        figures = [word for name in files for word in read_text(folder / name).split()]
        if len(figures) == 2 and figures[0].isdigit():
            microseconds = read_table(folder / "cpu.stat").get("usage_usec", 0)
            nanoseconds = int(read_text(folder / "cpuacct.usage") or 0)
            yield int(figures[0]) / int(figures[1]), microseconds / 1e6 + nanoseconds / 1e9
