"""Bringing a job back, from a finished pause or from any step at which one was cut off."""

import math
import os
import threading
import time
from collections.abc import Callable

from gpuselect import _processes
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.place import Place
from gpuselect._devices.gpu import short_name
from gpuselect._errors import CudaError, GpuBusyError
from gpuselect._interrupts import interruptible, uninterrupted
from gpuselect._messages import say
from gpuselect._pausing import stopping
from gpuselect._pausing.checkpoint import ProcessState
from gpuselect._pausing.errors import RestoreFailedError
from gpuselect._pausing.guard import guarded
from gpuselect._pausing.job import Job
from gpuselect._pausing.safety import room_to_restore
from gpuselect._pausing.survey import is_on_gpu
from gpuselect._records import Command
from gpuselect._scheduling.request import Request
from gpuselect._units import format_size

_POLL_PERIOD = 0.25


def resume(
    job: Job,
    timeout: float | None = None,
    tell: Callable[[str], None] | None = None,
    is_wanted_again: Callable[[], bool] = lambda: False,
) -> None:
    """Wait for the job's GPUs, and restore it. Call it with `job.control`.

    `tell` gets the waiting messages in place of stderr. `is_wanted_again` is asked once the GPUs
    are granted, and makes the job give them up again before any memory has moved.
    """
    if job.note.step == "failed":
        raise RestoreFailedError(job.claim.id)
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with uninterrupted():
        try:
            while job.note.step:
                job.begin("resuming")
                if job.is_set_aside:
                    _get_gpus(job, deadline, tell, is_wanted_again)
                if not job.is_set_aside and job.take_back():
                    bring_back(job)
        finally:
            if job.is_set_aside and job.note.step == "resuming":
                job.write(step="paused")


def _get_gpus(
    job: Job,
    deadline: float,
    tell: Callable[[str], None] | None,
    is_wanted_again: Callable[[], bool],
) -> None:
    """Queue once. The claim is set aside again if its GPUs are wanted or have no room."""
    _wait_in_queue(job, deadline, tell)
    job.refresh()
    if is_wanted_again():
        job.set_aside()
    elif shortage := _shortage(job):
        job.set_aside()
        (tell or say)(f"waiting for room: {shortage}")
        _wait_for_room(job, deadline)


def bring_back(job: Job) -> None:
    """Undo a pause, while the claim holds its GPUs. Without room there, the claim is set aside."""
    state = _restore(job)
    if state == "running":
        stopping.carry_on(job.processes())
        job.end_pause()
        return
    if state == "failed":
        job.write(step="failed")
        # A restore that fails halfway may leave memory on the GPU.
        if not is_on_gpu(job):
            job.set_aside()
        raise RestoreFailedError(job.claim.id)
    job.set_aside()
    job.write(step="paused")


def _restore(job: Job) -> ProcessState:
    process = job.note.gpu_process
    if process is None:
        return "running"
    try:
        state = job.transfer(process).move_back(
            has_room=lambda: not _shortage(job), is_on_gpu=lambda: is_on_gpu(job)
        )
    except CudaError:
        # The size is noted before the checkpoint, so without a size no memory has moved.
        if job.note.gpu_memory and _processes.is_running(process):
            raise
        return "running"
    # If that process has ended, the job's other processes are continued, so that they notice.
    return state if _processes.is_running(process) else "running"


def _shortage(job: Job) -> str | None:
    """How the driver's free memory falls short of what a restore needs, if it does."""
    sizes = dict(job.note.gpu_memory)
    for gpu in job.read_gpus() if sizes else ():
        needed = room_to_restore(sizes[gpu.uuid], gpu) if gpu.uuid in sizes else 0
        if (gpu.memory_free or 0) < needed:
            free = format_size(gpu.memory_free)
            return f"GPU {short_name(gpu)} has {free} free, and the job needs {format_size(needed)}"
    return None


def _wait_in_queue(job: Job, deadline: float, tell: Callable[[str], None] | None) -> None:
    sizes = dict(job.note.gpu_memory)
    request = Request(
        min_free=min(sizes.get(uuid, 0) for uuid in job.claim.gpus) or None,
        timeout=None if math.isinf(deadline) else max(0.0, deadline - time.monotonic()),
        backend=job.backend.name,
    )
    claimant = Claimant(Command, _processes.this_process(), os.environ, resumes=job.claim)
    place = Place(tell)
    try:
        with guarded(job, when_ended=place.withdraw):
            acquire(request, claimant, job.settings, place).files.close()
    finally:
        place.leave()


def _wait_for_room(job: Job, deadline: float) -> None:
    has_ended = threading.Event()
    with guarded(job, when_ended=has_ended.set):
        while not has_ended.is_set() and (shortage := _shortage(job)):
            if time.monotonic() >= deadline:
                raise GpuBusyError(
                    f"{shortage}", "it stays paused, so resume it when there is room"
                )
            with interruptible():
                time.sleep(_POLL_PERIOD)
    job.refresh()
