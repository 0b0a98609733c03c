"""What a rank tells the wrapper: its start, its memory as it changes, and its end."""

import contextlib
import json
import os
import select
import signal
import stat
import time
from collections.abc import Callable, Sequence
from typing import Any

from gpuselect._base.units import format_ranges
from gpuselect._claims.claimant import Grant
from gpuselect._claims.launchers import Rank
from gpuselect._claims.peak import PeakMeter
from gpuselect._pinning.placement import card_names, numa_nodes_of
from gpuselect._ranks.rows import RankRow, rank_row, with_other_gpus

# The pause between a rank's reports is this fraction of its age, up to the longest pause. A long
# job needs fewer reports, since the wrapper's timeline gets coarser too.
_PAUSE_BY_AGE = 0.01
_LONGEST_PAUSE = 1.0


class Reporter:
    """Sends a rank's news to the wrapper.

    On the wrapper's host that is through its FIFO. Elsewhere it is a marked line on stderr, which
    mpirun carries home and the wrapper takes out, so hosts need share no files and open no ports.
    """

    def __init__(self, address: str, rank: Rank | None, wants_numa: bool) -> None:
        # Finding the NUMA nodes takes milliseconds, so it is done only if they will be shown.
        self._wants_numa = wants_numa
        self._marker = os.path.basename(os.path.dirname(address))
        self._rank, self._local_rank = (rank.rank, rank.local_rank) if rank else (0, 0)
        self._world_size = rank.world_size if rank else 1
        self._notices: list[str] = []
        fifo = _open_fifo(address)
        self.is_beside_wrapper = fifo is not None
        self.descriptor = os.dup(2) if fifo is None else fifo
        # If the wrapper is killed, writing to it must not end the rank or its supervisor.
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        self._started = time.monotonic()
        self._next_report = 0.0
        self._sent: RankRow = {}
        self._unsent: RankRow = {}
        self._other_gpus: dict[str, Any] = {}

    def send(self, **news: Any) -> None:
        payload = json.dumps({"rank": self._rank, **news}).replace("@", r"\u0040")
        with contextlib.suppress(OSError):
            os.write(self.descriptor, f"@{self._marker}@{payload}@\n".encode())

    def tell(self, notice: str) -> None:
        """Have the wrapper say this, once for all the ranks that have the same to say."""
        self._notices.append(notice)

    def send_start(self, grant: Grant | None = None, nics: Sequence[str] = ()) -> None:
        """There is no grant for a rank without a GPU."""
        budgets = grant.record.budgets if grant else None
        nodes = numa_nodes_of(grant.gpus, grant.machine) if grant and self._wants_numa else ()
        self.send(
            **rank_row(self._rank, self._local_rank, grant.gpus if grant else ()),
            memory_budget=min(budgets) if budgets else None,
            # As ranges, since only a short line is sure not to mix with other ranks' lines.
            cpus=format_ranges(os.sched_getaffinity(0)),
            numa_nodes=nodes or None,
            nic=card_names(nics) or None,
            world_size=self._world_size,
            notices=self._notices,
        )

    def on_growth(self, meter: PeakMeter) -> Callable[[], None]:
        """The function for the meter to call after each sample."""
        return lambda: self._note_sample(meter)

    def _note_sample(self, meter: PeakMeter) -> None:
        # Between two reports the highest use is kept, so that no spike is lost.
        used = dict(self._unsent.get("used", {}))
        uses = meter.guard.other_gpus.uses if meter.guard else {}
        for uuid, size in (meter.used | {uuid: uses[uuid].total() for uuid in uses}).items():
            used[uuid] = max(size, used.get(uuid, 0))
        news: RankRow = {"used": used, "memory_peak": meter.peak, "other_gpus": self._other_gpus}
        news = self._unsent = with_other_gpus(news, uses.values())
        self._other_gpus = news["other_gpus"]
        if meter.latest is None:
            news["device_memory_peak"] = meter.device_peak

        # A new peak goes at once, since the supervisor may be killed together with its rank.
        now = time.monotonic()
        has_peak = any(news[key] != self._sent.get(key) for key in ("memory_peak", "other_gpus"))
        is_due = now >= self._next_report or has_peak
        if is_due and self._has_room(0):
            if news != self._sent:
                self.send(**news | {"device_memory_peak": meter.device_peak})
            self._sent, self._unsent = news, {}
            self._next_report = now + min(_LONGEST_PAUSE, (now - self._started) * _PAUSE_BY_AGE)

    def _has_room(self, seconds: float) -> bool:
        """Whether a report can be sent without blocking, which it would if the wrapper stopped."""
        poll = select.poll()
        poll.register(self.descriptor, select.POLLOUT)
        return bool(poll.poll(seconds * 1000))

    def close(self, was_ended: bool = False) -> None:
        """Say that the rank has ended, and whether gpuselect ended it. Later news goes nowhere."""
        ended = time.time()
        if self._has_room(_LONGEST_PAUSE):
            self.send(**self._unsent, ended=ended, was_ended=was_ended)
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
