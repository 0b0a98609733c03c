"""Watching the GPU memory that a claim uses: now, at its peak, and against its budget."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuselect._base import features
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.messages import say
from gpuselect._base.records import ClaimRecord, Command, Pool
from gpuselect._base.units import MIB, format_size
from gpuselect._claims.job_processes import KnownOwners
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu, capacity, short_name
from gpuselect._devices.watchdog import DriverRest
from gpuselect._scheduling.load import Owner, may_hold_memory, memory_used_by, with_reserved_use
from gpuselect._store.folder import Folder
from gpuselect._store.notes import SHORTEST_PAUSE, ActivityWriter

# Short enough to catch a peak of 100 ms, even when the thread wakes a little late.
_PERIOD = 0.075
# A full sample costs about 0.1 ms for each process on the GPU, and every holder takes its own. So
# the pause between two grows with the processes: these are the seconds for each of them.
_SHORTEST_PAUSE_EACH, _LONGEST_PAUSE_EACH = 0.002, 1.0
# The driver averages a GPU's utilization over as much as a second.
_IDLE_CHECK_PERIOD = 1.0
_DRIVER_PATIENCE = 1.0
# A process that starts or ends can be in one of the driver's lists and not yet in the other.
_SECONDS_OUTSIDE_MPS = 1.0
# The program may replace time.sleep later, as a test's mock does.
_sleep = time.sleep
# A job that obeys its framework's limit can still be a little over, if its context is large.
BUDGET_SLACK = 256 * MIB


class Excess(NamedTuple):
    """A claim's use of one GPU beyond its budget. As text, it is what the job is told."""

    gpu: Gpu
    used: int
    budget: int
    # By time.monotonic(), since when the claim has been over its budget without a break.
    since: float

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.since

    def __str__(self) -> str:
        return (
            f"this job uses {format_size(self.used)} on GPU {short_name(self.gpu)}, which is over "
            f"its budget of {format_size(self.budget)}, so others on that GPU may run out of "
            "memory; ask for a larger budget, or use less"
        )


class PeakMeter:
    """Samples a claim's GPUs. Sizes are bytes, and None where the driver does not show them."""

    def __init__(self, record: ClaimRecord, gpus: Sequence[Gpu], backend: Backend) -> None:
        # What the claim uses now on each GPU, by UUID. A GPU is left out if that is unknown.
        self.used: dict[str, int] = {}
        # What it uses on its fullest GPU: now, and at most so far.
        self.latest: int | None = None
        self.peak: int | None = None
        # The peak of everyone's use together, for when the driver does not say whose is whose.
        self.device_peak: int | None = None
        self.excess: Excess | None = None
        # For how long in all it has been idle, and by time.monotonic() since when it has surely
        # held no memory.
        self.idle_seconds: float | None = None
        self.empty_since: float | None = time.monotonic()
        # The percentage of its least busy GPU. Zero if others compute there too.
        self.utilization = 0
        self.on_sample: Callable[[], None] | None = None
        # Looks at the machine's other GPUs, once the thread has made it.
        self.guard: features.harm.Guard | None = None
        # The latest readings.
        self.gpus = gpus if backend.is_real else ()
        self._record = record
        self._backend = backend
        self._owners = KnownOwners(record)
        self._latest_owners: Mapping[int, Owner] = {}
        self._idle_counted_at = time.monotonic()
        self._sampled_at = self._next_idle_check = -math.inf
        # Whether each GPU holds nothing of the claim's, or runs nothing at all.
        self._is_idle = False
        self._activity: ActivityWriter | None = None
        self._is_stopped = False
        self._is_suspended = False
        self._lock = threading.RLock()

    def sample(self) -> None:
        """Read the GPUs' processes now."""
        if not self.gpus or self._is_suspended:
            return
        with self._lock, contextlib.suppress(GpuSelectError, OSError):
            self.gpus = [self._backend.read_again(gpu) for gpu in self.gpus]
            owners = with_reserved_use(self._record, self._owners.find(self.gpus))
            used = {gpu.uuid: memory_used_by(self._record.id, gpu, owners) for gpu in self.gpus}
            self.used = {uuid: size for uuid, size in used.items() if size is not None}
            self.latest = _most(*used.values())
            self.peak = _most(self.peak, self.latest)
            if self.latest is None and not self.peak:
                # The zero that was read before the job began is not its peak: that is unknown.
                self.peak = None
            self.device_peak = _most(self.device_peak, *map(_in_use, self.gpus))
            self.excess = self._find_excess()
            is_empty = not any(may_hold_memory(self._record, gpu, owners) for gpu in self.gpus)
            self.empty_since = (self.empty_since or time.monotonic()) if is_empty else None
            self._latest_owners = owners

    def start(
        self,
        period: float = _PERIOD,
        folder: Folder | None = None,
        tell: Callable[[str], None] = say,
        make_guard: "Callable[[], features.harm.Guard] | None" = None,
    ) -> None:
        """Sample in a thread until `stop`, and call `on_sample` once every period.

        Given the claims folder, the thread also keeps the claim's activity note there, and tells
        of the first stranger that joins an exclusive claim, and of a process that is not under MPS.
        `make_guard` is called in the thread, so that a short claim never imports its code.
        """
        self._activity = ActivityWriter(folder, self._record) if folder else None
        if not self.gpus:
            # A described machine has nothing to sample, but its claims have notes too.
            period, self.on_sample = SHORTEST_PAUSE, None
        lookout = _Lookout(self._record, self.gpus, folder) if folder else None

        def run() -> None:
            # A plain sleep costs half of what waiting on an Event does.
            _sleep(period)
            rest = DriverRest(self._backend, self._record.process)
            if make_guard and self.gpus and not self._is_stopped:
                # After an upgrade, its module may no longer fit this process.
                with contextlib.suppress(ImportError):
                    self.guard = make_guard()
            while not self._is_stopped:
                with self._lock:
                    if self.gpus and not self._is_suspended and rest.is_over():
                        self._look()
                        if self.guard and not self._is_stopped:
                            self.guard.look(self.excess)
                        rest.after_look(self.gpus)
                    self._count_idle_time()
                    readings = (self.gpus, self._latest_owners, self._sampled_at)
                    notices = lookout.look(*readings) if lookout and not self._is_stopped else ()
                for notice in filter(None, notices):
                    tell(notice)
                if self._activity:
                    self._activity.update(self._is_idle, self.peak or None, self.idle_seconds)
                if self.on_sample:
                    self.on_sample()
                _sleep(period)

        if self.gpus or folder:
            # A job that may start no more threads still runs, only unwatched.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=run, name="gpuselect-peak", daemon=True).start()

    def pids(self) -> set[int]:
        """All the processes that the driver listed at the last sample."""
        return set(self._owners.listed)

    def suspend(self) -> None:
        """Leave the driver alone until `carry_on`, because this idle process may be paused."""
        with self._lock:
            self._is_suspended = self._is_idle = True
            self._backend.close()

    def carry_on(self) -> None:
        self._is_suspended = False

    def stop(self) -> None:
        self._is_stopped = True
        if self._activity:
            self._activity.close()

    def finish(self) -> bool:
        """Stop, and take a last sample. Returns False if the driver did not answer in time."""
        self.stop()
        if not self.gpus:
            return True
        sampling = threading.Thread(target=self.sample, name="gpuselect-peak", daemon=True)
        # From 3.12, Python starts no thread as it exits.
        with contextlib.suppress(RuntimeError):
            sampling.start()
            sampling.join(_DRIVER_PATIENCE)
        return not sampling.is_alive()

    def _look(self) -> None:
        """Free memory is one cheap call, while a full sample grows with the GPU's processes."""
        with contextlib.suppress(GpuSelectError, OSError):
            now = time.monotonic()
            processes = 1 + max(len(gpu.processes or ()) for gpu in self.gpus)
            pause_each = (now - self._sampled_at) / processes
            if pause_each >= _LONGEST_PAUSE_EACH or (
                pause_each >= _SHORTEST_PAUSE_EACH and any(map(self._may_have_changed, self.gpus))
            ):
                self._sampled_at = now
                self.sample()
            if now >= self._next_idle_check:
                self._next_idle_check = now + _IDLE_CHECK_PERIOD
                loads = [
                    0 if self.used.get(gpu.uuid) == 0 else self._backend.utilization(gpu)
                    for gpu in self.gpus
                ]
                self._is_idle = all(load == 0 for load in loads)
                self.utilization = min(load or 0 for load in loads) if self._is_alone() else 0

    def _is_alone(self) -> bool:
        computing = (p.pid for gpu in self.gpus for p in gpu.processes or () if not p.graphics)
        owners = (self._owners.listed.get(pid) or Owner() for pid in computing)
        return all(self._record.id in owner.claims for owner in owners)

    def _count_idle_time(self) -> None:
        now = time.monotonic()
        if self._is_idle or self.latest is not None:
            seconds = (now - self._idle_counted_at) * self._is_idle
            self.idle_seconds = (self.idle_seconds or 0.0) + seconds
        self._idle_counted_at = now

    def _may_have_changed(self, gpu: Gpu) -> bool:
        return gpu.memory_free is None or self._backend.free_memory(gpu) != gpu.memory_free

    def _find_excess(self) -> Excess | None:
        since = self.excess.since if self.excess else time.monotonic()
        for gpu in self.gpus:
            used, budget = self.used.get(gpu.uuid, 0), self._record.budget(gpu.uuid)
            if budget and used > budget + BUDGET_SLACK:
                return Excess(gpu, used, budget, since)
        return None


class _Lookout:
    """Notices a stranger that joins an exclusive claim, and a process that is not under MPS."""

    def __init__(self, claim: ClaimRecord, gpus: Sequence[Gpu], folder: Folder) -> None:
        self._claim = claim
        self._folder = folder
        # The job is told of each of the two only once.
        self._checks_strangers = claim.budgets is None
        # Python claims inside the job would only say it again.
        self._checks_mps = bool(claim.mps_group) and isinstance(claim.holder, Command | Pool)
        # The PIDs on its GPUs that have been judged.
        self._familiar = {each.pid for gpu in gpus for each in gpu.processes or ()}
        # By PID, since when its processes that should be MPS clients have computed without that.
        self._outside_mps: dict[int, float] = {}

    def look(
        self, gpus: Sequence[Gpu], owners: Mapping[int, Owner], sampled_at: float
    ) -> tuple[str | None, ...]:
        """What to tell the job, from the latest sample."""
        stranger = self._stranger(gpus, owners) if self._checks_strangers else None
        outsider = self._outsider(gpus, owners, sampled_at) if self._checks_mps else None
        self._checks_strangers &= not stranger
        self._checks_mps &= not outsider
        return stranger, outsider

    def _stranger(self, gpus: Sequence[Gpu], owners: Mapping[int, Owner]) -> str | None:
        if newcomers := {pid for pid in owners if not owners[pid].claims} - self._familiar:
            self._familiar |= newcomers
            with contextlib.suppress(OSError, ImportError):
                return features.harm.stranger_notice(self._folder, self._claim, gpus, newcomers)
        return None

    def _outsider(
        self, gpus: Sequence[Gpu], owners: Mapping[int, Owner], sampled_at: float
    ) -> str | None:
        """CUDA itself says nothing when a client cannot reach its server."""
        clients = {pid for gpu in gpus for pid in gpu._mps_clients}
        self._outside_mps = {
            pid: self._outside_mps.get(pid, sampled_at)
            for pid, owner in owners.items()
            if self._claim.id in owner.claims and not owner.is_mps_server and pid not in clients
        }
        for pid, since in self._outside_mps.items():
            if sampled_at - since > _SECONDS_OUTSIDE_MPS:
                return (
                    f"process {pid} computes without its MPS server, so it takes turns on the GPU "
                    "and the driver does not limit its memory; it needs CUDA_MPS_PIPE_DIRECTORY "
                    "as gpuselect set it, and in a container that folder too"
                )
        return None


def _most(*sizes: int | None) -> int | None:
    return max((size for size in sizes if size is not None), default=None)


def _in_use(gpu: Gpu) -> int | None:
    whole = capacity(gpu)
    return None if whole is None or gpu.memory_free is None else max(0, whole - gpu.memory_free)
