"""A submission: the jobs of one `submit`, kept in one journal that is only ever appended to.

The journal's first line is the `Order`, and each later line is an event. Every reader replays the
events by the rules of `JobTable`. So writers need no lock: if one process starts a job while
another cancels it, the line that was written first decides, and both learn the result by reading
the journal back.
"""

import contextlib
import errno
import json
import os
import threading
import time
from collections.abc import Iterable
from typing import Any

from gpuselect._sweeps.job import Attempt, Job
from gpuselect._sweeps.job_table import JobTable
from gpuselect._sweeps.order import id_of, read_first_line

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
