"""The processes of a submitted job that are still there once its command has ended."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuselect import _processes
from gpuselect._claims.job_processes import Membership, processes_of
from gpuselect._claims.peak import PeakMeter
from gpuselect._records import ClaimRecord, Process

# A trainer takes a while to reach the GPU. It counts as on its way there until it has spent less
# than this part of this many seconds on a processor.
_BUSY_PART, _SECONDS_WATCHED = 0.02, 5.0
# A process's helpers, such as `tee`, end by themselves within this time of its end.
SECONDS_TO_FOLLOW = 1.0


class Leftovers:
    """`candidates` gives the only PIDs that can be the job's, or None if any can be."""

    def __init__(
        self,
        claim: ClaimRecord,
        meter: PeakMeter,
        other_claims: Callable[[], list[ClaimRecord]],
        candidates: Callable[[], Iterable[int] | None],
    ) -> None:
        self._claim = claim
        self._meter = meter
        self._other_claims = other_claims
        self._candidates = candidates
        # Those that were on a GPU at the last search.
        self._on_gpu: list[Process] = []
        self._orphan_since: dict[Process, float] = {}
        # When each was last seen to be busy, and its processor time then.
        self._last_busy: dict[Process, tuple[float, float]] = {}

    def find(self) -> list[Process]:
        """A command with a claim of its own is another job, and a daemon off the GPU is none."""
        inner = [each for each in self._other_claims() if self._claim.id in each.outer]
        other_jobs = Membership(each for each in inner if each.is_command)
        found = processes_of(self._claim, inner, self._candidates())
        found = [each for each in found if not other_jobs.claims_of(each.pid)]
        self._meter.sample()
        self._on_gpu = list(filter(self._is_on_gpu, found))
        daemons = {each.pid for each in found if _processes.is_daemon(each.pid)}
        return [p for p in found if p in self._on_gpu or _processes.session(p.pid) not in daemons]

    def are_at_work(self, processes: Sequence[Process]) -> bool:
        """Call it with each result of `find`."""
        are_busy = list(map(self._is_busy, processes))
        return bool(self._on_gpu) or any(are_busy)

    def at_own_work(self, processes: Sequence[Process]) -> Iterator[Process]:
        """The orphans whose failure is the job's. A helper may well fail as its parent ends."""
        now = time.monotonic()
        for process in processes:
            if (found := _processes.stat(process.pid)) and found.parent == os.getpid():
                seconds = now - self._orphan_since.setdefault(process, now)
                if process in self._on_gpu or seconds > SECONDS_TO_FOLLOW:
                    yield process

    def _is_on_gpu(self, process: Process) -> bool:
        if self._meter.gpus and self._meter.latest is None:
            # The driver does not say whose memory is whose, as in some containers.
            return _processes.has_loaded_cuda(process.pid)
        return process.pid in self._meter.pids()

    def _is_busy(self, process: Process) -> bool:
        found, now = _processes.stat(process.pid), time.monotonic()
        if found is None:
            return False
        used = (found.user_ticks + found.system_ticks) / os.sysconf("SC_CLK_TCK")
        since, used_then = self._last_busy.setdefault(process, (now, used))
        # The state D is a wait for a disk or a file server.
        if found.state == "D" or used - used_then >= _BUSY_PART * _SECONDS_WATCHED:
            since, _ = self._last_busy[process] = now, used
        return now - since < _SECONDS_WATCHED
