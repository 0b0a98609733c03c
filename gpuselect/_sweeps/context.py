"""What a job takes over from the process that submitted it, besides folder and environment."""

import contextlib
import functools
import hashlib
import json
import os
import re
import resource
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gpuselect import __version__
from gpuselect._base import proc
from gpuselect._base.config import CLAIM_VARIABLE
from gpuselect._base.errors import UsageError
from gpuselect._base.units import KIB, format_size
from gpuselect._claims import fence
from gpuselect._claims.fence import changed, values_in, without_claim
from gpuselect._claims.job_processes import has_prompt_in, is_interactive_shell
from gpuselect._claims.launchers import Rank, enclosing_ranks, launcher_process
from gpuselect._claims.matching import Match
from gpuselect._devices.backend import NO_GPU_VARIABLES, Backend
from gpuselect._sweeps.job import HIDDEN_MASKS_VARIABLE, JOB_VARIABLES, Order, first_line
from gpuselect._sweeps.journal import Submission

_CAP_SYS_NICE, _CAP_SYS_RESOURCE = 23, 24
_LIMITS = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "STACK")
# These decide which GPUs, claims folder and site file the dispatcher itself sees.
_DISPATCHER_VARIABLES = ("GPUSELECT_", "LD_", "OCL_", "NVML_", "CUDA_MPS_PIPE", "HSA_OVERRIDE")
# These only describe the claim or the job from which the jobs were submitted.
_CLAIM_VARIABLES = (CLAIM_VARIABLE, fence.VARIABLE, "GPUSELECT_UNDO", "GPUSELECT_MEMORY_FRACTION")
_SUBMITTER_VARIABLES = (*_CLAIM_VARIABLES, *JOB_VARIABLES)
# The umask can be read only by changing it.
_umask_lock = threading.Lock()


def read_inheritance() -> dict[str, Any]:
    with _umask_lock:
        umask = os.umask(0o077)
        os.umask(umask)
    return {
        "umask": umask,
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "cpus": sorted(os.sched_getaffinity(0)),
        "limits": {
            name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}")) for name in _LIMITS
        },
    }


def take_cpus(inheritance: Mapping[str, Any]) -> None:
    """Move the calling thread to the submitter's CPUs."""
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, inheritance["cpus"])


def pass_on(inheritance: Mapping[str, Any], pid: int) -> None:
    """Give a job the submitter's niceness and limits, as far as this process is allowed to."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, inheritance["nice"])
    # The job's shell sets the limit on file sizes itself, once it has written to the journal.
    for name in inheritance["limits"].keys() - {"FSIZE"}:
        stored = inheritance["limits"][name]
        limits = stored if _may_raise(_CAP_SYS_RESOURCE) else _within_own(name, stored)
        soft, hard = (resource.RLIM_INFINITY if is_unlimited(each) else each for each in limits)
        with contextlib.suppress(OSError, ValueError):
            resource.prlimit(pid, getattr(resource, f"RLIMIT_{name}"), (soft, hard))


def obstacle_to_starting(submission: Submission) -> str | None:
    """Why this process must not start these jobs: they would get its niceness or its limits."""
    if obstacle := file_size_obstacle(submission):
        return obstacle
    inheritance = submission.order.inheritance
    if submission.order.hosts:
        return None
    # Some limits come out differently at each boot, so after one the jobs take what there is.
    if submission.order.submitted < time.time() - time.clock_gettime(time.CLOCK_BOOTTIME):
        return None
    remedy = (
        "run `gpuselect wait` in a shell like the one that submitted them, or submit them again"
    )
    if os.getpriority(os.PRIO_PROCESS, 0) > inheritance["nice"] and not _may_raise(_CAP_SYS_NICE):
        return f"the jobs would get the lower priority of this command; {remedy}"
    for name, (soft, _) in inheritance["limits"].items():
        if _within_own(name, [soft]) != [soft] and not _may_raise(_CAP_SYS_RESOURCE):
            return f"the jobs would get the lower limit RLIMIT_{name} of this command; {remedy}"
    return None


def _within_own(name: str, limits: Sequence[int]) -> list[int]:
    most = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[1]
    if is_unlimited(most):
        return list(limits)
    return [most if is_unlimited(each) else min(each, most) for each in limits]


@functools.cache
def _may_raise(capability: int) -> bool:
    masks = proc.values(os.getpid(), "status", "CapEff:")
    return any(int(each, 16) >> capability & 1 for each in masks)


def lift_soft_limits() -> None:
    """The limits of the shell that started a dispatcher are meant for that shell's jobs only."""
    # The limit on the stack is also the size of each thread's, so it stays.
    for name in set(_LIMITS) - {"CORE", "STACK"}:
        with contextlib.suppress(OSError, ValueError):
            limit = getattr(resource, f"RLIMIT_{name}")
            hard = resource.getrlimit(limit)[1]
            resource.setrlimit(limit, (hard, hard))


def context_name(order: Order, backend: Backend) -> str:
    """Submissions share a dispatcher only if this is the same for them.

    A job stays in its dispatcher's container, cgroup and groups, and cannot raise its priority or
    hard limits above the dispatcher's. So a job from one Slurm allocation, say, must not be
    started by a dispatcher from another.
    """
    environment, inheritance = order.environment, order.inheritance
    facts: list[object] = [sys.executable, __version__, os.getegid(), sorted(os.getgroups())]
    # Release 0.2 may start a dispatcher for any context that it sees, and would miss format 2.
    facts.append(order.format)
    if order.hosts:
        # These decide which ssh runs, and with which keys.
        facts.append([environment.get(name) for name in ("PATH", "HOME", "SSH_AUTH_SOCK")])
    # Two machines can have one name and one home folder, but never one boot ID.
    facts += [proc.boot_id(), sys.getfilesystemencoding(), inheritance["nice"]]
    facts += [[hard for _, hard in inheritance["limits"].values()]]
    facts += sorted(
        (name, value)
        for name, value in environment.items()
        if name.startswith(_DISPATCHER_VARIABLES) and name not in _SUBMITTER_VARIABLES
    )
    facts += [environment.get(name) for name in backend.masks_that_limit_reading()]
    facts += [proc.link("self", f"ns/{kind}") for kind in ("mnt", "pid", "net")]
    facts.append(proc.read("self", "cgroup"))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


# Keeping a journal within `ulimit -f`, which a process cannot raise past its hard limit.

# What one short run of a job adds to the journal, with some room to spare.
_ROOM_FOR_A_RUN = KIB


def is_unlimited(limit: int) -> bool:
    """No limit is -1 up to Python 3.14 and 2**64 - 1 after it, and a journal may hold either."""
    return not 0 <= limit < 2**63


def refuse_if_too_large(order: Order, commands: Sequence[str | list[str]]) -> None:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    if is_unlimited(limit):
        return
    size = len(first_line(order, [("0" * 8, each) for each in commands]))
    size += _ROOM_FOR_A_RUN * (len(commands) + 1)
    if size > limit:
        raise UsageError(
            f"the record of these jobs takes about {format_size(size)}, but `ulimit -f` allows "
            f"{format_size(limit)} for a file",
            "submit them from a shell without that limit, and put `ulimit -f` in the jobs' own "
            "lines",
        )


def file_size_obstacle(submission: Submission) -> str | None:
    """Why this process could not record the ends of the running jobs, and one more job."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    room = _ROOM_FOR_A_RUN * (len(submission.running) + 1)
    if is_unlimited(limit) or os.path.getsize(submission.journal) + room <= limit:
        return None
    return (
        f"{submission.journal} has reached the {format_size(limit)} that `ulimit -f` allows; "
        "run `gpuselect wait` in a shell without that limit"
    )


# What a job must not take over from its submitter: a rank's number, and a notebook's claim.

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
            launcher = launcher_process(rank.launcher, proc.this_process(), environment)
            # torch's variables may also have been typed, to run one part of a launch by hand.
            is_typed = launcher and proc.is_shell(launcher.pid)
            if rank.launcher.local_rank == "LOCAL_RANK" and is_typed and not rank.launcher.requires:
                continue
            before = proc.environment(launcher.pid) if launcher else {}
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
    if not has_prompt_in(claim, [proc.this_process()]):
        return None
    return without_claim(match.environment, claim)


def hide_gpus(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that show a job no GPU."""
    return NO_GPU_VARIABLES | {
        HIDDEN_MASKS_VARIABLE: json.dumps(values_in(environment, NO_GPU_VARIABLES))
    }


def with_gpus_shown(environment: Mapping[str, str]) -> dict[str, str]:
    """What such a job submits may use all the GPUs that its own submitter could see."""
    before = json.loads(environment.get(HIDDEN_MASKS_VARIABLE, "{}"))
    # A mask that the job has set itself stays.
    hidden = [name for name in before if environment.get(name) == NO_GPU_VARIABLES.get(name)]
    return changed(environment, values_in(before, hidden) | {HIDDEN_MASKS_VARIABLE: None})


# Telling which script a command is a part of, so that a script can wait for just its own jobs.


def enclosing_scripts() -> list[str]:
    """Names for this process and those that it runs in, nearest first.

    They end below a shell that somebody types in, and with the session: what different scripts
    merely have in common, such as sshd or cron, is no script.
    """
    names, session = [], os.getsid(0)
    for process in proc.lineage(os.getpid()):
        if proc.session(process.pid) != session or is_interactive_shell(process.pid):
            break
        names.append(f"{process.space[:8]}.{process.pid}.{process.start}")
    return names
