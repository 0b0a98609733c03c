"""Pausing a job and bringing it back, step by step."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from gpuselect._base import clock, proc
from gpuselect._base.errors import CudaError, GpuBusyError, GpuSelectError
from gpuselect._base.interrupts import interruptible, uninterrupted
from gpuselect._base.messages import say, say_once
from gpuselect._base.records import ClaimRecord, Command, PauseNote, Process, ResumedBy
from gpuselect._base.units import format_size
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.place import Place
from gpuselect._claims.site import Site, read_waiters
from gpuselect._devices.gpu import short_name
from gpuselect._pausing.job import (
    CannotPauseError,
    PausableJob,
    RestoreFailedError,
    open_job,
    tmux_obstacle,
)
from gpuselect._pausing.safety import (
    GpuUse,
    is_on_gpu,
    refuse_if_host_is_full,
    room_to_restore,
    survey,
)
from gpuselect._pausing.transfer import LOCK_TIMEOUT, ProcessState, carry_on, has_fatal_signal
from gpuselect._scheduling.request import Request
from gpuselect._store.pausing import has_record
from gpuselect._store.scan import scan
from gpuselect._store.waiters import withdraw
from gpuselect._supervisor.ending import CANCEL_GRACE, has_program

# The steps of a pause. `bring_back` can undo them from any point.

# How long the driver may go on listing a process after its checkpoint.
_FREEING_TIME = 5.0
# Each attempt holds the job up, so one that the driver has refused is not repeated at once.
_RETRY_TIME = 60.0


def pause(job: PausableJob, resumed_by: ResumedBy) -> None:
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


def _move_out(job: PausableJob, use: GpuUse) -> None:
    # The other processes are stopped first, so that none of them starts to use a GPU meanwhile.
    job.stop(but=_only_process(use))
    # A job that had no GPU memory may have taken some just before it stopped.
    if process := _only_process(use) or _only_process(survey(job, is_pausing=True)):
        job.write(gpu_process=process)
        carry_on([process])
        try:
            job.transfer(process).move_out(when_locked=lambda: _record_memory(job))
        except CudaError as error:
            raise _explain(job, error) from error
    job.stop()
    _wait_until_freed(job)


def _only_process(use: GpuUse) -> Process | None:
    return next(iter(use.processes), None)


def _record_memory(job: PausableJob) -> None:
    """Judge the job once more, now that its memory can no longer grow."""
    use = survey(job, is_pausing=True)
    job.write(gpu_memory=tuple(use.memory.items()), host_memory=sum(use.memory.values()))
    # Of two jobs that are paused at the same moment, at least one now sees the other's size.
    job.refresh()
    refuse_if_host_is_full(job, use)


def _wait_until_freed(job: PausableJob) -> None:
    deadline = time.monotonic() + _FREEING_TIME
    while is_on_gpu(job):
        if time.monotonic() > deadline:
            raise CannotPauseError(job.claim, "the driver did not free its GPU memory", math.inf)
        time.sleep(0.01)


def _explain(job: PausableJob, error: CudaError) -> CannotPauseError:
    if error.name == "CUDA_ERROR_NOT_SUPPORTED":
        obstacle = "the driver cannot move its memory, most likely because it uses managed memory"
        return CannotPauseError(job.claim, obstacle, math.inf)
    if error.name in ("CUDA_ERROR_NOT_READY", "CUDA_ERROR_TIMEOUT"):
        obstacle = f"its work on the GPU did not finish within {LOCK_TIMEOUT:g} s"
        return CannotPauseError(job.claim, obstacle, _RETRY_TIME)
    return CannotPauseError(job.claim, error.cause, _RETRY_TIME)


# Bringing a job back, from a finished pause or from any step at which one was cut off.

_SECONDS_BETWEEN_ROOM_CHECKS = 0.25


def resume(
    job: PausableJob,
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
    job: PausableJob,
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


def bring_back(job: PausableJob) -> None:
    """Undo a pause, while the claim holds its GPUs. Without room there, the claim is set aside."""
    state = _restore(job)
    if state == "running":
        carry_on(job.processes())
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


def _restore(job: PausableJob) -> ProcessState:
    process = job.note.gpu_process
    if process is None:
        return "running"
    try:
        state = job.transfer(process).move_back(
            has_room=lambda: not _shortage(job), is_on_gpu=lambda: is_on_gpu(job)
        )
    except CudaError:
        # The size is noted before the checkpoint, so without a size no memory has moved.
        if job.note.gpu_memory and proc.is_running(process):
            raise
        return "running"
    # If that process has ended, the job's other processes are continued, so that they notice.
    return state if proc.is_running(process) else "running"


def _shortage(job: PausableJob) -> str | None:
    """How the driver's free memory falls short of what a restore needs, if it does."""
    sizes = dict(job.note.gpu_memory)
    for gpu in job.read_gpus() if sizes else ():
        needed = room_to_restore(sizes[gpu.uuid], gpu) if gpu.uuid in sizes else 0
        if (gpu.memory_free or 0) < needed:
            free = format_size(gpu.memory_free)
            return f"GPU {short_name(gpu)} has {free} free, and the job needs {format_size(needed)}"
    return None


def _wait_in_queue(job: PausableJob, deadline: float, tell: Callable[[str], None] | None) -> None:
    sizes = dict(job.note.gpu_memory)
    request = Request(
        min_free=min(sizes.get(uuid, 0) for uuid in job.claim.gpus) or None,
        timeout=None if math.isinf(deadline) else max(0.0, deadline - time.monotonic()),
        backend=job.backend.name,
    )
    claimant = Claimant(Command, proc.this_process(), os.environ, resumes=job.claim)
    place = Place(tell)
    try:
        with guarded(job, when_ended=place.withdraw):
            acquire(request, claimant, job.settings, place).files.close()
    finally:
        place.leave()


def _wait_for_room(job: PausableJob, deadline: float) -> None:
    has_ended = threading.Event()
    with guarded(job, when_ended=has_ended.set):
        while not has_ended.is_set() and (shortage := _shortage(job)):
            if time.monotonic() >= deadline:
                raise GpuBusyError(
                    f"{shortage}", "it stays paused, so resume it when there is room"
                )
            with interruptible():
                time.sleep(_SECONDS_BETWEEN_ROOM_CHECKS)
    job.refresh()


# Keeping a paused job stopped, although `fg`, `bg` or `kill -CONT` continues it.

POLL_PERIOD = 0.1


@contextlib.contextmanager
def guarded(job: PausableJob, when_ended: Callable[[], None]) -> Iterator[None]:
    """Guard the job during a wait for its GPUs. `when_ended` is called if the job ends."""
    is_over = threading.Event()

    def guard() -> None:
        processes, stopped = job.processes(), job.stoppable_processes()
        while not is_over.wait(POLL_PERIOD):
            is_recorded = has_record(job.folder, job.claim)
            if not is_recorded or not any(map(proc.is_running, processes)):
                when_ended()
                return
            if needs_attention(stopped):
                stopped = stop_again(job)

    thread = threading.Thread(target=guard, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def needs_attention(stopped: list[Process]) -> bool:
    """Whether one of these has been continued, has ended, or has been told to end."""
    return any(not proc.is_stopped(each) or has_fatal_signal(each.pid) for each in stopped)


def stop_again(job: PausableJob) -> list[Process]:
    """Stop the job's processes, but let those end that have been told to. Returns them all."""
    processes = job.stoppable_processes()
    if ending := [each for each in processes if has_fatal_signal(each.pid)]:
        carry_on(ending)
    else:
        job.stop()
    return processes


# How `gpuselect pause` and `gpuselect resume` get control of a job from another process.

# The keeper has control for a moment each time that it checks the job. That needs no message.
_SILENT_WAIT = 1.0


@contextlib.contextmanager
def take_over(job: PausableJob, timeout: float | None = None) -> Iterator[None]:
    """Get `job.control`. A process that is waiting to resume the job leaves the queue for this."""
    began = time.monotonic()

    def while_busy() -> None:
        for waiter in read_waiters(job.folder, scan(job.folder)):
            if waiter.id == job.claim.id:
                withdraw(job.folder, waiter)
        waited = time.monotonic() - began
        if waited > _SILENT_WAIT:
            if timeout is not None and waited > timeout:
                raise GpuBusyError(_why_busy(job))
            say_once(f"waiting, because {_why_busy(job)}")
        time.sleep(0.03)

    with job.control(while_busy):
        yield


def _why_busy(job: PausableJob) -> str:
    job.refresh()
    for process in filter(None, (job.note.worker, job.note.keeper)):
        if proc.is_stopped(process):
            return (
                f"process {process.pid} is pausing or resuming claim {job.claim.id}, and is "
                f"stopped; continue it with `kill -CONT {process.pid}`"
            )
    return f"another process is pausing or resuming claim {job.claim.id}; let it finish"


# Letting a paused job use its grace time when it is cancelled.


@contextlib.contextmanager
def ready_to_end(
    jobs: Sequence[ClaimRecord], claims: Sequence[ClaimRecord], site: Site
) -> Iterator[None]:
    """In this block nobody pauses these jobs, or stops them again.

    One that may want to save its work first gets its GPUs back, if they are free.
    """
    ids = {job.id for job in jobs}
    outer = {each for job in jobs for each in job.outer}
    with contextlib.ExitStack() as stack:
        for claim in claims:
            note = claim.pause or PauseNote()
            if (note.keeper and claim.id in ids) or (note.step and claim.id in ids | outer):
                with contextlib.suppress(GpuSelectError, OSError):
                    job = stack.enter_context(open_job(claim, site))
                    stack.enter_context(take_over(job, CANCEL_GRACE))
                    is_own = claim.id in ids and claim.uid == os.geteuid()
                    if is_own and job.note.step and has_program(job.processes()):
                        resume(job, timeout=0, tell=lambda _: None)
        yield
