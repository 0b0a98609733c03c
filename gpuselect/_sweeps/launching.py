"""Launching a granted job: the dispatcher forks a supervisor, and that starts the job."""

import contextlib
import errno
import fcntl
import functools
import os
import re
import select
import shlex
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gpuselect._base import proc
from gpuselect._base.helpers import detach, reap
from gpuselect._base.messages import say
from gpuselect._base.records import Command, Process, Sweep
from gpuselect._base.settings import Settings
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.granting import LOCK_PATIENCE, change_claim
from gpuselect._claims.job_processes import SUPERVISOR_NAME, tag_process
from gpuselect._commands.job import FIRST_INHERITED_DESCRIPTOR, CommandError
from gpuselect._devices.gpu import capacity, name_gpus
from gpuselect._mps.server import join_server
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._pinning.variables import pin_variables
from gpuselect._scheduling.request import Request
from gpuselect._store.folder import Folder
from gpuselect._supervisor.loop import KeptFiles
from gpuselect._sweeps import failures
from gpuselect._sweeps.attempts import RunningAttempt, mps_group, uses_mps
from gpuselect._sweeps.context import hide_gpus, is_unlimited, pass_on, take_cpus
from gpuselect._sweeps.failures import messages_to, report_bug
from gpuselect._sweeps.folder import create_private, host_locks
from gpuselect._sweeps.job import Attempt, Job, Order, job_variables
from gpuselect._sweeps.journal import Submission, record_deferred_cancellation
from gpuselect._sweeps.lessons import framework_variables
from gpuselect._sweeps.lines import command_for
from gpuselect._sweeps.supervisor import JobSupervisor, adopt, supervise

# Starting a job under a small shell, which records the job's exit status in the journal.
#
# The shell needs nothing of gpuselect once the job runs, so the status is kept even if the
# dispatcher has been killed. The job's process first waits for its script on a pipe. That lets the
# supervisor put its PID into the claim and the journal before anything of the job has run. If the
# supervisor dies meanwhile, the pipe closes and the command is never executed.

# $1 is the job's ID, and $2 the journal. The trap lets the shell outlive signals to the job's
# process group. Other users can read this text in `ps`, so the command is not in it.
_PARENT = r"""trap : HUP INT QUIT TERM USR1 USR2
exec 3>>"$2"
(read pid _ </proc/self/stat; echo "$pid"; . /proc/self/fd/0)
status=$?
printf '\n{"event":"exit","job":"%s","shell":%s,"status":%s}\n' "$1" $$ $status >&3
exit $status"""

# The braces make a script that arrives only in part a syntax error, so that none of it runs.
# The limit on file sizes comes after the line in the journal, which may be larger than that.
_JOB = r"""{{
printf '\n{{"event":"begin","job":"%s","shell":%s}}\n' "$1" $$ >&3 || exit
exec </dev/null >&2 3>&-
ulimit -S -f {file_blocks} 2>/dev/null
cd -P {directory} 2>/dev/null || {{ printf '%s\n' {no_directory}; exit 126; }}
umask {umask:03o}
unset OLDPWD
{{
{exports}
}} 2>/dev/null
exec {command}
}}
"""
# The names that `export` can set. Bash keeps the user and parent IDs read-only.
_SHELL_NAME = re.compile(r"(?!(?:UID|EUID|PPID)$)[A-Za-z_][A-Za-z0-9_]*")


class ParentShell:
    """A job's process, held before its command. Call `run`, or `abandon` to drop it."""

    def __init__(
        self,
        submission: Submission,
        job: Job,
        command: Sequence[str],
        environment: Mapping[str, str],
        kept_open: Sequence[int],
    ) -> None:
        order = submission.order
        # Variables that `export` cannot set, such as bash's exported functions, are inherited.
        # Only bash passes them on, and with -p it does so without acting on them.
        inherited = {
            name: value
            for name, value in order.environment.items()
            if name and not _SHELL_NAME.fullmatch(name)
        }
        is_bash = bool(inherited) and order.shell.endswith("bash")
        shell = [order.shell, "-p"] if is_bash else ["/bin/sh"]
        self._script = _script(order, command, environment, block_size=1024 if is_bash else 512)
        arguments = [*shell, "-c", _PARENT, "sh", job.id, submission.journal]
        self._shell = _spawn(arguments, inherited, submission.log(job), kept_open)
        assert self._shell.stdout
        with self._shell.stdout as answer:
            job_pid = int(answer.readline() or 0)
        parent, process = proc.find(self._shell.pid), proc.find(job_pid)
        if parent is None or process is None:
            self._shell.kill()
            self.abandon()
            raise OSError(0, "the job's shell ended before it could start the job")
        self.shell: Process = parent
        self.process: Process = process

    def run(self) -> None:
        self._send(self._script)

    def abandon(self) -> None:
        self._send(b"")
        self._shell.wait()

    def _send(self, script: bytes) -> None:
        assert self._shell.stdin
        # The pipe is broken if the job was cancelled in this very instant.
        with contextlib.suppress(BrokenPipeError), self._shell.stdin as pipe:
            pipe.write(script)


def _spawn(
    arguments: list[str], environment: Mapping[str, str], log: str, kept_open: Sequence[int]
) -> "subprocess.Popen[bytes]":
    with contextlib.ExitStack() as files:
        stderr = create_private(log, os.O_WRONLY | os.O_APPEND)
        files.callback(os.close, stderr)
        copies = []
        for each in kept_open:
            copies.append(fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, FIRST_INHERITED_DESCRIPTOR))
            files.callback(os.close, copies[-1])
        try:
            return subprocess.Popen(
                arguments,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                pass_fds=copies,
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError) as error:
            remedy = "restore that shell and use `gpuselect retry`, or submit the job again"
            raise CommandError(arguments[0], error.errno or errno.ENOENT, remedy) from None


def _script(
    order: Order, command: Sequence[str], environment: Mapping[str, str], block_size: int
) -> bytes:
    # A shell refuses some values, such as a word for OPTIND. That must not cost the others.
    exports = (
        f"command export {name}={shlex.quote(value)}"
        for name, value in environment.items()
        if _SHELL_NAME.fullmatch(name)
    )
    file_size = order.inheritance["limits"]["FSIZE"][0]
    script = _JOB.format(
        file_blocks="unlimited" if is_unlimited(file_size) else file_size // block_size,
        no_directory=shlex.quote(
            f"gpuselect: cannot enter {order.directory}, where this job was submitted; "
            "restore that folder, and use `gpuselect retry`"
        ),
        directory=shlex.quote(order.directory),
        umask=order.inheritance["umask"],
        exports="\n".join(exports),
        command=shlex.join(command),
    )
    return os.fsencode(script)


# The supervisor's side: starting the job that it was forked for.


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
    job, revision, grant, request, settings = start
    shell, trouble = None, ""
    try:
        shell = _start(submission, start)
    except Exception as error:
        if failures.may_pass(error):
            trouble = str(failures.describe(error))
        else:
            failures.refuse(submission, job, revision, error)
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


class _Child(NamedTuple):
    pid: int
    job_id: str


class Supervisors:
    def __init__(self, nudge: Callable[[], None]) -> None:
        self._nudge = nudge
        # By the pipe on which each says that it has recorded something, and hangs up as it ends.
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
    ) -> int:
        """Returns the new supervisor's pipe."""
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
        self._children[pipe] = _Child(pid, job.id)
        return pipe

    def listen(self, ready: Collection[int]) -> None:
        for pipe in set(self.pipes()).intersection(ready):
            if not os.read(pipe, 65536):
                child = self._children.pop(pipe)
                self._shown_queued.pop(child.job_id, None)
                os.close(pipe)
                reap(child.pid)

    def look_after(self, submission: Submission) -> bool:
        """Give each running job that has lost its supervisor a new one.

        Returns whether any job has a supervisor that is not this dispatcher's child.
        """
        own = {child.job_id for child in list(self._children.values())}
        with submission.lock:
            others = [
                (job, job.attempt) for job in submission.running.values() if job.id not in own
            ]
        left = [(job, each) for job, each in others if not _has_supervisor(each)]
        # This comes after, since a supervisor records the job's end just before it exits.
        submission.refresh()
        for job, attempt in left:
            due_at = self._adopted_at.get(job.id, -1) + _SECONDS_BETWEEN_ADOPTIONS
            if time.monotonic() > due_at and job.state == "running" and job.attempt is attempt:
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
        poller.register(self._fork(submission, job, [], serve), select.POLLIN)
        if job.attempt and not proc.is_running(job.attempt.process):
            # The command that started the dispatcher is about to show how the job ended.
            poller.poll(1000 * _SECONDS_FOR_AN_END)
            submission.refresh()

    def show_queued(self, submission: Submission) -> None:
        """While a sweep is not in the queue, `status` counts its jobs from its latest claim."""
        with submission.lock:
            job, queued = next(reversed(submission.running.values()), None), len(submission.queued)
        if not (job and job.attempt and job.attempt.gpus):
            return
        if len(submission.jobs) > 1 and self._shown_queued.get(job.id) != queued:
            # A record counts its own job among the queued ones.
            sweep = Sweep(submission.id, queued + 1)
            with contextlib.suppress(OSError), Folder(job.attempt.claims_folder) as folder:
                if change_claim(folder, job.id, LOCK_PATIENCE, sweep=sweep):
                    self._shown_queued[job.id] = queued


def _has_supervisor(attempt: Attempt | None) -> bool:
    return bool(attempt and attempt.supervisor and proc.is_running(attempt.supervisor))
