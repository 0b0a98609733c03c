"""The file of `--trace`: a CSV copy of the timeline, which is whole at every moment."""

import contextlib
import csv
import io
import os
import stat
from collections.abc import Iterable, Mapping

from gpuselect._messages import say
from gpuselect._ranks.rank_row import RankRow, indices_of
from gpuselect._ranks.timeline import Timeline
from gpuselect._store.folder import replacing, write_all

_HEADER = b"time,host,rank,gpu,memory_used\n"


def is_plain_file(path: str) -> bool:
    """False for a pipe or a device, and for /dev/stdout, which may lead to the job's own log."""
    names_a_descriptor = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return os.path.isfile(path) and not names_a_descriptor


class Trace:
    """After a failure it says so once and writes no more, and the job goes on."""

    def __init__(self, path: str, file: io.FileIO) -> None:
        self.has_failed = False
        self._path = path
        self._file = file
        self._can_be_replaced = is_plain_file(path)
        self._append(_HEADER)

    def add_last_step(self, timeline: Timeline, rows: Mapping[int, RankRow]) -> None:
        if timeline.times:
            self._append(_lines(timeline, rows, [-1]))

    def rewrite(self, timeline: Timeline, rows: Mapping[int, RankRow]) -> None:
        """Replace the file in one move, so that a kill leaves either the old or the new one."""
        if self.has_failed or not self._can_be_replaced:
            return
        path = os.path.realpath(self._path)
        try:
            with replacing(path, stat.S_IMODE(os.fstat(self._file.fileno()).st_mode)) as descriptor:
                write_all(descriptor, _HEADER + _lines(timeline, rows, range(len(timeline.times))))
            self._file.close()
            self._file = io.FileIO(path, "a")
        except OSError as error:
            self._fail(error)

    def _append(self, lines: bytes) -> None:
        written = 0
        try:
            while not self.has_failed and written < len(lines):
                written += self._file.write(lines[written:])
        except OSError as error:
            # A full disk must not leave half a line.
            with contextlib.suppress(OSError):
                self._file.truncate(self._file.tell() - written)
            self._fail(error)

    def _fail(self, error: OSError) -> None:
        self.has_failed = True
        say(f"--trace: cannot write {self._path}: {error.strerror}; the job goes on without it")


def _lines(timeline: Timeline, rows: Mapping[int, RankRow], steps: Iterable[int]) -> bytes:
    columns = [
        (row["host"], rank, index, timeline.series[rank, uuid])
        for rank, row in sorted(rows.items())
        for uuid, index in indices_of(row).items()
        if (rank, uuid) in timeline.series
    ]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        (f"{timeline.times[step]:.3f}", host, rank, gpu, series[step])
        for step in steps
        for host, rank, gpu, series in columns
        if series[step] is not None
    )
    return os.fsencode(text.getvalue())
