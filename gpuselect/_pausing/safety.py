"""Judging whether a job is known to come back from a pause. These functions read nothing.

An obstacle is a reason against pausing, worded to follow "cannot be paused: ".
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuselect._devices.gpu import Gpu, capacity, short_name
from gpuselect._host_memory import HostRoom
from gpuselect._records import Process
from gpuselect._scheduling.load import driver_overhead, unexplained_memory
from gpuselect._scheduling.snapshot import Owner
from gpuselect._units import GIB, MIB, format_size

# What must stay free beside the job's memory: on a GPU for a restore, on the host for a pause.
_GPU_MARGIN = 512 * MIB
_HOST_MARGIN = GIB // 2
_HOST_MARGIN_SHARE = 0.05

_SHARING = "memory that they share by IPC could not be brought back"
ONCE_SEVERAL_PROCESSES = f"several of its processes have used CUDA together, and {_SHARING}"
USES_NCCL = "it has an NCCL process group, whose watchdog would take a pause for a time-out"


class GpuUse(NamedTuple):
    """What the driver shows of one job."""

    # Its processes that have a context on a GPU.
    processes: frozenset[Process]
    # Their memory, by the GPU's UUID.
    memory: Mapping[str, int]
    obstacle: str | None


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
