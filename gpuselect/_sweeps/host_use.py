"""The host memory and processors that a job takes, and whether the host has room for another."""

import os
import time
from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._devices import sysfs
from gpuselect._host_memory import host_room
from gpuselect._processes import Process

_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
# A job's use of the processors is its mean over about this many seconds.
_SECONDS_AVERAGED = 2.0
# The idle processors are counted over a time between these two.
_SHORTEST_COUNT, _LONGEST_COUNT = 0.2, 2.0
# Processors can be shared, so a job starts even if this part of one is missing.
_PROCESSOR_SLACK = 0.5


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
    sizes = (_processes.values(pid, "smaps_rollup", key)[:1] for key in ("Pss_Anon:", "Pss_Shmem:"))
    return 1024 * sum(int(size[0]) for size in sizes if size)


class Host:
    """What is free on the machine."""

    def __init__(self) -> None:
        self._counted = (0.0, 0)
        self._idle_processors = 0.0

    def shortage(self, need: HostUse, count: int, cpus: Collection[int]) -> str | None:
        """What the host lacks for this many more jobs, if anything."""
        if need.memory * count > host_room(os.getpid(), Path(sysfs.path(""))).size:
            return "memory"
        missing = need.processors * count - _PROCESSOR_SLACK
        return "processors" if missing > 0 and missing > self._count_idle(cpus) else None

    def _count_idle(self, cpus: Collection[int]) -> float:
        if time.monotonic() - self._counted[0] > _LONGEST_COUNT:
            self._counted = (time.monotonic(), _idle_ticks(cpus))
            time.sleep(_SHORTEST_COUNT)
        then, ticks = self._counted
        if time.monotonic() - then >= _SHORTEST_COUNT:
            self._counted = now, latest = time.monotonic(), _idle_ticks(cpus)
            self._idle_processors = (latest - ticks) / _TICKS_A_SECOND / (now - then)
        return self._idle_processors


def _idle_ticks(cpus: Collection[int]) -> int:
    """The fourth and fifth numbers of a CPU's line are its idle time and its wait for disks."""
    names = {f"cpu{cpu}" for cpu in cpus}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    return sum(int(line[4]) + int(line[5]) for line in lines if line[0] in names)
