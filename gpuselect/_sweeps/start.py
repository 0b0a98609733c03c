"""Starting a submitted job, on the GPUs that it was granted. Its new supervisor does this."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from gpuselect._supervisor.mps.joining import join_server
from gpuselect._sweeps import failures, host_lock
from gpuselect._sweeps.attempts import RunningAttempt
from gpuselect._sweeps.auto_memory import framework_variables
from gpuselect._sweeps.context import pass_on, take_cpus
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.job_variables import job_variables
from gpuselect._sweeps.mps import mps_group, uses_mps
from gpuselect._sweeps.no_gpu import hide_gpus
from gpuselect._sweeps.parent_shell import ParentShell
from gpuselect._sweeps.strict_shell import command_for
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisor import JobSupervisor, supervise


class Start(NamedTuple):
    """A job, and what it has been granted."""

    job: Job
    # The job's revision from which the request was read.
    revision: int
    grant: Grant
    request: Request
    settings: Settings


def run_job(submission: Submission, start: Start, answer: int, dispatcher: int) -> None:
    """Start the job and supervise it. The pipe `answer` gets a passing fault, if there is one."""
    # The job's orphans then become this process's children, and so does the job if its shell dies.
    _processes.adopt_orphans()
    job, _, grant, request, settings = start
    shell, trouble = None, ""
    try:
        shell = _start(submission, start)
    except Exception as error:
        if failures.may_pass(error):
            trouble = str(failures.describe(error))
        else:
            failures.refuse(submission, job, start.revision, error)
    if shell:
        if job.attempts > 1:
            say(f"attempt {job.attempts} begins")
        shell.run()
    # The dispatcher may have been killed.
    with contextlib.suppress(OSError), open(answer, "w", errors="replace") as pipe:
        pipe.write(trouble)
    if shell is None:
        return
    attempt = RunningAttempt(submission, job, dispatcher, is_own=True)

    def begin() -> JobSupervisor:
        files = grant.files
        kept, backend = KeptFiles(files.marked(), files.take_bell()), grant.machine.backend
        claim = (grant.record, files.folder, kept, grant.machine.gpus, backend, settings)
        supervisor = JobSupervisor(attempt, *claim, unlock=files.close_lock)
        if request.preemptible:
            supervisor.offer_to_pause()
        return supervisor

    supervise(attempt, begin)


def _start(submission: Submission, start: Start) -> ParentShell | None:
    """None if the job was cancelled or changed first. Unless it starts, its claim is released.

    The start is in the journal before the command is let go, so no job can ever run twice.
    """
    order, job, grant = submission.order, start.job, start.grant
    with contextlib.ExitStack() as undo:
        undo.callback(grant.files.release)
        record_deferred_cancellation(submission)
        command, line_variables = job.command, dict[str, str]()
        if isinstance(command, str):
            command, line_variables = command_for(command, order.shell)
        # The job inherits its CPUs and its memory policy from this process.
        take_cpus(order.inheritance)
        # Python would keep what the job prints from its log, and lose it if the job is ended.
        environment = {"PYTHONUNBUFFERED": "1", **grant.environment, **line_variables}
        environment |= order.job_variables or job_variables(submission.id, job)
        environment |= _pin(submission, start, command) if grant.gpus else hide_gpus(environment)
        kept_open = [*grant.files.descriptors(), *host_lock.held]
        shell = ParentShell(submission, job, command, environment, kept_open)
        undo.callback(shell.abandon)
        pass_on(order.inheritance, shell.process.pid)
        holder = Command(shell.process)
        record = grant.files.record = grant.record._replace(holder=holder)
        tag_process(shell.process.pid, record)
        change_claim(grant.files.folder, job.id, holder=holder, is_measured=job.is_measured())
        submission.record(
            "start",
            job=job.id,
            revision=start.revision,
            by=_processes.this_process(),
            process=shell.process,
            parent=shell.shell,
            log_offset=os.path.getsize(submission.log(job)),
            mps=uses_mps(order, job) and bool(record.mps_group),
            **details_of(grant),
        )
        if job.state != "running" or job.attempt is None or job.attempt.shell != shell.shell:
            return None
        undo.pop_all()
    return shell


def details_of(grant: Grant) -> dict[str, Any]:
    """What the journal keeps of an attempt's claim."""
    return {
        "claims_folder": grant.files.folder.path,
        "gpus": grant.record.gpus,
        "gpu_names": name_gpus(grant.gpus),
        "budget": grant.record.largest_budget(),
        "capacity": min(filter(None, map(capacity, grant.gpus)), default=None),
    }


def _pin(submission: Submission, start: Start, command: Sequence[str]) -> dict[str, str]:
    """Bind this process as the job is to be bound. Returns the variables of its claim."""
    job, _, grant, request, _ = start
    variables = {}
    if job.is_measured():
        is_last_resort = bool(job.outgrown) and request.memory is None
        variables = framework_variables(grant.environment, is_last_resort)
    claimant = Claimant(Command, _processes.this_process(), submission.order.environment)
    to_server = {}
    if uses_mps(submission.order, job):
        to_server = join_server(grant, mps_group(submission), grant.gpus, say)
    variables |= pin_variables(grant, request, claimant, command, to_server)
    placement = placement_of(grant, request, tell=say)
    bind_caller(placement, tell=say)
    return variables | dict(placement.variables)
