"""What is stored of submitted work: the order, its jobs, their attempts and their outcomes."""

import json
import shlex
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpuselect._base.records import ClaimRecord, Command, Ending, Process
from gpuselect._devices.backend import NO_GPU

# What was submitted. It is the first line of a submission's journal.

# By the name of a submission, the IDs of some of its jobs, or None for all of them.
Dependencies = Mapping[str, Sequence[str] | None]

# Release 0.2 would run a step too early. So what it does not understand has format 2, and is kept
# in a subfolder whose name has this ending, where that release does not look. Other submissions
# keep their plain names, since those are part of their logs' paths.
FORMAT_2_SUFFIX = ".2"
_FORMATS = (1, 2)


class Order(NamedTuple):
    """What was submitted, apart from the commands."""

    submitted: float
    # The flags of the request as they were typed. They are parsed again for every job, so that
    # a queued job obeys the site file as it is when the job starts.
    gpus: str | None
    request: dict[str, Any]
    # The budget in bytes, where the request gives one that is the same on every GPU.
    memory: int | None
    auto_memory: bool
    retries: int
    most_at_once: int | None
    directory: str
    environment: dict[str, str]
    # The shell that runs command lines.
    shell: str
    # As `context.read_inheritance` gives it.
    inheritance: dict[str, Any]
    # Names the dispatcher that serves it.
    context: str
    # The jobs that must have succeeded first, and those that must have ended.
    after: Dependencies
    after_any: Dependencies
    requeue: bool
    # The machines that run its jobs, if this one does not.
    hosts: Sequence[str] = ()
    # For another machine's job, the variables that say which one it is there.
    job_variables: Mapping[str, str] = {}
    mps: bool = False
    # The scripts that it was submitted from, as `context.enclosing_scripts` names them.
    scripts: Sequence[str] = ()
    # Whether it is so old that its environment has been deleted.
    is_archived: bool = False

    @property
    def needs_gpus(self) -> bool:
        return self.gpus != "0"

    @property
    def backend(self) -> str | None:
        name: str | None = self.request["backend"]
        return name if self.needs_gpus else NO_GPU

    @property
    def format(self) -> int:
        is_new = self.upstream() or self.requeue or self.hosts or self.mps or not self.needs_gpus
        return 2 if is_new else 1

    def upstream(self) -> set[str]:
        """The names of the submissions that it depends on."""
        return {*self.after, *self.after_any}


Commands = Sequence[tuple[str, str | list[str]]]


def first_line(order: Order, jobs: Commands) -> bytes:
    fields = {"format": order.format, "order": order._asdict(), "jobs": jobs}
    return json.dumps(fields).encode() + b"\n"


def read_first_line(line: bytes) -> tuple[Order, Commands]:
    """Raises ValueError if it is damaged."""
    try:
        fields = json.loads(line)
        if fields["format"] not in _FORMATS:
            raise ValueError("it was written by a later release of gpuselect")
        stored: dict[str, Any] = {"after": {}, "after_any": {}, "requeue": False}
        stored |= Order._field_defaults | fields["order"]
        order = Order(*(stored[name] for name in Order._fields))
        return order, [(job_id, command) for job_id, command in fields["jobs"]]
    except (KeyError, TypeError):
        raise ValueError("its first line is damaged") from None


def id_of(name: str) -> str:
    """The ID of the submission that has this name in the jobs folder."""
    return name.removesuffix(FORMAT_2_SUFFIX)


# A submitted job, and one run of it.

State = Literal["queued", "running", "done", "failed", "cancelled", "lost"]
# The word for --memory that has the budget measured.
AUTO = "auto"


@dataclass(slots=True)
class Attempt:
    """One run of a job."""

    process: Process
    # The parent shell, which records the exit status. Its PID names the attempt in the journal.
    shell: Process
    started: float
    claims_folder: str
    # UUIDs, and the same GPUs as `status` names them.
    gpus: list[str]
    gpu_names: str
    # The budget on each GPU, or None for whole GPUs.
    budget: int | None
    # The memory of the smallest of the GPUs.
    capacity: int | None
    # Where this attempt's output begins in the log.
    log_offset: int
    # Whether the shell went on to execute the command.
    has_begun: bool = False
    # Whether it began with whole GPUs, so that its budget only lets its sweep's jobs join it.
    is_unlimited: bool = False
    exit_status: int | None = None
    peak: int | None = None
    ended: float | None = None
    # Whether --memory auto applies to it.
    is_measured: bool = False
    is_under_mps: bool = False
    # The mark of whoever has ended it. Its supervisor copies that from the claims folder.
    ending: Ending | None = None
    # The `cancel` that is ending it, if that is known.
    canceller: Process | None = None
    # Whether its use has been seen to settle, so that the host's free resources allow for it.
    has_settled: bool = False
    # As an `Outcome`, once it has ended.
    outcome: list[Any] | None = None
    # For an attempt on another machine, that machine and the ID of its claim there.
    host: str | None = None
    claim_id: str = ""
    # Whether it was given up because its host stopped answering, so that it may still be running.
    is_in_doubt: bool = False
    # Whether `retry` was asked for meanwhile.
    is_retried: bool = False
    supervisor: Process | None = None

    def as_claim(self, job_id: str, uid: int) -> ClaimRecord:
        """What names the job's processes, even if its claim has been released."""
        return ClaimRecord(job_id, uid, Command(self.process), ())


@dataclass(slots=True)
class Job:
    id: str
    # A shell command line, or a program and its arguments.
    command: str | list[str]
    # The Unix time that gives it its place in the queue.
    queued_at: float
    state: State = "queued"
    exit_status: int | None = None
    # Why it ended as it did, where the exit status does not say.
    reason: str | None = None
    attempts: int = 0
    # The failures that count against --retries.
    failures: int = 0
    # The budgets of --memory auto under which it ran out of memory.
    outgrown: list[int] = field(default_factory=list)
    # How often it has failed together with its MPS server's other clients.
    times_taken_down: int = 0
    # The attempts in a row that ended before the command began.
    false_starts: int = 0
    is_being_cancelled: bool = False
    # Whether its owner knows how it ended, from `wait` or from having cancelled it.
    is_reported: bool = False
    # The scripts that know it, as `context.enclosing_scripts` names them.
    reported_to: frozenset[str] = frozenset()
    # The present attempt, or else the last one.
    attempt: Attempt | None = None
    ended: float | None = None
    # Its place in the submitted list, from 0.
    index: int = 0
    # The flags of its request, with the changes that `update` has made.
    words: dict[str, Any] = field(default_factory=dict)
    # Among its submission's queued jobs of one priority, the lowest goes first.
    place: int = 0
    # Since when nothing but the queue has kept it from starting. --timeout counts from then.
    ready_at: float = 0.0
    is_held: bool = False
    # Whether it waits for other jobs, and whether it was cancelled because one of those failed.
    is_waiting: bool = False
    is_blocked: bool = False
    # Rises with every change of its state or its words.
    revision: int = 0

    def is_measured(self) -> bool:
        return self.words.get("memory") == AUTO

    def priority(self) -> int:
        return int(self.words.get("priority") or 0)

    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")

    def is_in_doubt(self) -> bool:
        """Whether its last attempt may still be running, on a host that does not answer."""
        return bool(self.attempt and self.attempt.is_in_doubt)

    def is_finished(self) -> bool:
        return self.has_ended() and not self.is_in_doubt()

    def has_failed(self) -> bool:
        """Whether `--failed` means it."""
        return self.state in ("failed", "lost")

    def command_line(self) -> str:
        return self.command if isinstance(self.command, str) else shlex.join(self.command)


# The variables that tell a submitted job which one it is.

JOB_VARIABLE = "GPUSELECT_JOB"
# In a job that needs no GPU, the masks that its submitter had.
HIDDEN_MASKS_VARIABLE = "GPUSELECT_HIDDEN_MASKS"
JOB_VARIABLES = (JOB_VARIABLE, "GPUSELECT_SWEEP", "GPUSELECT_JOB_INDEX", "GPUSELECT_ATTEMPT")


def job_variables(submission_id: str, job: Job) -> dict[str, str]:
    """For the attempt that is about to start."""
    values = (job.id, submission_id, job.index, job.attempts + 1)
    return dict(zip(JOB_VARIABLES, map(str, values), strict=True))


# What the end of an attempt means for its job.

Rerun = Literal[
    "retry", "more memory", "failed restore", "never began", "preempted", "more time", "taken down"
]


class Outcome(NamedTuple):
    state: State
    exit_status: int | None = None
    reason: str | None = None
    # Why the job is queued again, if it is. Only "retry" counts against --retries.
    rerun: Rerun | None = None


class Evidence(NamedTuple):
    """What is known of an attempt's end, beyond what the journal holds."""

    exit_status: int | None
    has_rebooted: bool = False
    # Whether it ran out of memory under a budget that --memory auto chose.
    needs_more_memory: bool = False
    # As `Job.false_starts`, without this attempt.
    false_starts: int = 0
    # Whether it was submitted with --requeue.
    may_requeue: bool = False
    # Whether it failed because its MPS server did, or another client of that server.
    was_taken_down: bool = False


_KILLED_AT_SHUTDOWN = [128 + each for each in (signal.SIGHUP, signal.SIGTERM, signal.SIGKILL)]
_MOST_FALSE_STARTS = 4
_REASONS = {
    "time": "its time was up",
    "budget": "it stayed over its budget",
    "trespass": "it used another claim's GPU",
}


def decide(attempt: Attempt, evidence: Evidence, retries_left: int) -> Outcome:
    status, ending = evidence.exit_status, attempt.ending
    cause = ending.cause if ending and not ending.through else None
    reason = ending and _reason_for(ending)
    # After a power cut the journal may lack its last lines, so the job may have begun after all.
    if not attempt.has_begun and not evidence.has_rebooted:
        if evidence.false_starts < _MOST_FALSE_STARTS:
            return Outcome("queued", rerun="never began")
        return Outcome("failed", status or 126, "its shell kept ending before the command began")
    if cause == "failed restore":
        return Outcome("failed", status, "it could not be resumed", "failed restore")
    if cause == "preempted":
        return Outcome("queued", status, "it made room for another job", "preempted")
    if cause == "time" and evidence.may_requeue:
        return Outcome("queued", status, reason, "more time")
    if ending and ending.cause == "cancel":
        return Outcome("cancelled", status, reason)
    if status is None or (evidence.has_rebooted and status in _KILLED_AT_SHUTDOWN):
        why = "the machine restarted" if evidence.has_rebooted else "its exit status was lost"
        return Outcome("lost", reason=why)
    # A job that saves its work on SIGTERM and exits with 0 has still not finished.
    if status == 0 and ending is None:
        return Outcome("done", 0)
    if evidence.was_taken_down:
        return Outcome("failed", status, "its MPS server had a fault", "taken down")
    if evidence.needs_more_memory:
        return Outcome("failed", status, "it ran out of GPU memory", "more memory")
    return Outcome("failed", status, reason, "retry" if retries_left > 0 else None)


def _reason_for(ending: Ending) -> str:
    if ending.through:
        return f"it was ended through claim {ending.through} ({ending.reason})"
    return _REASONS.get(ending.cause or "", ending.reason)
