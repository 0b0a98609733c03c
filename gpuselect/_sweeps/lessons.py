"""What a sweep learns from its first jobs: their budgets, their use of the host, and bad GPUs."""

import math
import operator
import os
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.host_memory import cgroups, host_room, read_table, read_text
from gpuselect._base.records import Process
from gpuselect._base.units import GIB, MIB
from gpuselect._devices import sysfs
from gpuselect._pinning.allocators import JAX_PREALLOCATE, TENSORFLOW_GROWTH
from gpuselect._sweeps.job import Attempt, Job

# The rules of `--memory auto`: budgets from the peaks that a submission's jobs have reached.

_MARGIN = 0.10
_FIXED_MARGIN = 256 * MIB
# A framework is held to its budget less room for a large CUDA context. Where the real context is
# small, a narrower margin would leave it less than the measured job has used.
_LEAST_MARGIN = 640 * MIB
# A budget above this part of the GPU leaves no room for a like job, so the job gets all of it.
_LARGEST_SHARE = 0.75
# After running out of memory under this many budgets, a job gets a whole GPU.
MOST_BUDGETS = 3
# Use has settled once the peak has stood for this many seconds. A job that has only started CUDA
# holds under 1 GiB, and may well be loading its data, so it is given longer.
_SETTLING_TIME = 3.0
_SETTLING_TIME_IF_SMALL = 15.0
# One that keeps its GPU this many percent busy is past its loading, whatever its size.
_WORKING_UTILIZATION, _SETTLING_TIME_IF_WORKING = 10, 1.0
_NOTABLE_GROWTH = 0.02
# A first job that shows no use for this many seconds is taken to have settled.
_PATIENCE = 60.0

_GPU_OUT_OF_MEMORY = re.compile(
    r"\b(CUDA|HIP|GPU|cu[A-Z]\w+)\b.*out.?of.?memory|(CUDA|HIP)_?ERROR_?OUT_?OF_?MEMORY"
    r"|(torch|cupy)[\w.]*\.OutOfMemoryError|ErrorMemoryAllocation|_STATUS_ALLOC_FAILED"
    r"|MEM_OBJECT_ALLOCATION_FAILURE|DEVICE_ALLOCATION_FAILED|MemoryLimitError"
    # JAX, TensorFlow and ONNX Runtime. They use other words for the host's memory.
    r"|RESOURCE_EXHAUSTED: .*(to allocate|GPU|out of memory(?! allocating))|OOM when alloc.*GPU"
    r"|failed to allocate memory for requested buffer|ResourceExhaustedError.*device:GPU"
    # vLLM.
    r"|no available memory|available KV cache memory|can be stored in KV cache"
    r"|less than desired GPU memory utilization",
    re.IGNORECASE,
)


def framework_variables(environment: Mapping[str, str], is_last_resort: bool) -> dict[str, str]:
    """JAX and TensorFlow would take most of the GPU as they start, whatever they need."""
    variables = {JAX_PREALLOCATE: "false", **TENSORFLOW_GROWTH}
    if is_last_resort and not any(name.endswith("_CLIENT_MEM_FRACTION") for name in environment):
        # By itself, JAX keeps to three quarters of even a whole GPU.
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    return variables


class Peaks:
    """What a submission's jobs have shown of their need for memory."""

    def __init__(self) -> None:
        # Whether a job has finished or settled, with or without a figure.
        self.has_first_result = False
        self.has_settled_figure = False
        self._largest = 0
        # The most that a job has asked for itself, with a claim of its own.
        self._need = 0
        # The memory of the GPU on which the largest peak was seen.
        self._capacity: int | None = None

    def add(self, peak: int | None, capacity: int | None, settled: bool) -> None:
        self.has_first_result |= settled
        self.has_settled_figure |= settled and bool(peak)
        if peak and peak > self._largest:
            self._largest, self._capacity = peak, capacity

    def add_need(self, need: int) -> None:
        self._need = max(self._need, need)

    def budget(self, outgrown: Sequence[int] = ()) -> int | None:
        """A job's budget, or None for a whole GPU. `outgrown` were too small for that job."""
        if not self.has_settled_figure or not self._capacity or len(outgrown) >= MOST_BUDGETS:
            return None
        budget = max([with_margin(self._largest), self._need, *(2 * each for each in outgrown)])
        return budget if budget <= _LARGEST_SHARE * self._capacity else None


def with_margin(peak: int) -> int:
    margin = max(int(peak * _MARGIN) + _FIXED_MARGIN, _LEAST_MARGIN)
    return (peak + margin) // MIB * MIB


def ran_out_of_memory(last_errors: str, peak: int | None, budget: int) -> bool:
    """Whether a job failed for want of GPU memory. If it names no error, its peak decides."""
    if last_errors.strip():
        return bool(_GPU_OUT_OF_MEMORY.search(last_errors))
    return (peak or 0) >= budget


class Settling:
    """Follows one job's peak, and tells when it can be taken as a measure of the job."""

    def __init__(self, now: float) -> None:
        self._peak = 0
        self._since = now

    def has_settled(self, peak: int | None, now: float, utilization: int = 0) -> bool:
        if (peak or 0) > self._peak * (1 + _NOTABLE_GROWTH):
            self._peak, self._since = peak or 0, now
        if peak and utilization >= _WORKING_UTILIZATION:
            return now - self._since >= _SETTLING_TIME_IF_WORKING
        # With None the driver does not show the job's use, and waiting longer would not help.
        if peak is None or peak >= GIB:
            return now - self._since >= _SETTLING_TIME
        return now - self._since >= (_SETTLING_TIME_IF_SMALL if peak else _PATIENCE)


# The host memory and processors that a job takes, and whether the host has room for another.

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
            if found := proc.stat(process.pid):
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
        if sizes := [size for key in keys for size in proc.values(pid, file, key)[:1]]:
            return 1024 * sum(map(int, sizes))
    return 0


class HostCapacity:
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


# Keeping a sweep off a GPU, or off a whole host, on which its jobs fail at once.
#
# Such a place is always the first to be free, so it would take the whole list and every retry.

# A failure within this many seconds of the start may be the fault of the place.
_AT_ONCE = 60.0
# So many jobs in a row must fail. More are needed where some have succeeded, since the jobs of
# many sweeps fail now and then by themselves.
_FAILURES, _FAILURES_AFTER_SUCCESS = 3, 10


def gpus_of(attempt: Attempt) -> dict[str, str]:
    return dict.fromkeys(attempt.gpus, ":".join(filter(None, (attempt.host, attempt.gpu_names))))


def host_of(attempt: Attempt) -> dict[str, str]:
    return {attempt.host: attempt.host} if attempt.host else {}


@dataclass
class _OfPlace:
    name: str
    # The latest jobs in a row that have failed here at once, each with the GPUs that it had.
    failed: dict[str, frozenset[str]] = field(default_factory=dict)
    # The exit status of them all.
    exit_status: int | None = None
    has_succeeded: bool = False

    def is_suspect(self) -> bool:
        return len(self.failed) >= (_FAILURES_AFTER_SUCCESS if self.has_succeeded else _FAILURES)


class ResultsByPlace:
    """How the jobs of one submission have fared in each place.

    `places_of` gives the places of an attempt, each with its name for messages.
    """

    def __init__(self, places_of: Callable[[Attempt], dict[str, str]]) -> None:
        self._places_of = places_of
        self._places: dict[str, _OfPlace] = {}
        # By job ID, where the job has failed at once.
        self._failed_on: dict[str, frozenset[str]] = {}

    def add(self, job: Job, attempt: Attempt) -> None:
        """For an attempt that has just ended."""
        assert attempt.outcome and attempt.ended is not None
        state, exit_status, reason, _ = attempt.outcome
        is_quick = attempt.ended - attempt.started < _AT_ONCE
        # An outcome with a reason has a known cause, which is not the place.
        has_failed_at_once = state == "failed" and is_quick and not reason
        if job.is_being_cancelled or not (has_failed_at_once or state == "done" or not is_quick):
            return
        places = self._places_of(attempt)
        for key, name in places.items():
            results = self._places.setdefault(key, _OfPlace(name))
            results.has_succeeded |= state == "done"
            if not has_failed_at_once or exit_status != results.exit_status:
                results.failed.clear()
            results.exit_status = exit_status
            if has_failed_at_once:
                results.failed[job.id] = frozenset(attempt.gpus)
        if has_failed_at_once and places:
            failed_on = self._failed_on[job.id] = self._where_failed(job).union(places)
            # A job that fails in other places too is itself at fault.
            for key in failed_on if len(failed_on) > len(places) else ():
                self._places[key].failed.pop(job.id, None)

    def last_choice(self, job: Job) -> frozenset[str]:
        """The places that a job takes last, so that the others are tried too."""
        suspects = (key for key, each in self._places.items() if each.is_suspect())
        return self._where_failed(job).union(suspects)

    def set_aside(self, running: Collection[Job]) -> dict[str, str]:
        """The name of each place that the sweep keeps off. None is while it runs well nowhere."""
        suspects = {
            key: each.name
            for key, each in self._places.items()
            if each.is_suspect() and not self._has_one_bad_gpu(key, running)
        }
        return suspects if suspects and self._is_well_outside(suspects, running) else {}

    def avoided_by(self, job: Job, running: Collection[Job]) -> frozenset[str]:
        """The places that a job keeps off: those set aside, and those where it has failed."""
        set_aside = frozenset(self.set_aside(running))
        avoided = self._where_failed(job) | set_aside
        if avoided != set_aside and not self._is_well_outside(avoided, running):
            return set_aside
        return avoided

    def _where_failed(self, job: Job) -> frozenset[str]:
        return self._failed_on.get(job.id, frozenset())

    def _has_one_bad_gpu(self, key: str, running: Iterable[Job]) -> bool:
        """A host is not at fault if all failures were on one GPU, while jobs run on its others."""
        common = frozenset.intersection(*self._places[key].failed.values())
        attempts = (job.attempt for job in running if job.attempt)
        here = (each for each in attempts if key in self._places_of(each))
        return bool(common) and any(common.isdisjoint(each.gpus) for each in here)

    def _is_well_outside(self, keys: Iterable[str], running: Iterable[Job]) -> bool:
        busy = {key for job in running if job.attempt for key in self._places_of(job.attempt)}
        proven = {key for key, each in self._places.items() if each.has_succeeded}
        return bool((busy | proven).difference(keys))
