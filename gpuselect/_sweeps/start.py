"""Starting a submitted job on the GPUs that it was granted. Its new supervisor does this."""

import contextlib
import os

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.commit import change_claim
from gpuselect._claims.job_processes import tag_process
from gpuselect._devices.gpu import capacity, name_gpus
from gpuselect._messages import say
from gpuselect._pinning.pin import pin_variables
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._records import Command
from gpuselect._scheduling.request import Request
from gpuselect._settings import Settings
from gpuselect._supervisor.loop import KeptFiles
from gpuselect._sweeps import failures, host_lock
from gpuselect._sweeps.attempts import RunningAttempt
from gpuselect._sweeps.auto_memory import framework_variables
from gpuselect._sweeps.context import pass_on, take_cpus
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.lines import command_for
from gpuselect._sweeps.parent_shell import ParentShell
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisor import JobSupervisor, supervise

_PR_SET_CHILD_SUBREAPER = 36


def run_job(
    submission: Submission,
    job: Job,
    grant: Grant,
    request: Request,
    claimant: Claimant,
    settings: Settings,
    dispatcher: int,
) -> None:
    """The first line that goes to the dispatcher is empty, or says why the job has to wait."""
    # The job's orphans then become this process's children, and so does the job if its shell dies.
    _processes.libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        shell = _start(submission, job, grant, request, claimant)
    except Exception as error:
        if failures.may_pass(error):
            os.write(dispatcher, failures.describe(error).encode(errors="replace"))
        else:
            failures.refuse(submission, job, error)
        return
    if shell is None:
        return
    attempt, files = RunningAttempt(submission, job, dispatcher, is_own=True), grant.files
    os.set_blocking(dispatcher, False)

    def begin() -> JobSupervisor:
        kept, backend = KeptFiles(files.marked(), files.take_bell()), grant.machine.backend
        supervisor = JobSupervisor(
            attempt,
            grant.record,
            files.folder,
            kept,
            grant.gpus,
            backend,
            settings,
            files.close_lock,
        )
        if request.preemptible:
            supervisor.offer_to_pause()
        return supervisor

    if job.attempts > 1:
        say(f"attempt {job.attempts} begins")
    shell.run()
    attempt.tell_dispatcher()
    supervise(attempt, begin)


def _start(
    submission: Submission, job: Job, grant: Grant, request: Request, claimant: Claimant
) -> ParentShell | None:
    """None if the job was cancelled first. Unless it starts, its claim is released.

    The start is in the journal before the command is let go, so no job can ever run twice.
    """
    order = submission.order
    with contextlib.ExitStack() as undo:
        undo.callback(grant.files.release)
        record_deferred_cancellation(submission)
        is_line = isinstance(job.command, str)
        command = command_for(job.command_line(), order.shell) if is_line else job.command
        # Python would keep what the job prints from its log, and lose it if the job is ended.
        environment = {"PYTHONUNBUFFERED": "1", **grant.environment}
        if order.auto_memory:
            is_last_resort = bool(job.outgrown) and request.memory is None
            environment |= framework_variables(environment, is_last_resort)
        environment |= pin_variables(grant, request, claimant, command)
        # The job inherits its CPUs and its memory policy from this process.
        take_cpus(order.inheritance)
        placement = placement_of(grant, request, tell=say)
        environment |= placement.variables
        bind_caller(placement, tell=say)
        kept_open = [*grant.files.descriptors(), *host_lock.held]
        shell = ParentShell(submission, job, command, environment, kept_open)
        undo.callback(shell.abandon)
        pass_on(order.inheritance, shell.process.pid)
        tag_process(shell.process.pid, grant.record)
        holder = Command(shell.process)
        grant.files.record = grant.record._replace(holder=holder)
        change_claim(grant.files.folder, job.id, holder=holder, is_measured=order.auto_memory)
        submission.record(
            "start",
            job=job.id,
            by=_processes.this_process(),
            process=shell.process,
            parent=shell.shell,
            claims_folder=grant.files.folder.path,
            gpus=grant.record.gpus,
            gpu_names=name_gpus(grant.gpus),
            budget=grant.record.largest_budget(),
            capacity=min(filter(None, map(capacity, grant.gpus)), default=None),
            log_offset=os.path.getsize(submission.log(job)),
        )
        if job.state != "running" or job.attempt is None or job.attempt.shell != shell.shell:
            return None
        undo.pop_all()
    return shell
