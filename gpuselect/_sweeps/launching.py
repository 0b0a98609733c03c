"""Launching a granted job: the dispatcher forks a supervisor, and that starts the job."""

import contextlib
import functools
import os
import select
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuselect._base import proc
from gpuselect._base.helpers import detach, reap
from gpuselect._base.messages import say
from gpuselect._base.records import Command, Sweep
from gpuselect._base.settings import Settings
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.granting import LOCK_PATIENCE, change_claim
from gpuselect._claims.job_processes import SUPERVISOR_NAME, tag_process
from gpuselect._devices.gpu import capacity, name_gpus
from gpuselect._mps.server import join_server
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._pinning.variables import pin_variables
from gpuselect._scheduling.request import Request
from gpuselect._store.folder import Folder
from gpuselect._supervisor.loop import KeptFiles
from gpuselect._sweeps import failures
from gpuselect._sweeps.attempts import RunningAttempt, mps_group, uses_mps
from gpuselect._sweeps.context import hide_gpus, pass_on, take_cpus
from gpuselect._sweeps.failures import messages_to, report_bug
from gpuselect._sweeps.folder import host_locks
from gpuselect._sweeps.job import Attempt, Job, job_variables
from gpuselect._sweeps.journal import Submission, record_deferred_cancellation
from gpuselect._sweeps.lessons import framework_variables
from gpuselect._sweeps.lines import command_for
from gpuselect._sweeps.parent_shell import ParentShell
from gpuselect._sweeps.supervisor import JobSupervisor, adopt, supervise


class GrantedJob(NamedTuple):
    """A job, and what it has been granted."""

    job: Job
    # The job's revision from which the request was read.
    revision: int
    grant: Grant
    request: Request
    settings: Settings


def start_and_supervise(
    submission: Submission, start: GrantedJob, answer: int, dispatcher: int
) -> None:
    """Start the job and supervise it. The pipe `answer` gets a passing fault, if there is one."""
    # The job's orphans then become this process's children, and so does the job if its shell dies.
    proc.adopt_orphans()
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


def _start(submission: Submission, start: GrantedJob) -> ParentShell | None:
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
        kept_open = [*grant.files.descriptors(), *host_locks]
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
            by=proc.this_process(),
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


def _pin(submission: Submission, start: GrantedJob, command: Sequence[str]) -> dict[str, str]:
    """Bind this process as the job is to be bound. Returns the variables of its claim."""
    job, _, grant, request, _ = start
    variables = {}
    if job.is_measured():
        is_last_resort = bool(job.outgrown) and request.memory is None
        variables = framework_variables(grant.environment, is_last_resort)
    claimant = Claimant(Command, proc.this_process(), submission.order.environment)
    to_server = {}
    if uses_mps(submission.order, job):
        to_server = join_server(grant, mps_group(submission), grant.gpus, say)
    variables |= pin_variables(grant, request, claimant, command, to_server)
    placement = placement_of(grant, request, tell=say)
    bind_caller(placement, tell=say)
    return variables | dict(placement.variables)


# The dispatcher's side of its supervisors: starting them, and hearing from them.
#
# Each is either forked with a job's grant, or attached to a running job by its ID.

_SECONDS_BETWEEN_ADOPTIONS = 1.0
_SECONDS_FOR_AN_END = 1.0


@dataclass
class _Child:
    pid: int
    # It says on this that it has recorded something, and hangs up as it ends.
    pipe: int
    job: Job


class Supervisors:
    def __init__(self, nudge: Callable[[], None]) -> None:
        self._nudge = nudge
        # By their pipes.
        self._children: dict[int, _Child] = {}
        # By job ID: when it was last given a new supervisor, and how many jobs it shows as queued.
        self._adopted_at: dict[str, float] = {}
        self._shown_queued: dict[str, int] = {}

    def pipes(self) -> list[int]:
        return list(self._children)

    def start(self, submission: Submission, start: GrantedJob) -> str:
        """Have a supervisor start this job, and close the claim's files here.

        Returns why it could not, if that may pass.
        """
        files = start.grant.files
        if sweep := files.record.sweep:
            self._shown_queued[start.job.id] = sweep.queued - 1
        with contextlib.closing(files):
            answer, its_end = os.pipe()
            with open(answer, errors="replace") as pipe:
                try:
                    serve = functools.partial(start_and_supervise, submission, start, its_end)
                    self._fork(submission, start.job, [its_end, *files.descriptors()], serve)
                finally:
                    os.close(its_end)
                trouble = pipe.read()
        submission.refresh()
        self._nudge()
        return trouble

    def _fork(
        self, submission: Submission, job: Job, keep: Sequence[int], serve: Callable[[int], None]
    ) -> _Child:
        pipe, its_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

        def serve_job() -> None:
            try:
                with messages_to(submission.log(job)):
                    serve(its_end)
            except Exception as error:
                report_bug(error)

        try:
            # The supervisor gets a copy of the submission, which no other thread may be changing.
            with submission.lock:
                kept = [2, its_end, *keep, *host_locks]
                pid = detach(SUPERVISOR_NAME, serve_job, kept, as_child=True)
        except BaseException:
            os.close(pipe)
            raise
        finally:
            os.close(its_end)
        child = self._children[pipe] = _Child(pid, pipe, job)
        return child

    def listen(self, ready: Collection[int]) -> None:
        for pipe in set(self.pipes()).intersection(ready):
            if not os.read(pipe, 65536):
                child = self._children.pop(pipe)
                self._shown_queued.pop(child.job.id, None)
                os.close(pipe)
                reap(child.pid)

    def look_after(self, submission: Submission) -> bool:
        """Give each running job that has lost its supervisor a new one.

        Returns whether any job has a supervisor that is not this dispatcher's child.
        """
        own = {child.job.id for child in list(self._children.values())}
        with submission.lock:
            others = [
                (job, job.attempt) for job in submission.running.values() if job.id not in own
            ]
        left = [(job, each) for job, each in others if not _has_supervisor(each)]
        # This comes after, since a supervisor records the job's end just before it exits.
        submission.refresh()
        for job, attempt in left:
            is_due = (
                time.monotonic() > self._adopted_at.get(job.id, -1) + _SECONDS_BETWEEN_ADOPTIONS
            )
            if is_due and job.state == "running" and job.attempt is attempt:
                self._adopted_at[job.id] = time.monotonic()
                self._adopt(submission, job)
        return bool(others)

    def _adopt(self, submission: Submission, job: Job) -> None:
        def serve(pipe: int) -> None:
            attempt = RunningAttempt(submission, job, pipe, is_own=False)
            with contextlib.suppress(OSError):
                submission.record_of(job, attempt.stored, "adopted", by=proc.this_process())
            supervise(attempt, lambda: adopt(attempt))

        poller = select.poll()
        poller.register(self._fork(submission, job, [], serve).pipe, select.POLLIN)
        if job.attempt and not proc.is_running(job.attempt.process):
            # The command that started the dispatcher is about to show how the job ended.
            poller.poll(1000 * _SECONDS_FOR_AN_END)
            submission.refresh()

    def show_queued(self, submission: Submission) -> None:
        """While a sweep is not in the queue, `status` counts its jobs from its latest claim."""
        with submission.lock:
            job, queued = next(reversed(submission.running.values()), None), len(submission.queued)
        if (
            job
            and job.attempt
            and job.attempt.gpus
            and len(submission.jobs) > 1
            and self._shown_queued.get(job.id) != queued
        ):
            # A record counts its own job among the queued ones.
            sweep = Sweep(submission.id, queued + 1)
            with contextlib.suppress(OSError), Folder(job.attempt.claims_folder) as folder:
                if change_claim(folder, job.id, LOCK_PATIENCE, sweep=sweep):
                    self._shown_queued[job.id] = queued


def _has_supervisor(attempt: Attempt | None) -> bool:
    return bool(attempt and attempt.supervisor and proc.is_running(attempt.supervisor))
