"""What a job must not take over from its submitter: a rank's number, and a notebook's claim."""

import contextlib
import os
import re
from collections.abc import Mapping

from gpuselect import _processes
from gpuselect._claims.fence import changed, values_in, without_claim
from gpuselect._claims.matching import Match
from gpuselect._claims.prompts import has_prompt_in
from gpuselect._errors import UsageError
from gpuselect._ranks.identity import launcher_process
from gpuselect._ranks.launchers import Rank, enclosing_ranks

_OF_TORCH = (
    r"(LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    r"|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|ACCELERATE_\w+|OMP_NUM_THREADS"
)
_OF_MPI = (
    r"(OMPI|PRTE|PMIX?|HYDI|PALS|JSM_NAMESPACE|(MV2|MVP)_COMM)_\w+|MPI_LOCAL\w+|I_MPI_HYDRA_UUID"
)
# The other variables of a scheduler describe the allocation, in which the job does run.
_OF_A_STEP = (
    r"SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|STEP_?\w+|CPU_BIND\w*|SRUN_COMM_\w+)"
    r"|FLUX_(TASK_\w+|JOB_SIZE|PMI_\w+)|PMIX?_\w+|JSM_NAMESPACE_\w+"
)


def without_launchers(environment: Mapping[str, str]) -> tuple[dict[str, str], list[int]]:
    """The environment and the CPUs that the caller would have if it were no rank."""
    cpus, result = sorted(os.sched_getaffinity(0)), dict(environment)
    # A variable that is not even a number is not a launcher's.
    with contextlib.suppress(UsageError):
        for rank in enclosing_ranks(environment):
            launcher = launcher_process(rank.launcher, _processes.this_process(), environment)
            # torch's variables may also have been typed, to run one part of a launch by hand.
            is_typed = launcher and _processes.is_shell(launcher.pid)
            if rank.launcher.local_rank == "LOCAL_RANK" and is_typed and not rank.launcher.requires:
                continue
            before = _processes.environment(launcher.pid) if launcher else {}
            result = changed(result, values_in(before, _set_for(rank, result)))
            with contextlib.suppress(OSError):
                if launcher and before:
                    cpus = sorted(os.sched_getaffinity(launcher.pid))
    return result, cpus


def _set_for(rank: Rank, environment: Mapping[str, str]) -> list[str]:
    """The variables that this rank's launcher may have set."""
    pattern = _OF_A_STEP if rank.launcher.is_scheduler else _OF_MPI
    if rank.launcher.local_rank == "LOCAL_RANK":
        pattern = _OF_TORCH
    names = {name for name in environment if re.fullmatch(pattern, name)}
    # Job scripts often copy their launcher's numbers into torch's variables.
    numbers = {"RANK": str(rank.rank), "WORLD_SIZE": str(rank.world_size)}
    if numbers.items() <= environment.items():
        names |= {*numbers, "LOCAL_RANK"}
    # No rank has such a number, so this is the user's own, such as the rank of an adapter.
    if rank.launcher.rank == "RANK" and rank.rank >= (rank.world_size or rank.rank + 1):
        names.discard("RANK")
    return list(names)


def outside_interactive_claim(match: Match) -> Mapping[str, str] | None:
    """The environment without the caller's claim, if that is a notebook's or a typed-in shell's.

    Such a claim is for the work at that prompt. A reservation is made in order to put jobs into it.
    """
    claim = match.outer
    if claim is None or claim.is_reservation:
        return None
    if not has_prompt_in(claim, [_processes.this_process()]):
        return None
    return without_claim(match.environment, claim)
