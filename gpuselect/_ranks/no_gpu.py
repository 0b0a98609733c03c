"""Ranks that need no GPU: leaving them out of the rank map, and running them."""

import contextlib
import os
import select
from collections.abc import Collection, Sequence
from typing import NoReturn

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.job_processes import SUPERVISOR_NAME
from gpuselect._detaching import detach, reap
from gpuselect._devices.backend import NO_GPU_MASKS
from gpuselect._errors import UsageError
from gpuselect._jobs.become import become, find_command, users_environment
from gpuselect._messages import plural
from gpuselect._ranks.launchers import detect_rank
from gpuselect._ranks.reporter import Reporter
from gpuselect._ranks.roll_call import ranks_with_gpus


def without_ranks(claimant: Claimant, numbers: Collection[int]) -> Claimant | None:
    """The claimant as if the ranks with these numbers did not exist. None if it is one of them."""
    rank = detect_rank(claimant.environment)
    own, count = (rank.rank, rank.world_size) if rank else (0, 1)
    if count is not None and max(numbers) >= count:
        raise UsageError(
            f"--no-gpu-ranks names rank {max(numbers)}, but the job has {plural(count, 'rank')}; "
            "count from 0"
        )
    needs_gpu, ranks = own not in numbers, claimant.ranks
    if ranks is None or ranks.key is None:
        return claimant if needs_gpu else None
    local_ranks = ranks_with_gpus(ranks.key, ranks.position, ranks.size, needs_gpu)
    return claimant._replace(ranks=ranks.only(local_ranks)) if needs_gpu else None


def run_without_gpu(command: Sequence[str], reporter: Reporter) -> NoReturn:
    path = find_command(command)
    reporter.send_start()
    # It has no claim and so no supervisor, but the wrapper must hear of its end.
    with contextlib.suppress(OSError):
        end = _processes.open_pidfd(os.getpid())

        def report_end() -> None:
            select.select([end], [], [])
            reporter.close()

        reap(detach(SUPERVISOR_NAME, report_end, [end, reporter.descriptor]))
    become(path, command, users_environment() | NO_GPU_MASKS, ())
