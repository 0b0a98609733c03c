"""Each rank's memory: its row, the way from the rank to the wrapper, and the table."""

import contextlib
import json
import os
import re
import signal
import stat
import sys
from collections.abc import Callable, Sequence
from typing import Any

from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._units import format_size

RankRow = dict[str, Any]
_HEADINGS = {"memory_used": "Used", "memory_peak": "Peak"}
# What mpirun may put before each line: `[1] ` or `[job,1]<stderr>: `.
_TAG = rb"(?:(?m:^)(?:\[[^]\n]{1,200}\])+(?:<stderr>:)? ?)?"
_LONE_TAG = re.compile(rb"(?m)^\[[0-9,]+\](<stderr>:)? ?\Z")


def rank_row(
    rank: int, local_rank: int, gpus: Sequence[Gpu], meter: PeakMeter | None = None
) -> RankRow:
    """With several GPUs, free and total memory are the least and the use is the most of any one."""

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
        # A wrapper that was killed must take neither the rank nor its watcher with it.
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)

    def send(self, **news: Any) -> None:
        payload = json.dumps({"rank": self._rank, **news}).replace("@", r"\u0040")
        with contextlib.suppress(OSError):
            os.write(self.descriptor, f"@{self._marker}@{payload}@\n".encode())

    def on_growth(self, meter: PeakMeter) -> Callable[[], None]:
        """Peaks are sent as they rise, since a rank that is killed gets no last word."""
        sent: dict[str, int | None] = {}

        def send_peaks() -> None:
            peaks = {"memory_peak": meter.peak, "device_memory_peak": meter.device_peak}
            if (
                not sent
                or meter.peak != sent["memory_peak"]
                or (meter.peak is None and peaks != sent)
            ):
                sent.update(peaks)
                self.send(**peaks)

        return send_peaks

    def close(self) -> None:
        """Later news goes nowhere."""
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


class Collector:
    """Takes the ranks' news out of a stream, and passes the rest on."""

    def __init__(self, address: str) -> None:
        self._opening = f"@{os.path.basename(os.path.dirname(address))}@".encode()
        self._pattern = re.compile(_TAG + re.escape(self._opening) + rb"([^@\n]*)(@\r?\n|@?\r?\Z)")
        self._pending = b""

    def feed(self, chunk: bytes) -> tuple[bytes, list[RankRow]]:
        """An empty chunk ends the stream."""
        text, news = self._pending + chunk, []
        self._pending = b""

        def take(match: re.Match[bytes]) -> bytes:
            if match[2].endswith(b"\n"):
                with contextlib.suppress(ValueError):
                    news.append(json.loads(match[1]))
            else:
                self._pending = match[0]
            return b""

        text = self._pattern.sub(take, text)
        start = text.rfind(b"@", -len(self._opening))
        if chunk and not self._pending and start >= 0 and self._opening.startswith(text[start:]):
            text, self._pending = text[:start], text[start:]
        # MPICH writes a line's tag by itself, and only the rest shows whether that is news.
        if chunk and (tag := _LONE_TAG.search(text)):
            text, self._pending = text[: tag.start()], tag[0] + self._pending
        return text, news


def print_rank_table(rows: Sequence[RankRow], title: str, columns: Sequence[str] = ()) -> None:
    from gpuselect._tables import Column, print_table

    def size(row: RankRow, key: str) -> str:
        if key == "memory_peak" and row[key] is None and row["device_memory_peak"]:
            return f"unknown (device: {format_size(row['device_memory_peak'])})"
        return format_size(row[key])

    if sys.stderr is None:
        return
    keys = ("memory_free", "memory_total", *columns)
    headings = ("Free", "Total", *(_HEADINGS[key] for key in columns))
    print_table(
        [
            Column("Host"),
            Column("Rank", right=True),
            Column("GPU", right=True),
            Column("Name", shrinks=True),
            *(Column(heading, right=True) for heading in headings),
        ],
        [
            [
                row["host"],
                str(row["rank"]),
                ",".join(row["indices"]) or "none",
                row["name"] or "",
                *(size(row, key) for key in keys),
            ]
            for row in rows
        ],
        title=f"gpuselect: {title}",
        file=sys.stderr,
    )
