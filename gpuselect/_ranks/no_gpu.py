"""Ranks that need no GPU: leaving them out of the rank map, and running them."""

import os
import time
from collections.abc import Collection, Sequence
from typing import NoReturn

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.job_processes import tag_process
from gpuselect._claims.no_gpu import claim_no_gpu
from gpuselect._claims.planning import Site
from gpuselect._devices.backend import NO_GPU
from gpuselect._devices.no_gpu import HIDING
from gpuselect._errors import UsageError
from gpuselect._jobs.become import become, find_command, users_environment
from gpuselect._messages import plural
from gpuselect._ranks.identity import siblings
from gpuselect._ranks.launchers import detect_rank
from gpuselect._ranks.reporter import Reporter
from gpuselect._ranks.roll_call import ranks_with_gpus
from gpuselect._scheduling.request import Request
from gpuselect._scheduling.requirements import time_limit
from gpuselect._settings import Settings
from gpuselect._supervisor.start import NewSupervisor

_POLL_PERIOD = 0.05


class RanksWithoutGpus:
    """As one rank of the launch sees them. All of a node's ranks make one at the same time."""

    def __init__(self, claimant: Claimant, numbers: Collection[int]) -> None:
        self._claimant, self._rank = claimant, detect_rank(claimant.environment)
        own, count = (self._rank.rank, self._rank.world_size) if self._rank else (0, 1)
        if count is not None and max(numbers) >= count:
            raise UsageError(
                f"--no-gpu-ranks names rank {max(numbers)}, but the job has "
                f"{plural(count, 'rank')}",
                "count from 0",
            )
        self.has_caller = own in numbers
        self._are_all = count == len(set(numbers))
        # The local ranks of the others on this node.
        self._with_gpus: list[int] = []
        if (ranks := claimant.ranks) and ranks.key:
            needs_gpu = not self.has_caller
            self._with_gpus = ranks_with_gpus(ranks.key, ranks.position, ranks.size, needs_gpu)

    def left_out(self) -> Claimant:
        """The caller, which needs a GPU, as if these ranks did not exist."""
        claimant, ranks = self._claimant, self._claimant.ranks
        if ranks is None or ranks.key is None:
            return claimant
        return claimant._replace(ranks=ranks.only(self._with_gpus))

    def run(
        self, command: Sequence[str], request: Request, settings: Settings, reporter: Reporter
    ) -> NoReturn:
        """Become the command, as one of these ranks."""
        path = find_command(command)
        supervisor = NewSupervisor(Site.of(settings, NO_GPU), reporter)
        # A launch's time counts from when it gets its GPUs, which only a node with some can know.
        knows_start = self._with_gpus or self._are_all
        seconds = time_limit(request, settings, not self._are_all) if knows_start else None
        while seconds is not None and self._others_wait_for_gpus():
            time.sleep(_POLL_PERIOD)
        grant = claim_no_gpu(self._claimant, seconds, settings)
        try:
            reporter.send_start()
            supervisor.supervise(grant)
            tag_process(os.getpid(), grant.record)
            become(path, command, users_environment() | HIDING, grant.files.descriptors())
        finally:
            grant.files.release()

    def _others_wait_for_gpus(self) -> bool:
        """Until a rank has its GPUs, it runs the same `gpuselect bind` as this process."""
        rank, ranks = self._rank, self._claimant.ranks
        pids = dict(siblings(rank.launcher, ranks.launcher)) if rank and ranks else {}
        lines = (_processes.read(pids[each], "cmdline") for each in pids.keys() & self._with_gpus)
        return any("\0gpuselect\0bind\0" in each and "\0--report-to=" in each for each in lines)
