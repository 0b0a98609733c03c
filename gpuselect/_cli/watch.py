"""The status again and again: redrawn on a terminal, and printed at each change in a pipe."""

import contextlib
import json
import os
import select
import signal
import sys
import termios
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from gpuselect._cli.overview import Overview
from gpuselect._cli.status_json import status_document
from gpuselect._cli.status_text import StatusText
from gpuselect._cli.tables import console


def watch_json(read: Callable[[], Overview], interval: float) -> None:
    shown = None
    for overview in _readings(read, interval, _wait_for_pipe):
        if (document := status_document(overview)) != shown:
            print(json.dumps(document), flush=True)
            shown = document


def watch_text(read: Callable[[], Overview], interval: float) -> None:
    output = console()
    if sys.stdout.isatty() and not output.is_dumb_terminal:
        with Terminal() as terminal:
            for text in _texts(_readings(read, interval, terminal.wait)):
                clock = time.strftime("%H:%M:%S") + ", q quits" * terminal.takes_keys()
                # The last row is left for the cursor.
                terminal.draw(text.lines(clock, max(1, output.height - 1)))
        return
    shown = None
    for text in _texts(_readings(read, interval, _wait_for_pipe)):
        # That time has passed does not count as a change.
        timeless = StatusText(text.overview, output, duration=lambda _: "").lines()
        if timeless != shown:
            print(*text.lines(time.strftime("%H:%M:%S")), "", sep="\n", flush=True)
            shown = timeless


def _texts(readings: Iterator[Overview]) -> Iterator[StatusText]:
    output = console()
    idle_since: dict[str, float] = {}
    for overview in readings:
        idle = (holding.record.id for holding in overview.holdings if holding.idle)
        idle_since = {each: idle_since.get(each, time.time()) for each in idle}
        yield StatusText(overview, output, idle_since)


def _readings(
    read: Callable[[], Overview], interval: float, wait: Callable[[float], bool]
) -> Iterator[Overview]:
    while True:
        overview = read()
        # An open driver would keep an administrator from resetting a GPU.
        overview.machine.backend.close()
        yield overview
        if not wait(interval):
            return


def _wait_for_pipe(seconds: float) -> bool:
    """False once the reader has gone. On a quiet machine no write would ever show that."""
    hangup = select.poll()
    hangup.register(sys.stdout, 0)
    return not hangup.poll(seconds * 1000)


# The terminal under `status --watch`: redrawing it, reading `q`, and always restoring it.

# We use no second screen and do not hide the cursor, so only the keyboard's mode needs restoring.
_HOME, _CLEAR_SCREEN, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2J", "\x1b[2K", "\x1b[J"
_STDIN, _STDOUT = 0, 1
_LOCAL_MODES, _CONTROL_CHARACTERS = 3, 6
# Ctrl-C is not among them, since it raises an exception.
_ENDING_OR_STOPPING = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


class Terminal:
    def __init__(self) -> None:
        self._usual_modes: list[Any] | None = None
        self._is_cleared = False

    def __enter__(self) -> Self:
        # A signal writes to this pipe and so ends a wait. A resized window is then redrawn at once.
        self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeup[1], warn_on_full_buffer=False)
        for number in (signal.SIGWINCH, signal.SIGCONT):
            signal.signal(number, lambda *_: None)
        for number in _ENDING_OR_STOPPING:
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, self._restore_then_obey)
        return self

    def __exit__(self, *_: object) -> None:
        self._restore_keyboard()
        signal.set_wakeup_fd(-1)
        for descriptor in self._wakeup:
            os.close(descriptor)

    def takes_keys(self) -> bool:
        return os.isatty(_STDIN) and not _is_in_background()

    def draw(self, lines: Sequence[str]) -> None:
        self._take_keyboard()
        frame = "".join(f"{_CLEAR_LINE}{line}\n" for line in lines)
        start = _HOME if self._is_cleared else _CLEAR_SCREEN + _HOME
        print(start + frame + _CLEAR_BELOW, end="", flush=True)
        self._is_cleared = True

    def wait(self, seconds: float) -> bool:
        """Wait until it is time to redraw. False if `q` was pressed or the terminal has gone."""
        events = select.poll()
        events.register(_STDOUT, 0)
        events.register(self._wakeup[0], select.POLLIN)
        if self._usual_modes is not None:
            events.register(_STDIN, select.POLLIN)
        deadline = time.monotonic() + seconds
        while ready := dict(events.poll(max(0, deadline - time.monotonic()) * 1000)):
            if self._wakeup[0] in ready:
                os.read(self._wakeup[0], 1024)
                break
            if ready != {_STDIN: select.POLLIN} or b"q" in os.read(_STDIN, 1024).lower():
                return False
        return True

    def _take_keyboard(self) -> None:
        """Have each key delivered at once, and not shown."""
        if self._usual_modes is None and self.takes_keys():
            self._usual_modes, modes = termios.tcgetattr(_STDIN), termios.tcgetattr(_STDIN)
            modes[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO)
            modes[_CONTROL_CHARACTERS][termios.VMIN] = 1
            termios.tcsetattr(_STDIN, termios.TCSANOW, modes)

    def _restore_keyboard(self) -> None:
        if self._usual_modes is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(_STDIN, termios.TCSANOW, self._usual_modes)
        self._usual_modes = None

    def _restore_then_obey(self, number: int, _: object) -> None:
        self._restore_keyboard()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        # Only Ctrl-Z gets here, once the process has been continued.
        signal.signal(number, self._restore_then_obey)


def _is_in_background() -> bool:
    """A background job that touches the keyboard is stopped by the kernel."""
    try:
        return os.tcgetpgrp(_STDIN) != os.getpgrp()
    except OSError:
        return False
