"""A submission's journal, and the state of its jobs that follows from it."""

import contextlib
import errno
import functools
import heapq
import itertools
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from gpuselect._base.config import VARIABLES, load_usable_settings
from gpuselect._base.records import Ending, Process
from gpuselect._base.units import MIB
from gpuselect._store.folder import Folder, write_all
from gpuselect._sweeps.job import AUTO, Attempt, Commands, Job, Order, State, id_of, read_first_line
from gpuselect._sweeps.lessons import HostUse, Peaks, ResultsByPlace, gpus_of, host_of

# The jobs of one submission, and what each event in its journal does to them.
#
# An event that does not fit a job's state is ignored.

# Such a job was not at fault, so it keeps its place.
_RERUN_FIRST = ("never began", "preempted", "taken down")


class JobTable:
    def __init__(self, order: Order, commands: Commands) -> None:
        self.order = order
        self.label: str | None = order.request.get("label")
        self.most_at_once = order.most_at_once
        self.queued: dict[str, Job] = {}
        self.running: dict[str, Job] = {}
        # Those that have ended without success.
        self.unsuccessful: dict[str, Job] = {}
        # Of the queued jobs, those that wait for other jobs, and those that can start.
        self.waiting: dict[str, Job] = {}
        self.ready: dict[str, Job] = {}
        # Those whose last attempts may still be running on hosts that do not answer.
        self.in_doubt: dict[str, Job] = {}
        # By host, why it starts none of these jobs.
        self.host_troubles: dict[str, str] = {}
        # Whether the jobs that it depends on have ever been seen to be finished.
        self.was_ready = not order.upstream()
        # Whether one of those runs again, so that a job which is queued again must wait for it.
        self._waits_again = False
        # What keeps the dispatcher from starting jobs, such as a broken driver.
        self.trouble: str | None = None
        self.peaks = Peaks()
        self.gpu_results = ResultsByPlace(gpus_of)
        self.host_results = ResultsByPlace(host_of)
        # The most that any of its measured jobs has taken of the host.
        self.host_use = HostUse()
        # The Unix times of the first and the last of the latest attempts that never began.
        self.false_starts: tuple[float, float] | None = None
        # The ready jobs by priority and place. It may have entries that are out of date.
        self._heap: list[tuple[int, int, str]] = []
        self._places = itertools.count(1)
        words = order.request | ({"memory": AUTO} if order.auto_memory else {})
        self.jobs = {
            job_id: Job(job_id, command, order.submitted, index=index, words=words)
            for index, (job_id, command) in enumerate(commands)
        }
        for job in self.jobs.values():
            self._queue(job, order.submitted)

    def is_finished(self) -> bool:
        return not (self.queued or self.running or self.in_doubt)

    def first_ready(self) -> Job | None:
        """The job to start next."""
        while self._heap:
            job = self.ready.get(self._heap[0][2])
            if job and _rank(job) == self._heap[0]:
                return job
            heapq.heappop(self._heap)
        return None

    def apply(self, event: str, at: float = 0.0, **fields: Any) -> None:
        if event == "trouble":
            self.trouble = fields["text"]
        elif event == "host troubles":
            self.host_troubles = fields["troubles"]
        elif event == "found":
            self._find_again(self.jobs[fields["job"]], fields["shell"])
        elif event == "ready":
            self.was_ready, self._waits_again = True, False
            for job in list(self.waiting.values()):
                job.is_waiting, job.queued_at, job.ready_at = False, at, at
                self._file(job)
        elif event == "blocked":
            for job in list(self.waiting.values()):
                self._end(job, "cancelled", at, reason=fields["reason"])
                job.is_blocked = True
        elif event == "limit":
            self.most_at_once = fields["most_at_once"]
        elif event == "update":
            self._update(self._named(fields), at, fields["words"], fields["hold"])
        elif "jobs" in fields:
            self._waits_again |= fields.get("waits_again", False)
            for job in self._named(fields):
                self._apply_to_any(job, event, at, fields)
        else:
            job = self.jobs[fields["job"]]
            if job.id in self.ready:
                self._apply_to_ready(job, event, at, fields)
            elif (
                job.state == "running" and job.attempt and job.attempt.shell.pid == fields["shell"]
            ):
                self._apply_to_running(job, job.attempt, event, at, fields)

    def _named(self, fields: dict[str, Any]) -> Iterator[Job]:
        return map(self.jobs.__getitem__, fields["jobs"])

    def _apply_to_any(self, job: Job, event: str, at: float, fields: dict[str, Any]) -> None:
        if event == "cancel" or (event == "withdraw" and job.state != "running"):
            if (job.is_blocked or not job.is_finished()) and fields.get("by_owner", True):
                self._report(job, fields)
            if job.state == "queued":
                self._end(job, "cancelled", at, reason=fields.get("reason"))
            elif job.state == "running":
                job.reason = fields.get("reason", job.reason)
                if job.attempt and fields.get("by"):
                    job.attempt.canceller = Process(*fields["by"])
            elif event == "cancel" and job.is_in_doubt() and "by" in fields:
                # Its groups stay the same, and filing it again would change its revision.
                job.state, job.reason = "cancelled", fields.get("reason")
            job.is_being_cancelled, job.is_blocked = job.state == "running", False
        elif event == "retry" and job.has_ended():
            job.failures, job.false_starts = 0, 0
            job.is_reported, job.reported_to = False, frozenset()
            self._queue(job, at)
        elif event == "retry" and job.state == "queued" and job.is_held:
            # Stored journals have this: release 0.2 showed a held job as failed.
            self._update([job], at, {}, hold=False)
        elif event == "gone" and job.attempt and job.attempt.is_in_doubt:
            job.attempt.is_in_doubt = False
            self._file(job)
        elif event == "reported" and job.has_ended():
            self._report(job, fields)

    def _report(self, job: Job, fields: dict[str, Any]) -> None:
        job.is_reported = True
        job.reported_to = job.reported_to.union(fields.get("scripts", ()))

    def _find_again(self, job: Job, shell: int) -> None:
        """Its host answers again, so the attempt counts as running until the host says more."""
        attempt = job.attempt
        if attempt and attempt.is_in_doubt and attempt.shell.pid == shell:
            attempt.is_in_doubt, attempt.ended = False, None
            attempt.is_retried = job.state == "queued"
            job.is_being_cancelled = job.state == "cancelled"
            job.is_reported &= job.is_being_cancelled
            job.reason = job.reason if job.is_being_cancelled else None
            job.state, job.ended, job.is_waiting = "running", None, False
            self._file(job)

    def _update(
        self, jobs: Iterable[Job], at: float, words: dict[str, Any], hold: bool | None
    ) -> None:
        before = after = words
        for job in jobs:
            # Jobs that had the same words go on sharing them, which a long list needs.
            if job.words is not before:
                before, after = job.words, job.words | words
            job.words = after
            if hold is not None and hold != job.is_held:
                job.is_held, job.ready_at = hold, at
            self._file(job)

    def _apply_to_ready(self, job: Job, event: str, at: float, fields: dict[str, Any]) -> None:
        # A job that has changed since its GPUs were asked for must ask again.
        if fields.get("revision", job.revision) != job.revision:
            return
        if event == "start":
            processes = (Process(*fields["process"]), Process(*fields["parent"]))
            details = ("claims_folder", "gpus", "gpu_names", "budget", "capacity", "log_offset")
            job.attempt = Attempt(*processes, at, *(fields[name] for name in details))
            job.attempt.supervisor = Process(*fields["by"]) if "by" in fields else None
            job.attempt.is_measured = job.is_measured()
            job.attempt.is_under_mps = fields.get("mps", False)
            job.attempt.host, job.attempt.claim_id = fields.get("host"), fields.get("claim_id", "")
            job.attempts += 1
            self.trouble = None
            job.state, job.reason = "running", None
            self._file(job)
        elif event == "refuse":
            self._end(job, "failed", at, fields["status"], fields["reason"])

    def _apply_to_running(
        self, job: Job, attempt: Attempt, event: str, at: float, fields: dict[str, Any]
    ) -> None:
        if event == "begin":
            attempt.has_begun = True
            attempt.process = Process(*fields.get("process", attempt.process))
        elif event == "adopted":
            attempt.supervisor = Process(*fields["by"])
        elif event == "ending":
            reason = fields.get("reason", fields["cause"])
            attempt.ending = Ending(reason, None, fields["cause"], fields.get("through"))
        elif event == "exit":
            attempt.exit_status = fields["status"]
        elif event == "memory":
            self._note_use(attempt, fields, fields["settled"])
            attempt.has_settled |= fields["settled"]
            if "budget" in fields:
                attempt.budget, attempt.is_unlimited = fields["budget"], True
        elif event == "end":
            self._end_attempt(job, attempt, at, fields)

    def _end_attempt(self, job: Job, attempt: Attempt, at: float, fields: dict[str, Any]) -> None:
        # This is an `Outcome`, as a list.
        state, status, reason, rerun = fields["outcome"]
        if fields.get("ran") is not None:
            at = min(at, attempt.started + fields["ran"])
        attempt.ended, attempt.outcome = at, fields["outcome"]
        attempt.is_in_doubt = fields.get("in_doubt", False)
        if rerun == "never began":
            job.attempts -= 1
            job.false_starts += 1
            self.false_starts = (self.false_starts[0] if self.false_starts else at, at)
        else:
            job.false_starts, self.false_starts = 0, None
            self._note_use(attempt, fields, settled=state == "done")
        self.gpu_results.add(job, attempt)
        self.host_results.add(job, attempt)
        if rerun == "retry":
            job.failures += 1
        elif rerun == "taken down":
            job.times_taken_down += 1
        elif rerun == "more memory":
            job.outgrown.append(attempt.budget or 0)
        if job.is_being_cancelled:
            self._end(job, "cancelled", at, status, job.reason)
        elif rerun or (attempt.is_retried and state != "done"):
            self._queue(job, at, keeps_place=rerun in _RERUN_FIRST)
            job.reason = reason
        else:
            self._end(job, state, at, status, reason)

    def _note_use(self, attempt: Attempt, fields: dict[str, Any], settled: bool) -> None:
        if fields["peak"] is not None:
            attempt.peak = max(fields["peak"], attempt.peak or 0)
        self.peaks.add(attempt.peak, attempt.capacity, settled)
        self.peaks.add_need(fields.get("need", 0))
        self.host_use = self.host_use.at_least(HostUse(*fields.get("host", ())))

    def _queue(self, job: Job, at: float, keeps_place: bool = False) -> None:
        if not keeps_place:
            job.queued_at, job.place = at, next(self._places)
        # One that is queued again by `retry` waits once more, as the others may be running again.
        must_wait = job.state != "running" or self._waits_again
        job.is_waiting = must_wait and bool(self.order.after or self.order.after_any)
        job.state, job.exit_status, job.reason, job.ended = "queued", None, None, None
        job.ready_at, job.is_blocked = at, False
        self._file(job)

    def _end(
        self,
        job: Job,
        state: State,
        at: float,
        status: int | None = None,
        reason: str | None = None,
    ) -> None:
        job.state, job.exit_status, job.reason, job.ended = state, status, reason, at
        job.is_being_cancelled = job.is_waiting = job.is_held = False
        self._file(job)

    def _file(self, job: Job) -> None:
        """Put a job that has changed into the groups in which it now belongs."""
        is_queued = job.state == "queued"
        is_in_doubt = job.is_in_doubt()
        is_ready = is_queued and not (job.is_waiting or job.is_held or is_in_doubt)
        for group, belongs in (
            (self.queued, is_queued),
            (self.running, job.state == "running"),
            (self.unsuccessful, job.has_ended() and job.state != "done"),
            (self.waiting, job.is_waiting),
            (self.ready, is_ready),
            (self.in_doubt, is_in_doubt),
        ):
            if belongs:
                group[job.id] = job
            elif group:
                group.pop(job.id, None)
        job.revision += 1
        if is_ready:
            heapq.heappush(self._heap, _rank(job))


def _rank(job: Job) -> tuple[int, int, str]:
    return -job.priority(), job.place, job.id


# A submission: the jobs of one `submit`, kept in one journal that is only ever appended to.
#
# The journal's first line is the `Order`, and each later line is an event. Every reader replays the
# events by the rules of `JobTable`. So writers need no lock: if one process starts a job while
# another cancels it, the line that was written first decides, and both learn the result by reading
# the journal back.

JOURNAL = "journal.jsonl"
# Release 0.3 marked with this the events that it wrote only for release 0.2.
_TRANSLATED = "translated"


class Submission(JobTable):
    """Raises OSError or ValueError if the journal is missing or its first line is damaged."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = os.path.basename(path)
        self.id = id_of(self.name)
        self.journal = os.path.join(path, JOURNAL)
        with open(self.journal, "rb") as file:
            line = file.readline()
            self.uid = os.fstat(file.fileno()).st_uid
        super().__init__(*read_first_line(line))
        # Hold this to see the jobs unchanged by other threads.
        self.lock = threading.RLock()
        self._offset = len(line)
        self.refresh()

    def log(self, job: Job) -> str:
        return os.path.join(self.path, f"{job.id}.log")

    @property
    def version(self) -> int:
        """It rises with every event that is read."""
        return self._offset

    def running_attempts(self) -> list[Attempt]:
        with self.lock:
            return [job.attempt for job in self.running.values() if job.attempt]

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
                    if _TRANSLATED not in (fields := json.loads(line)):
                        self.apply(**fields)

    def record(self, event: str, **fields: Any) -> None:
        """Append an event, and read the journal back."""
        self.record_together([{"event": event, **fields}])

    def record_together(self, events: Iterable[dict[str, Any]]) -> None:
        """Append these in one write, so that no reader sees the state between them."""
        now = time.time()
        # The leading newline ends a line that a full disk or a crash has cut short.
        lines = "".join(f"\n{json.dumps(each | {'at': now})}\n" for each in events).encode()
        descriptor = os.open(self.journal, os.O_WRONLY | os.O_APPEND)
        try:
            if os.write(descriptor, lines) < len(lines):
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


# A cancellation that the journal cannot take, because its disk is full or read-only.
#
# It waits in the claims folder instead. The dispatcher moves it into the journal before it records
# any start or end, so a cancelled job neither starts nor is tried again.

_LARGEST_FILE = 16 * MIB


def defer_cancellation(submission: Submission, cancellation: dict[str, Any]) -> None:
    with Folder(_claims_path(submission), create=True) as folder:
        cancellations = [*_read(folder, submission), cancellation]
        with folder.replacing(_name(submission), submission.uid) as descriptor:
            write_all(descriptor, json.dumps(cancellations).encode())


def record_deferred_cancellation(submission: Submission) -> None:
    """Raises OSError if there is one, and the journal still cannot be written."""
    path = _claims_path(submission)
    if os.path.lexists(os.path.join(path, _name(submission))):
        with submission.lock, Folder(path) as folder:
            for cancellation in _read(folder, submission):
                submission.record(**cancellation)
            folder.remove(_name(submission))


def deferred_cancellations(submission: Submission) -> list[dict[str, Any]]:
    path = _claims_path(submission)
    if not os.path.lexists(os.path.join(path, _name(submission))):
        return []
    with Folder(path) as folder:
        return _read(folder, submission)


def _read(folder: Folder, submission: Submission) -> list[dict[str, Any]]:
    """Anyone can make a file of this name, so only the jobs' owner is believed."""
    file = folder.read(_name(submission), _LARGEST_FILE)
    return list(json.loads(file.content)) if file and file.uid == submission.uid else []


def _name(submission: Submission) -> str:
    return f"{submission.id}.cancelled"


def _claims_path(submission: Submission) -> str:
    chosen = submission.order.environment.get(VARIABLES["dir"])
    return os.path.expanduser(chosen) if chosen else _site_folder()


@functools.cache
def _site_folder() -> str:
    return load_usable_settings().dir
