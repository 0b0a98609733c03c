"""Reading what `safety` needs in order to judge a job."""

import math
import re
from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._claims.job_processes import find_owners
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu
from gpuselect._host_memory import host_room
from gpuselect._pausing import safety
from gpuselect._pausing.errors import CannotPauseError
from gpuselect._pausing.job import Job
from gpuselect._pausing.safety import GpuUse
from gpuselect._pausing.tmux import tmux_obstacle
from gpuselect._records import ClaimRecord, Process, holder_obstacle

_NO_USE = GpuUse(frozenset(), {}, None)


def obstacle_at_start(claim: ClaimRecord, gpus: Sequence[Gpu], backend: Backend) -> str | None:
    of_gpus = (backend.pause_obstacle([gpu]) for gpu in gpus)
    return holder_obstacle(claim) or next(filter(None, of_gpus), None)


def survey(job: Job, is_pausing: bool = False) -> GpuUse:
    """What the job has on the GPUs now. Raises CannotPauseError unless that is safe to move.

    With `is_pausing`, stopped processes are no obstacle, because the caller has stopped them.
    """
    gpus = job.backend.read().gpus
    claimed = [gpu for gpu in gpus if gpu.uuid in job.claim.gpus]
    if obstacle := obstacle_at_start(job.claim, claimed, job.backend):
        raise CannotPauseError(job.claim, obstacle, lasts=math.inf)
    if len(claimed) < len(job.claim.gpus):
        raise CannotPauseError(job.claim, "the driver does not list all of its GPUs")
    processes = job.processes()
    if job.claim.process and _processes.is_running(job.claim.process) is None:
        raise CannotPauseError(job.claim, "it runs in another container")
    # Resuming would continue it against its owner's wish, and the driver would hang on it now.
    if not is_pausing and (stopped := next(filter(_processes.is_stopped, processes), None)):
        raise CannotPauseError(job.claim, f"its process {stopped.pid} is stopped, as by Ctrl-Z")
    if other := next((each for each in job.others if each.process in processes), None):
        if other.id in job.claim.outer:
            raise CannotPauseError(job.claim, f"it is part of claim {other.id}, so pause that one")
        raise CannotPauseError(job.claim, f"it also holds claim {other.id}")

    use = _gpu_use(job, gpus, processes)
    if len(use.processes) > 1:
        job.write(seen_together=tuple(sorted(use.processes)))
    elif use.processes.intersection(job.note.seen_together):
        # What it imported from a process that has since ended could not be restored either.
        raise CannotPauseError(job.claim, safety.ONCE_SEVERAL_PROCESSES)
    if obstacle := use.obstacle or _outer_obstacle(job, use, gpus):
        raise CannotPauseError(job.claim, obstacle)
    if any(map(_uses_nccl, processes)):
        raise CannotPauseError(job.claim, safety.USES_NCCL)
    if obstacle := next(filter(None, map(tmux_obstacle, use.processes - job.unstopped())), None):
        raise CannotPauseError(job.claim, obstacle)
    refuse_if_host_is_full(job, use)
    return use


def refuse_if_host_is_full(job: Job, use: GpuUse) -> None:
    notes = (each.pause for each in job.others if each.pause)
    promised = sum(note.host_memory or 0 for note in notes if note.step == "pausing")
    size = sum(use.memory.values())
    for process in use.processes:
        if obstacle := safety.host_obstacle(size, host_room(process.pid), promised):
            raise CannotPauseError(job.claim, obstacle)


def is_on_gpu(job: Job) -> bool:
    """Whether the driver lists any of the job's processes on a GPU now."""
    return bool(_gpu_use(job, job.backend.read().gpus, job.processes()).processes)


def _gpu_use(job: Job, gpus: Sequence[Gpu], processes: Sequence[Process]) -> GpuUse:
    if not job.backend.is_real:
        return _NO_USE
    owners = find_owners(gpus, [], described=False)
    in_container = not _processes.in_host_namespace()
    use = safety.judge_gpu_use(processes, job.claim.gpus, gpus, owners, in_container)
    return use if use.processes or any(map(_may_use_cuda, processes)) else _NO_USE


def _outer_obstacle(job: Job, use: GpuUse, gpus: Sequence[Gpu]) -> str | None:
    """A worker with a claim of its own may share memory with the rest of the job that it is in."""
    for outer in job.others if use.processes else ():
        if outer.id in job.claim.outer and not outer.is_for_later_work:
            owners = find_owners(gpus, [outer], described=False).values()
            if count := len({each.process for each in owners if each.claims} - use.processes):
                return safety.several_processes(count + 1)
    return None


def _uses_nccl(process: Process) -> bool:
    """Each communicator has a Unix socket with such a name, whichever framework has made it."""
    sockets = re.findall(r" (\d+) \S*/nccl-socket-", _processes.read(process.pid, "net/unix"))
    if sockets and {f"socket:[{each}]" for each in sockets} & {
        *_processes.open_files(process.pid).values()
    }:
        return True
    # Up to PyTorch 2.14, a process group also shows before its first collective has made one.
    names = map(_processes.program_name, _processes.threads(process.pid))
    return any(name and name.startswith("pt_nccl_") for name in names)


def _may_use_cuda(process: Process) -> bool:
    libraries = _processes.read(process.pid, "maps")
    return not libraries or "/libcuda.so" in libraries
