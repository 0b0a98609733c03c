"""The files that the wrapper writes: `--report`, `--trace` and `--plot`."""

import io
import json
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import IO

from gpuselect._errors import UsageError
from gpuselect._messages import say
from gpuselect._ranks.rank_row import RankRow
from gpuselect._ranks.timeline import Timeline
from gpuselect._ranks.trace import Trace, is_plain_file

_PLOT_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "eps", "webp")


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
            from gpuselect._ranks.plot import draw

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
