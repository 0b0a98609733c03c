"""What a job takes over from the process that submitted it, besides folder and environment."""

import contextlib
import functools
import hashlib
import os
import resource
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from gpuselect import __version__, _processes
from gpuselect._claims import fence
from gpuselect._config import CLAIM_VARIABLE
from gpuselect._devices.backend import Backend
from gpuselect._sweeps.file_size import file_size_obstacle, is_unlimited
from gpuselect._sweeps.job_variables import JOB_VARIABLES
from gpuselect._sweeps.order import Order
from gpuselect._sweeps.submission import Submission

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
    masks = _processes.values(os.getpid(), "status", "CapEff:")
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
    facts += [_processes.boot_id(), sys.getfilesystemencoding(), inheritance["nice"]]
    facts += [[hard for _, hard in inheritance["limits"].values()]]
    facts += sorted(
        (name, value)
        for name, value in environment.items()
        if name.startswith(_DISPATCHER_VARIABLES) and name not in _SUBMITTER_VARIABLES
    )
    facts += [environment.get(name) for name in backend.masks_that_limit_reading()]
    facts += [_processes.link("self", f"ns/{kind}") for kind in ("mnt", "pid", "net")]
    facts.append(_processes.read("self", "cgroup"))
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]
