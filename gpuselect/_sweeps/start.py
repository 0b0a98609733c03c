"""Starting a submitted job on the GPUs that it was granted. Its new supervisor does this."""

import contextlib
import os
import pickle
import socket
import time
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.commit import change_claim
from gpuselect._claims.fence import changed, differences
from gpuselect._claims.job_processes import tag_process
from gpuselect._devices.gpu import capacity, name_gpus
from gpuselect._messages import say
from gpuselect._pinning.pin import pin_variables
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._records import Command
from gpuselect._scheduling.request import Request
from gpuselect._settings import Settings
from gpuselect._store.claim_files import ClaimFiles
from gpuselect._supervisor.loop import KeptFiles
from gpuselect._sweeps import failures, host_lock
from gpuselect._sweeps.attempts import RunningAttempt
from gpuselect._sweeps.auto_memory import framework_variables
from gpuselect._sweeps.context import pass_on, take_cpus
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.lines import command_for
from gpuselect._sweeps.messages import messages_to
from gpuselect._sweeps.parent_shell import ParentShell
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.supervisor import JobSupervisor, supervise

_PR_SET_CHILD_SUBREAPER = 36
# The supervisor of a job that took less than this waits as long for the next job of its sweep.
_SHORT = 1.0
_LARGEST_ORDER = 2**18


class Start(NamedTuple):
    """A job, and the GPUs that it has been granted."""

    job: Job
    grant: Grant
    request: Request
    settings: Settings

    def suits_any_supervisor(self) -> bool:
        """Binding a process and pausing a job both change the process that does it for good."""
        return not (self.request.asks_for_placement() or self.request.preemptible)

    def send(self, orders: socket.socket, submission: Submission) -> None:
        grant = self.grant
        changes = differences(submission.order.environment, grant.environment)
        claim = (grant.files.folder.path, grant.record, grant.machine.gpus, grant.gpus, changes)
        message = pickle.dumps((self.job.id, claim, self.request, self.settings))
        socket.send_fds(orders, [message], grant.files.descriptors())

    def receive_next(self, orders: socket.socket, submission: Submission) -> "Start | None":
        message = b""
        with contextlib.suppress(OSError):
            orders.settimeout(_SHORT)
            orders.send(b"\n")
            message, descriptors, _, _ = socket.recv_fds(orders, _LARGEST_ORDER, 8)
        if not message:
            return None
        job_id, (path, record, all_gpus, gpus, changes), request, settings = pickle.loads(message)
        grant = self.grant._replace(
            files=ClaimFiles.received(path, record, descriptors),
            machine=self.grant.machine._replace(gpus=all_gpus),
            gpus=gpus,
            environment=changed(submission.order.environment, changes),
        )
        submission.refresh()
        return Start(submission.jobs[job_id], grant, request, settings)


def run_jobs(submission: Submission, first: Start, orders: socket.socket, dispatcher: int) -> None:
    # The job's orphans then become this process's children, and so does the job if its shell dies.
    _processes.libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    start: Start | None = first
    while start:
        began = time.monotonic()
        with messages_to(submission.log(start.job)), contextlib.closing(start.grant.files):
            is_clean = _run(submission, start, orders, dispatcher)
        if not (is_clean and start.suits_any_supervisor()) or time.monotonic() > began + _SHORT:
            return
        start = start.receive_next(orders, submission)


def _run(submission: Submission, start: Start, orders: socket.socket, dispatcher: int) -> bool:
    """Returns whether the job has run, and has left no process behind."""
    job, grant, request, settings = start
    shell, trouble = None, ""
    try:
        shell = _start(submission, job, grant, request)
    except Exception as error:
        if failures.may_pass(error):
            trouble = failures.describe(error)
        else:
            failures.refuse(submission, job, error)
    if shell:
        if job.attempts > 1:
            say(f"attempt {job.attempts} begins")
        shell.run()
    # The dispatcher may have been killed.
    with contextlib.suppress(OSError):
        orders.send(f"{trouble}\n".encode(errors="replace"))
    if shell is None:
        return False
    attempt, files = RunningAttempt(submission, job, dispatcher, is_own=True), grant.files

    def begin() -> JobSupervisor:
        kept, backend = KeptFiles(files.marked(), files.take_bell()), grant.machine.backend
        claim = (grant.record, files.folder, kept, grant.gpus, backend, settings)
        supervisor = JobSupervisor(attempt, *claim, unlock=files.close_lock)
        if request.preemptible:
            supervisor.offer_to_pause()
        return supervisor

    supervise(attempt, begin)
    return attempt.stored.ended is not None and not attempt.may_have_left_processes()


def _start(submission: Submission, job: Job, grant: Grant, request: Request) -> ParentShell | None:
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
        claimant = Claimant(Command, _processes.this_process(), order.environment)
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
