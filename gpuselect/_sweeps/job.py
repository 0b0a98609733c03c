"""A submitted job, and one run of it."""

import shlex
from dataclasses import dataclass, field
from typing import Literal

from gpuselect._records import ClaimRecord, Command, Process

State = Literal["queued", "running", "done", "failed", "cancelled", "lost"]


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
    # Release 0.2 has none.
    supervisor: Process | None = None

    def as_claim(self, job_id: str, uid: int) -> ClaimRecord:
        """What names the job's processes, even if its claim has been released."""
        return ClaimRecord(job_id, uid, Command(self.process), ())


@dataclass(slots=True)
class Job:
    id: str
    # A shell command line, or a program and its arguments.
    command: str | list[str]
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
    # The attempts in a row that ended before the command began.
    false_starts: int = 0
    is_being_cancelled: bool = False
    # Whether its owner knows how it ended, from `wait` or from having cancelled it.
    is_reported: bool = False
    # The present attempt, or else the last one.
    attempt: Attempt | None = None

    def has_ended(self) -> bool:
        return self.state not in ("queued", "running")

    def has_failed(self) -> bool:
        """Whether `--failed` means it."""
        return self.state in ("failed", "lost")

    def command_line(self) -> str:
        return self.command if isinstance(self.command, str) else shlex.join(self.command)
