"""Whether a job is known to come back from a pause."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.host_memory import HostRoom, host_room
from gpuselect._base.records import ClaimRecord, Process, holder_obstacle
from gpuselect._base.units import GIB, MIB, format_size
from gpuselect._claims.job_processes import find_owners
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu, capacity, short_name
from gpuselect._pausing.job import CannotPauseError, PausableJob, tmux_obstacle
from gpuselect._scheduling.load import Owner, driver_overhead, unexplained_memory


class GpuUse(NamedTuple):
    """What the driver shows of one job."""

    # Its processes that have a context on a GPU.
    processes: frozenset[Process]
    # Their memory, by the GPU's UUID.
    memory: Mapping[str, int]
    obstacle: str | None


_NO_USE = GpuUse(frozenset(), {}, None)
_SHARING = "memory that they share by IPC could not be brought back"


def obstacle_at_start(claim: ClaimRecord, gpus: Sequence[Gpu], backend: Backend) -> str | None:
    of_gpus = (backend.pause_obstacle([gpu]) for gpu in gpus)
    return holder_obstacle(claim) or next(filter(None, of_gpus), None)


def survey(job: PausableJob, is_pausing: bool = False) -> GpuUse:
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
    if job.claim.process and proc.is_running(job.claim.process) is None:
        raise CannotPauseError(job.claim, "it runs in another container")
    # Resuming would continue it against its owner's wish, and the driver would hang on it now.
    if not is_pausing and (stopped := next(filter(proc.is_stopped, processes), None)):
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
        obstacle = f"several of its processes have used CUDA together, and {_SHARING}"
        raise CannotPauseError(job.claim, obstacle)
    if obstacle := use.obstacle or _outer_obstacle(job, use, gpus):
        raise CannotPauseError(job.claim, obstacle)
    if any(map(_uses_nccl, processes)):
        obstacle = "it has an NCCL process group, whose watchdog would take a pause for a time-out"
        raise CannotPauseError(job.claim, obstacle)
    if obstacle := next(filter(None, map(tmux_obstacle, use.processes - job.unstopped())), None):
        raise CannotPauseError(job.claim, obstacle)
    refuse_if_host_is_full(job, use)
    return use


def refuse_if_host_is_full(job: PausableJob, use: GpuUse) -> None:
    notes = (each.pause for each in job.others if each.pause)
    promised = sum(note.host_memory or 0 for note in notes if note.step == "pausing")
    size = sum(use.memory.values())
    for process in use.processes:
        if obstacle := host_obstacle(size, host_room(process.pid), promised):
            raise CannotPauseError(job.claim, obstacle)


def is_on_gpu(job: PausableJob) -> bool:
    """Whether the driver lists any of the job's processes on a GPU now."""
    return bool(_gpu_use(job, job.backend.read().gpus, job.processes()).processes)


def _gpu_use(job: PausableJob, gpus: Sequence[Gpu], processes: Sequence[Process]) -> GpuUse:
    if not job.backend.is_real:
        return _NO_USE
    owners = find_owners(gpus, [], described=False)
    in_container = not proc.in_host_namespace()
    use = judge_gpu_use(processes, job.claim.gpus, gpus, owners, in_container)
    return use if use.processes or any(map(_may_use_cuda, processes)) else _NO_USE


def _outer_obstacle(job: PausableJob, use: GpuUse, gpus: Sequence[Gpu]) -> str | None:
    """A worker with a claim of its own may share memory with the rest of the job that it is in."""
    for outer in job.others if use.processes else ():
        if outer.id in job.claim.outer and not outer.is_for_later_work:
            owners = find_owners(gpus, [outer], described=False).values()
            if count := len({each.process for each in owners if each.claims} - use.processes):
                return several_processes(count + 1)
    return None


def _uses_nccl(process: Process) -> bool:
    """Each communicator has a Unix socket with such a name, whichever framework has made it."""
    sockets = re.findall(r" (\d+) \S*/nccl-socket-", proc.read(process.pid, "net/unix"))
    files = set(proc.open_files(process.pid).values()) if sockets else set()
    if any(f"socket:[{each}]" in files for each in sockets):
        return True
    # Up to PyTorch 2.14, a process group also shows before its first collective has made one.
    names = map(proc.program_name, proc.threads(process.pid))
    return any(name and name.startswith("pt_nccl_") for name in names)


def _may_use_cuda(process: Process) -> bool:
    libraries = proc.read(process.pid, "maps")
    return not libraries or "/libcuda.so" in libraries


# Judging whether a job is known to come back from a pause. These functions read nothing.
#
# An obstacle is a reason against pausing, worded to follow "cannot be paused: ".

# What must stay free beside the job's memory: on a GPU for a restore, on the host for a pause.
_GPU_MARGIN = 512 * MIB
_HOST_MARGIN = GIB // 2
_HOST_MARGIN_SHARE = 0.05


def judge_gpu_use(
    job: Sequence[Process],
    claimed: Sequence[str],
    gpus: Sequence[Gpu],
    owners: Mapping[int, Owner],
    in_container: bool,
) -> GpuUse:
    """`gpus` are all of the machine's, and `owners` the processes on them that could be found."""
    own = {pid: owner.process for pid, owner in owners.items() if owner.process in job}
    processes: set[Process] = set()
    memory: dict[str, int] = {}
    obstacles: list[str] = []
    for gpu in gpus:
        name = f"GPU {short_name(gpu)}"
        listed = [each for each in gpu.processes or () if each.pid in own]
        processes.update(filter(None, (own[each.pid] for each in listed)))
        if listed:
            memory[gpu.uuid] = sum(each.memory or 0 for each in listed)
        if listed and gpu.uuid not in claimed:
            obstacles.append(f"it also uses {name}, which is not part of this claim")
        elif any(each.graphics for each in listed):
            obstacles.append(f"it draws graphics on {name}")
        elif gpu.uuid in claimed and not _shows_memory(gpu, own, owners, in_container):
            obstacles.append(f"the driver does not show how much memory it holds on {name}")
    if len(processes) > 1:
        obstacles.insert(0, several_processes(len(processes)))
    return GpuUse(frozenset(processes), memory, next(iter(obstacles), None))


def several_processes(count: int) -> str:
    return f"{count} of its processes use CUDA, and {_SHARING}"


def _shows_memory(
    gpu: Gpu, own: Mapping[int, object], owners: Mapping[int, Owner], in_container: bool
) -> bool:
    if gpu.processes is None or gpu.memory_free is None:
        return False
    if listed := [each for each in gpu.processes if each.pid in own]:
        return all(each.memory is not None for each in listed)
    # The job seems to hold nothing. But in a container it may be listed under another PID.
    has_strangers = any(each.pid not in owners and not each.graphics for each in gpu.processes)
    has_hidden_use = not gpu.processes and unexplained_memory(gpu, owners) > driver_overhead(gpu)
    return not (in_container and (has_strangers or has_hidden_use))


def host_obstacle(size: int, room: HostRoom, promised: int = 0) -> str | None:
    """`promised` is the host memory that other pauses, now under way, are about to take."""
    left = max(0, room.size - promised)
    if not size or size + _HOST_MARGIN + size * _HOST_MARGIN_SHARE <= left:
        return None
    where = "its cgroup's memory limit leaves" if room.is_cgroup else "the host's free memory is"
    return f"it holds {format_size(size)} of GPU memory, and {where} only {format_size(left)}"


def room_to_restore(size: int, gpu: Gpu) -> int:
    """The free memory that a GPU must show before `size` bytes are restored onto it."""
    # A job that nearly fills its GPU must still be able to come back to an empty one.
    spare = max(0, (capacity(gpu) or 0) - size)
    return size + min(_GPU_MARGIN, spare // 2)
