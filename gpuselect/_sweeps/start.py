"""Starting a submitted job, on the GPUs that it was granted. Its new supervisor does this."""

import contextlib
import os
import pickle
import socket
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.commit import change_claim
from gpuselect._claims.fence import changed, differences
from gpuselect._claims.job_processes import tag_process
from gpuselect._devices.gpu import capacity, name_gpus
from gpuselect._messages import say
from gpuselect._pinning.pin import pin_variables
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._records import ClaimRecord, Command
from gpuselect._scheduling.request import Request
from gpuselect._settings import Settings
from gpuselect._store import clock
from gpuselect._store.claim_files import ClaimFiles
from gpuselect._supervisor.loop import KeptFiles
from gpuselect._supervisor.mps.joining import join_server
from gpuselect._sweeps import failures, host_lock
from gpuselect._sweeps.attempts import RunningAttempt
from gpuselect._sweeps.auto_memory import framework_variables
from gpuselect._sweeps.context import pass_on, take_cpus
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.job_variables import job_variables
from gpuselect._sweeps.lines import command_for
from gpuselect._sweeps.messages import messages_to
from gpuselect._sweeps.mps import mps_group, uses_mps
from gpuselect._sweeps.no_gpu import NoGpuSupervisor, hide_gpus
from gpuselect._sweeps.parent_shell import ParentShell
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisor import JobSupervisor, supervise

# The supervisor of a job that took less than this waits as long for the next job of its sweep.
_SHORT = 1.0
_LARGEST_ORDER = 2**18


class Start(NamedTuple):
    """A job, and the GPUs that it has been granted. There is no grant if it needs none."""

    job: Job
    # The job's revision from which the request was read.
    revision: int
    grant: Grant | None
    request: Request
    settings: Settings

    def suits_any_supervisor(self) -> bool:
        """Binding a process and pausing a job both change the process that does it for good."""
        return not (self.request.asks_for_placement() or self.request.preemptible)

    def descriptors(self) -> list[int]:
        return list(self.grant.files.descriptors()) if self.grant else []

    def close(self) -> None:
        if self.grant:
            self.grant.files.close()

    def send(self, orders: socket.socket, submission: Submission) -> None:
        claim = None
        if grant := self.grant:
            changes = differences(submission.order.environment, grant.environment)
            claim = (grant.files.folder.path, grant.record, grant.machine.gpus, grant.gpus, changes)
        message = pickle.dumps((self.job.id, self.revision, claim, self.request, self.settings))
        socket.send_fds(orders, [message], self.descriptors())

    def receive_next(self, orders: socket.socket, submission: Submission) -> "Start | None":
        message = b""
        with contextlib.suppress(OSError):
            orders.settimeout(_SHORT)
            orders.send(b"\n")
            message, descriptors, _, _ = socket.recv_fds(orders, _LARGEST_ORDER, 8)
        if not message:
            return None
        job_id, revision, claim, request, settings = pickle.loads(message)
        if grant := self.grant:
            path, record, all_gpus, gpus, changes = claim
            grant = grant._replace(
                files=ClaimFiles.received(path, record, descriptors),
                machine=grant.machine._replace(gpus=all_gpus),
                gpus=gpus,
                environment=changed(submission.order.environment, changes),
            )
        submission.refresh()
        return Start(submission.jobs[job_id], revision, grant, request, settings)


def run_jobs(submission: Submission, first: Start, orders: socket.socket, dispatcher: int) -> None:
    # The job's orphans then become this process's children, and so does the job if its shell dies.
    _processes.adopt_orphans()
    start: Start | None = first
    while start:
        began = time.monotonic()
        with messages_to(submission.log(start.job)), contextlib.closing(start):
            is_clean = _run(submission, start, orders, dispatcher)
        if not (is_clean and start.suits_any_supervisor()) or time.monotonic() > began + _SHORT:
            return
        start = start.receive_next(orders, submission)


def _run(submission: Submission, start: Start, orders: socket.socket, dispatcher: int) -> bool:
    """Returns whether the job has run, and has left no process behind."""
    job, _, grant, request, settings = start
    shell, trouble = None, ""
    try:
        shell = _start(submission, start)
    except Exception as error:
        if failures.may_pass(error):
            trouble = failures.describe(error)
        else:
            failures.refuse(submission, job, start.revision, error)
    if shell:
        if job.attempts > 1:
            say(f"attempt {job.attempts} begins")
        shell.run()
    # The dispatcher may have been killed.
    with contextlib.suppress(OSError):
        orders.send(f"{trouble}\n".encode(errors="replace"))
    if shell is None:
        return False
    attempt = RunningAttempt(submission, job, dispatcher, is_own=True)

    def begin() -> JobSupervisor | NoGpuSupervisor:
        if grant is None:
            return NoGpuSupervisor(attempt)
        files = grant.files
        kept, backend = KeptFiles(files.marked(), files.take_bell()), grant.machine.backend
        claim = (grant.record, files.folder, kept, grant.machine.gpus, backend, settings)
        supervisor = JobSupervisor(attempt, *claim, unlock=files.close_lock)
        if request.preemptible:
            supervisor.offer_to_pause()
        return supervisor

    supervise(attempt, begin)
    return attempt.stored.ended is not None and not attempt.may_have_left_processes()


def _start(submission: Submission, start: Start) -> ParentShell | None:
    """None if the job was cancelled or changed first. Unless it starts, its claim is released.

    The start is in the journal before the command is let go, so no job can ever run twice.
    """
    order, job, grant = submission.order, start.job, start.grant
    with contextlib.ExitStack() as undo:
        if grant:
            undo.callback(grant.files.release)
        record_deferred_cancellation(submission)
        is_line = isinstance(job.command, str)
        command = command_for(job.command_line(), order.shell) if is_line else job.command
        # The job inherits its CPUs and its memory policy from this process.
        take_cpus(order.inheritance)
        # Python would keep what the job prints from its log, and lose it if the job is ended.
        environment = {"PYTHONUNBUFFERED": "1", **(grant or order).environment}
        environment |= order.job_variables or job_variables(submission.id, job)
        if grant:
            environment |= _pin(submission, start, grant, command)
        else:
            environment |= hide_gpus(environment)
        kept_open = [*start.descriptors(), *host_lock.held]
        shell = ParentShell(submission, job, command, environment, kept_open)
        undo.callback(shell.abandon)
        pass_on(order.inheritance, shell.process.pid)
        holder = Command(shell.process)
        record = grant.record if grant else ClaimRecord(job.id, os.geteuid(), holder, ())
        tag_process(shell.process.pid, record)
        if grant:
            grant.files.record = record._replace(holder=holder)
            change_claim(grant.files.folder, job.id, holder=holder, is_measured=job.is_measured())
        submission.record(
            "start",
            job=job.id,
            revision=start.revision,
            by=_processes.this_process(),
            process=shell.process,
            parent=shell.shell,
            began=record.began or clock.now(),
            log_offset=os.path.getsize(submission.log(job)),
            mps=uses_mps(order, job) and bool(record.mps_group),
            **details_of(grant),
        )
        if job.state != "running" or job.attempt is None or job.attempt.shell != shell.shell:
            return None
        undo.pop_all()
    return shell


def details_of(grant: Grant | None) -> dict[str, Any]:
    """What the journal keeps of an attempt's claim."""
    gpus = grant.gpus if grant else []
    return {
        "claims_folder": grant.files.folder.path if grant else "",
        "gpus": grant.record.gpus if grant else (),
        "gpu_names": name_gpus(gpus),
        "budget": grant.record.largest_budget() if grant else None,
        "capacity": min(filter(None, map(capacity, gpus)), default=None),
    }


def _pin(
    submission: Submission, start: Start, grant: Grant, command: Sequence[str]
) -> dict[str, str]:
    """Bind this process as the job is to be bound. Returns the variables of its claim."""
    job, request = start.job, start.request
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
