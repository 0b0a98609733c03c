"""The waiting message: one live line on a terminal, and a new line for each change in a log."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Sequence

from gpuselect._messages import printable, say, write_stderr
from gpuselect._units import format_duration

_CLEAR_LINE = "\r\x1b[K"


class Notice:
    def __init__(self, listener: Callable[[str], None] | None = None) -> None:
        self._listener = listener
        self._began = time.monotonic()
        self._last: str | None = None
        self._remarks: Sequence[str] = ()
        self._drawn = False

    def show(self, text: str, remarks: Sequence[str] = ()) -> None:
        if self._listener is None and (width := _terminal_width()):
            # The live line is cut to the terminal's width, so remarks get lines of their own.
            for remark in (each for each in remarks if each not in self._remarks):
                self.clear()
                say(remark)
            self._remarks = remarks
            line = f"gpuselect: [{format_duration(time.monotonic() - self._began)}] {text}"
            write_stderr(_CLEAR_LINE + printable(line)[: width - 1])
            self._drawn = True
            return
        text = "; ".join([text, *remarks])
        # Other jobs' memory changes all the time, and that alone does not deserve a new line.
        gist = re.sub(r"[\d.]+ [KMG]?i?B", "", text)
        if gist != self._last:
            self._last = gist
            (self._listener or say)(text)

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
