"""The files that the wrapper writes: `--report`, `--trace` and `--plot`."""

import contextlib
import csv
import io
import json
import math
import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from typing import IO, TYPE_CHECKING

from gpuselect._base.errors import UsageError
from gpuselect._base.messages import say
from gpuselect._base.units import GIB
from gpuselect._ranks.rows import RankRow, Timeline, indices_of
from gpuselect._store.folder import replacing, write_all

_PLOT_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "eps", "webp")

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Outputs:
    """The files are opened before the job starts, so that a wrong path is noticed at once."""

    def __init__(self, report: str | None, trace: str | None, plot: str | None) -> None:
        given = {"--report": report, "--trace": trace, "--plot": plot}
        self._paths = {flag: _as_path(path) for flag, path in given.items() if path}
        self._plot_format = _plot_format(plot) if plot else ""
        self._files = _open_all(self._paths)
        self.trace = Trace(self._paths["--trace"], self._files["--trace"]) if trace else None

    def finish(self, rows: Sequence[RankRow], timeline: Timeline) -> bool:
        """Returns whether every file was written whole."""

        def write_report(file: IO[bytes]) -> None:
            file.write(json.dumps({"ranks": rows}, indent=2).encode() + b"\n")

        def write_plot(file: IO[bytes]) -> None:
            draw(rows, timeline).savefig(file, format=self._plot_format)

        if rows and not timeline.series and self._paths.keys() - {"--report"}:
            say(
                "no rank's memory could be measured, so there is nothing to trace: the job was "
                "too short, the machine is a described one, or the driver hides who uses what"
            )
        written = [self._write("--report", write_report), self._write("--plot", write_plot)]
        return all(written) and not (self.trace and self.trace.has_failed)

    def _write(self, flag: str, write: Callable[[IO[bytes]], None]) -> bool:
        try:
            if flag in self._files:
                with io.BufferedWriter(self._files[flag]) as file:
                    write(file)
        except (OSError, ImportError) as error:
            say(f"{flag}: cannot write {self._paths[flag]}: {getattr(error, 'strerror', error)}")
            return False
        return True


def _as_path(name: str) -> str:
    return "/dev/stdout" if name == "-" else os.path.expanduser(name)


def _plot_format(path: str) -> str:
    name = os.path.splitext(path)[1][1:].lower() or "png"
    if name not in _PLOT_FORMATS:
        raise UsageError(
            f"--plot: {path} is not a kind of picture", "name a .png, .svg or .pdf file"
        )
    if find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib", "install it with `pip install matplotlib`")
    return name


def _open_all(paths: dict[str, str]) -> dict[str, io.FileIO]:
    """No file is emptied until all have been opened, so a refusal keeps earlier results."""
    if len(set(map(os.path.realpath, paths.values()))) < len(paths):
        raise UsageError(f"two of {', '.join(paths)} name the same file", "give each its own")
    files = {}
    for flag, path in paths.items():
        try:
            files[flag] = io.FileIO(path, "a")
        except OSError as error:
            raise UsageError(
                f"{flag}: cannot write {path}: {error.strerror}", "choose another"
            ) from None
    for flag, file in files.items():
        if is_plain_file(paths[flag]):
            file.truncate(0)
    return files


# The file of `--trace`: a CSV copy of the timeline, which is whole at every moment.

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


# The picture of `--plot`, which alone needs matplotlib.

# More colours than this cannot be told apart, so the ranks with lower peaks are drawn in grey.
_MOST_NAMED = 8


def draw(rows: Sequence[RankRow], timeline: Timeline) -> "Figure":
    from matplotlib.colors import TABLEAU_COLORS
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=[each for name, each in TABLEAU_COLORS.items() if name != "tab:gray"])
    unit, seconds = _time_unit(max(timeline.times, default=0))
    times = [time / seconds for time in timeline.times]
    by_rank = timeline.by_rank()
    measured = [row for row in rows if row["rank"] in by_rank]
    fullest = sorted(measured, key=lambda row: -(row["memory_peak"] or 0))[:_MOST_NAMED]
    grey_label = f"{len(measured) - len(fullest)} with lower peaks"

    for row in sorted(measured, key=lambda row: row not in fullest):
        sizes = [math.nan if size is None else size / GIB for size in by_rank[row["rank"]]]
        if row in fullest:
            label = f"rank {row['rank']}: {row['host']}, GPU {','.join(row['indices'])}"
            # A dot ends each line, which also shows a rank that was measured only once.
            last = max(at for at, size in enumerate(sizes) if not math.isnan(size))
            axes.plot(times, sizes, "o-", markevery=[last], markersize=4, label=label, zorder=3)
        else:
            axes.plot(times, sizes, color="0.75", linewidth=0.8, label=grey_label)
            grey_label = ""
    for budget in sorted({row["memory_budget"] for row in measured} - {None}):
        axes.axhline(budget / GIB, color="black", linestyle="--", linewidth=1, label="budget")

    axes.set(title="GPU memory of each rank", xlabel=f"{unit} since the launch", ylabel="GiB")
    axes.set_xlim(left=0)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
    axes.grid(alpha=0.3)
    if measured:
        figure.legend(loc="outside right upper", frameon=False)
    else:
        axes.text(0.5, 0.5, "No rank's memory was measured", ha="center", transform=axes.transAxes)
    return figure


def _time_unit(seconds: float) -> tuple[str, int]:
    if seconds > 3 * 3600:
        return "Hours", 3600
    return ("Minutes", 60) if seconds > 300 else ("Seconds", 1)
