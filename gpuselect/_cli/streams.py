"""Standard streams that may be closed, full, or unable to show every character."""

import io
import os
import sys
from typing import Any

from gpuselect._errors import GpuSelectError


class OutputError(GpuSelectError):
    """Stdout cannot be written."""


class _Stdout(io.FileIO):
    """Raises OutputError, so that its failure is never taken for one of the claims folder."""

    _has_failed = False

    def write(self, data: Any, /) -> int:
        # Python tries to write what is left once more as it exits, and would print a traceback.
        if self._has_failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self._has_failed = True
            raise OutputError(
                f"cannot write to stdout: {error.strerror}", "send it to an open file with room"
            ) from None


def prepare_streams() -> None:
    # A claim's file would take the number of a closed stream, and output would be written into it.
    # These placeholders cannot be written, and a job that we become finds its streams closed again.
    while (spare := os.open(os.devnull, os.O_RDONLY)) <= 2:
        pass
    os.close(spare)

    if sys.stdout is sys.__stdout__:
        raw = _Stdout(1, "w", closefd=False)
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(raw),
            encoding=getattr(sys.stdout, "encoding", None),
            errors="backslashreplace",
            line_buffering=raw.isatty() or getattr(sys.stdout, "write_through", False),
        )
    if sys.stderr is not None and sys.stderr is sys.__stderr__:
        # With a buffer, a message that could not be written would make Python exit with 120.
        sys.stderr = io.TextIOWrapper(
            io.FileIO(2, "w", closefd=False),
            encoding=getattr(sys.stderr, "encoding", None),
            errors="backslashreplace",
            write_through=True,
        )
