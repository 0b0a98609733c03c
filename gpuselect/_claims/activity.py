"""Keeping a live claim's activity note up to date.

From the note, `status` learns for how long a claim has been idle, and `history` learns how long a
killed process held its GPUs.
"""

import threading
import time

from gpuselect._records import Activity, ClaimRecord
from gpuselect._store import clock
from gpuselect._store.folder import Folder
from gpuselect._store.notes import write_activity

# The note is rewritten after a tenth of the claim's age, but within these bounds. A killed claim
# is undercharged by at most that pause.
SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class ActivityWriter:
    def __init__(self, folder: Folder, record: ClaimRecord) -> None:
        self._folder = folder
        self._record = record
        self._began = self._written_at = time.monotonic()
        self._written = Activity()
        self._idle_since: float | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def update(self, is_idle: bool, peak: int | None) -> None:
        """Call it after every sample. It seldom writes."""
        self._idle_since = (self._idle_since or time.time()) if is_idle else None
        now, written = time.monotonic(), self._written
        has_news = (self._idle_since, peak) != (written.idle_since, written.memory_peak)
        pause = 0 if has_news else min((now - self._began) / 10, _LONGEST_PAUSE)
        if now - self._written_at < max(pause, SHORTEST_PAUSE):
            return
        self._written, self._written_at = (
            Activity(clock.time_of(self._record), self._idle_since, peak),
            now,
        )
        with self._lock:
            if not self._is_closed:
                write_activity(self._folder, self._record, self._written)

    def close(self) -> None:
        """Once this returns nothing more is written, so the claim's files can be removed."""
        with self._lock:
            self._is_closed = True
