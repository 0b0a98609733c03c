"""What a waiter says: live on a terminal, and one line a change in a log."""

import contextlib
import os
import re
import sys
import time

from gpuselect._messages import printable, say, write_stderr
from gpuselect._units import format_duration

_CLEAR_LINE = "\r\x1b[K"


class Notice:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._last: str | None = None
        self._drawn = False

    def show(self, text: str) -> None:
        if width := _terminal_width():
            line = f"gpuselect: [{format_duration(time.monotonic() - self._began)}] {text}"
            write_stderr(_CLEAR_LINE + printable(line)[: width - 1])
            self._drawn = True
            return
        # Other jobs' memory moves all the time, and that alone is no news.
        gist = re.sub(r"[\d.]+ [KMG]?i?B", "", text)
        if gist != self._last:
            self._last = gist
            say(text)

    def clear(self) -> None:
        if self._drawn:
            self._drawn = False
            write_stderr(_CLEAR_LINE)


def _terminal_width() -> int | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        descriptor = sys.stderr.fileno()
        # A job in the background would draw over the shell's prompt.
        if os.environ.get("TERM") != "dumb" and os.tcgetpgrp(descriptor) == os.getpgrp():
            return os.get_terminal_size(descriptor).columns or 80
    return None
