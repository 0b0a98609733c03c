"""What a rank tells the wrapper: its row of the table, its memory as it changes, and its end."""

import contextlib
import json
import os
import select
import signal
import stat
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from gpuselect._devices.gpu import Gpu, short_name

if TYPE_CHECKING:
    from gpuselect._claims.peak import PeakMeter

RankRow = dict[str, Any]
# A rank reports at most once in this fraction of its age, and at least this often if it has news.
_PAUSE_BY_AGE = 0.01
_LONGEST_PAUSE = 1.0


def rank_row(
    rank: int, local_rank: int, gpus: Sequence[Gpu], meter: "PeakMeter | None" = None
) -> RankRow:
    """A rank with several GPUs shows the least free and total memory, and the highest use."""

    def least(sizes: list[int | None]) -> int | None:
        return min((size for size in sizes if size is not None), default=None)

    return {
        "rank": rank,
        "local_rank": local_rank,
        "host": os.uname().nodename,
        "pid": os.getpid(),
        "gpus": [gpu.uuid for gpu in gpus],
        "indices": [short_name(gpu) for gpu in gpus],
        "name": gpus[0].name if gpus else None,
        "memory_free": least([gpu.memory_free for gpu in gpus]),
        "memory_total": least([gpu.memory_total for gpu in gpus]),
        "memory_used": meter and meter.latest,
        "memory_peak": meter and meter.peak,
        "device_memory_peak": meter and meter.device_peak,
    }


class Reporter:
    """Sends a rank's news to the wrapper.

    On the wrapper's host that is through its FIFO. Elsewhere it is a marked line on stderr, which
    mpirun carries home and the wrapper takes out, so hosts need share no files and open no ports.
    """

    def __init__(self, address: str, rank: int) -> None:
        self._marker = os.path.basename(os.path.dirname(address))
        self._rank = rank
        fifo = _open_fifo(address)
        self.is_beside_wrapper = fifo is not None
        self.descriptor = os.dup(2) if fifo is None else fifo
        # If the wrapper is killed, writing to it must not end the rank or its watcher.
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        self._started = time.monotonic()
        self._next_report = 0.0
        self._sent: RankRow = {}
        self._unsent: RankRow = {}

    def send(self, **news: Any) -> None:
        payload = json.dumps({"rank": self._rank, **news}).replace("@", r"\u0040")
        with contextlib.suppress(OSError):
            os.write(self.descriptor, f"@{self._marker}@{payload}@\n".encode())

    def on_growth(self, meter: "PeakMeter") -> Callable[[], None]:
        """The function for the meter to call after each sample."""
        return lambda: self._note_sample(meter)

    def _note_sample(self, meter: "PeakMeter") -> None:
        # Between two reports the highest use is kept, so that no spike is lost.
        used = dict(self._unsent.get("used", {}))
        for uuid, size in meter.used.items():
            if size is not None:
                used[uuid] = max(size, used.get(uuid, 0))
        news = self._unsent = {"used": used, "memory_peak": meter.peak}
        if meter.latest is None:
            news["device_memory_peak"] = meter.device_peak

        # A new peak goes at once, since the watcher may be killed together with its rank.
        now = time.monotonic()
        is_due = now >= self._next_report or meter.peak != self._sent.get("memory_peak")
        if is_due and self._has_room(0):
            if news != self._sent:
                self.send(**news | {"device_memory_peak": meter.device_peak})
            self._sent, self._unsent = news, {}
            self._next_report = now + min(_LONGEST_PAUSE, (now - self._started) * _PAUSE_BY_AGE)

    def _has_room(self, seconds: float) -> bool:
        """A wrapper that has been stopped reads nothing, and the watcher has other work to do."""
        poll = select.poll()
        poll.register(self.descriptor, select.POLLOUT)
        return bool(poll.poll(seconds * 1000))

    def close(self) -> None:
        """Say that the rank has ended. Later news goes nowhere."""
        ended = time.time()
        if self._has_room(_LONGEST_PAUSE):
            self.send(**self._unsent, ended=ended)
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.descriptor)


def _open_fifo(address: str) -> int | None:
    try:
        descriptor = os.open(address, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return None
    # On another host, anyone could have put something at that path.
    status = os.fstat(descriptor)
    if stat.S_ISFIFO(status.st_mode) and status.st_uid == os.geteuid():
        os.set_blocking(descriptor, True)
        return descriptor
    os.close(descriptor)
    return None
