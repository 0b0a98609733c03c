"""A submission: the jobs of one `submit`, kept in one journal that is only ever appended to.

The journal's first line is the `Order`, and each later line is an event. Every reader replays the
events by the rules in `Submission._apply`, and ignores one that does not fit the job's state. So
writers need no lock: if one process starts a job while another cancels it, the line that was
written first decides, and both learn the result by reading the journal back.
"""

import contextlib
import errno
import json
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuselect._processes import Process
from gpuselect._sweeps.auto_memory import Peaks
from gpuselect._sweeps.job import Attempt, Job, State

FORMAT = 1
JOURNAL = "journal.jsonl"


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


def first_line(order: Order, jobs: Sequence[tuple[str, str | list[str]]]) -> bytes:
    return json.dumps({"format": FORMAT, "order": order._asdict(), "jobs": jobs}).encode() + b"\n"


class Submission:
    """Raises OSError or ValueError if the journal is missing or its first line is damaged."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.id = os.path.basename(path)
        self.journal = os.path.join(path, JOURNAL)
        with open(self.journal, "rb") as file:
            line = file.readline()
            self.uid = os.fstat(file.fileno()).st_uid
        try:
            fields = json.loads(line)
            if fields["format"] != FORMAT:
                raise ValueError("it was written by a later release of gpuselect")
            self.order = Order(*(fields["order"][name] for name in Order._fields))
            self.jobs = {each: Job(each, cmd, self.order.submitted) for each, cmd in fields["jobs"]}
        except (KeyError, TypeError):
            raise ValueError("its first line is damaged") from None
        self.label: str | None = self.order.request.get("label")
        self.queued = OrderedDict(self.jobs)
        self.running: dict[str, Job] = {}
        # What keeps the dispatcher from starting jobs, such as a broken driver.
        self.trouble: str | None = None
        self.peaks = Peaks()
        # The Unix times of the first and the last of the latest attempts that never began.
        self.false_starts: tuple[float, float] | None = None
        # Hold this to see the jobs unchanged by other threads.
        self.lock = threading.RLock()
        self._offset = len(line)
        self.refresh()

    def log(self, job: Job) -> str:
        return os.path.join(self.path, f"{job.id}.log")

    def is_finished(self) -> bool:
        return not self.queued and not self.running

    def refresh(self) -> None:
        """Replay the events that were written since the last call."""
        with self.lock:
            if os.stat(self.journal).st_size <= self._offset:
                return
            with open(self.journal, "rb") as file:
                file.seek(self._offset)
                # A last line without its newline is still being written.
                whole_lines = b"".join(file.read().rpartition(b"\n")[:2])
            self._offset += len(whole_lines)
            for line in filter(None, whole_lines.split(b"\n")):
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    self._apply(**json.loads(line))

    def record(self, event: str, **fields: Any) -> None:
        """Append an event, and read the journal back."""
        # The leading newline ends a line that a full disk or a crash has cut short.
        line = f"\n{json.dumps({'event': event, 'at': time.time(), **fields})}\n".encode()
        descriptor = os.open(self.journal, os.O_WRONLY | os.O_APPEND)
        try:
            if os.write(descriptor, line) < len(line):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            os.close(descriptor)
        self.refresh()

    def record_of(self, job: Job, attempt: Attempt, event: str, **fields: Any) -> None:
        self.record(event, job=job.id, shell=attempt.shell.pid, **fields)

    def sync(self) -> None:
        """Make what has been recorded survive a power cut."""
        with open(self.journal, "rb") as file:
            os.fsync(file.fileno())

    def _apply(self, event: str, at: float = 0.0, **fields: Any) -> None:
        if event == "trouble":
            self.trouble = fields["text"]
        elif event == "cancel":
            for job in map(self.jobs.__getitem__, fields["jobs"]):
                if not job.has_ended() and fields.get("by_owner", True):
                    job.is_reported = True
                if job.state == "queued":
                    self._move(job, "cancelled")
                job.is_being_cancelled = job.state == "running"
        elif event == "retry":
            for job in filter(Job.has_ended, map(self.jobs.__getitem__, fields["jobs"])):
                job.failures, job.false_starts, job.queued_at, job.is_reported = 0, 0, at, False
                self._move(job, "queued")
        elif event == "reported":
            for job in filter(Job.has_ended, map(self.jobs.__getitem__, fields["jobs"])):
                job.is_reported = True
        else:
            job = self.jobs[fields["job"]]
            if job.state == "queued":
                self._apply_to_queued(job, event, at, fields)
            elif (
                job.state == "running" and job.attempt and job.attempt.shell.pid == fields["shell"]
            ):
                self._apply_to_running(job, job.attempt, event, at, fields)

    def _apply_to_queued(self, job: Job, event: str, at: float, fields: dict[str, Any]) -> None:
        if event == "start":
            processes = (Process(*fields["process"]), Process(*fields["parent"]))
            details = ("claims_folder", "gpus", "gpu_names", "budget", "capacity", "log_offset")
            job.attempt = Attempt(*processes, at, *(fields[name] for name in details))
            job.attempt.supervisor = Process(*fields["by"]) if "by" in fields else None
            job.attempts += 1
            self.trouble = None
            self._move(job, "running")
        elif event == "refuse":
            self._move(job, "failed", fields["status"], fields["reason"])

    def _apply_to_running(
        self, job: Job, attempt: Attempt, event: str, at: float, fields: dict[str, Any]
    ) -> None:
        if event == "begin":
            attempt.has_begun = True
        elif event == "adopted":
            attempt.supervisor = Process(*fields["by"])
        elif event == "exit":
            attempt.exit_status = fields["status"]
        elif event == "memory":
            self._note_peak(attempt, fields["peak"], fields["settled"])
            self.peaks.add_need(fields.get("need", 0))
            if "budget" in fields:
                attempt.budget, attempt.is_unlimited = fields["budget"], True
        elif event == "end":
            self._end(job, attempt, at, fields)

    def _end(self, job: Job, attempt: Attempt, at: float, fields: dict[str, Any]) -> None:
        # `outcome` is a `outcome.Outcome`.
        state, status, reason, rerun = fields["outcome"]
        attempt.ended = at
        if rerun == "never began":
            job.attempts -= 1
            job.false_starts += 1
            self.false_starts = (self.false_starts[0] if self.false_starts else at, at)
        else:
            job.false_starts, self.false_starts = 0, None
            self._note_peak(attempt, fields["peak"], settled=state == "done")
            self.peaks.add_need(fields.get("need", 0))
        if rerun == "retry":
            job.failures += 1
        elif rerun == "more memory":
            job.outgrown.append(attempt.budget or 0)
        if job.is_being_cancelled:
            self._move(job, "cancelled", status)
        elif rerun == "never began":
            self._move(job, "queued")
            self.queued.move_to_end(job.id, last=False)
        elif rerun:
            job.queued_at = at
            self._move(job, "queued", None, reason)
        else:
            self._move(job, state, status, reason)

    def _note_peak(self, attempt: Attempt, peak: int | None, settled: bool) -> None:
        if peak is not None:
            attempt.peak = max(peak, attempt.peak or 0)
        self.peaks.add(attempt.peak, attempt.capacity, settled)

    def _move(
        self, job: Job, state: State, status: int | None = None, reason: str | None = None
    ) -> None:
        job.state, job.exit_status, job.reason = state, status, reason
        job.is_being_cancelled = False
        for name, group in (("queued", self.queued), ("running", self.running)):
            if name == state:
                group[job.id] = job
            else:
                group.pop(job.id, None)
