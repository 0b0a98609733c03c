"""The steps of a pause. `resume.bring_back` can undo them from any point."""

import math
import time

from gpuselect._errors import CudaError
from gpuselect._interrupts import uninterrupted
from gpuselect._pausing import stopping
from gpuselect._pausing.errors import CannotPauseError
from gpuselect._pausing.job import Job
from gpuselect._pausing.resume import bring_back
from gpuselect._pausing.safety import GpuUse
from gpuselect._pausing.survey import is_on_gpu, refuse_if_host_is_full, survey
from gpuselect._pausing.tmux import tmux_obstacle
from gpuselect._pausing.transfer import LOCK_TIMEOUT
from gpuselect._records import Process, ResumedBy
from gpuselect._store import clock

# How long the driver may go on listing a process after its checkpoint.
_FREEING_TIME = 5.0
# Each attempt holds the job up, so one that the driver has refused is not repeated at once.
_RETRY_TIME = 60.0


def pause(job: Job, resumed_by: ResumedBy) -> None:
    """Move the job's memory out, and then give up its GPUs. Call it with `job.control`.

    If it raises, the job runs on as before.
    """
    if resumed_by != "cell" and (obstacle := tmux_obstacle(job.claim.process)):
        raise CannotPauseError(job.claim, obstacle)
    use = survey(job)
    with uninterrupted():
        job.begin("pausing", resumed_by=resumed_by, paused_since=clock.time_of(job.claim))
        try:
            _move_out(job, use)
            job.set_aside()
        except BaseException:
            bring_back(job)
            raise
        job.write(step="paused")


def _move_out(job: Job, use: GpuUse) -> None:
    # The other processes are stopped first, so that none of them starts to use a GPU meanwhile.
    job.stop(but=_only_process(use))
    # A job that had no GPU memory may have taken some just before it stopped.
    if process := _only_process(use) or _only_process(survey(job, is_pausing=True)):
        job.write(gpu_process=process)
        stopping.carry_on([process])
        try:
            job.transfer(process).move_out(when_locked=lambda: _record_memory(job))
        except CudaError as error:
            raise _explain(job, error) from error
    job.stop()
    _wait_until_freed(job)


def _only_process(use: GpuUse) -> Process | None:
    return next(iter(use.processes), None)


def _record_memory(job: Job) -> None:
    """Judge the job once more, now that its memory can no longer grow."""
    use = survey(job, is_pausing=True)
    job.write(gpu_memory=tuple(use.memory.items()), host_memory=sum(use.memory.values()))
    # Of two jobs that are paused at the same moment, at least one now sees the other's size.
    job.refresh()
    refuse_if_host_is_full(job, use)


def _wait_until_freed(job: Job) -> None:
    deadline = time.monotonic() + _FREEING_TIME
    while is_on_gpu(job):
        if time.monotonic() > deadline:
            raise CannotPauseError(job.claim, "the driver did not free its GPU memory", math.inf)
        time.sleep(0.01)


def _explain(job: Job, error: CudaError) -> CannotPauseError:
    if error.name == "CUDA_ERROR_NOT_SUPPORTED":
        obstacle = "the driver cannot move its memory, most likely because it uses managed memory"
        return CannotPauseError(job.claim, obstacle, math.inf)
    if error.name in ("CUDA_ERROR_NOT_READY", "CUDA_ERROR_TIMEOUT"):
        obstacle = f"its work on the GPU did not finish within {LOCK_TIMEOUT:g} s"
        return CannotPauseError(job.claim, obstacle, _RETRY_TIME)
    return CannotPauseError(job.claim, error.cause, _RETRY_TIME)
