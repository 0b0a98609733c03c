"""A submitted job, and one run of it."""

import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from gpuselect._records import ClaimRecord, Command, Ending, Process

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
    # As an `outcome.Outcome`, once it has ended.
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
    # The scripts that know it, as `scripts.enclosing_scripts` names them.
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
