"""`gpuselect status`, once or again and again."""

import argparse
import contextlib
import json
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from gpuselect._base.config import load_usable_settings, refreshed
from gpuselect._base.errors import UsageError
from gpuselect._base.units import parse_duration
from gpuselect._claims.site import Site
from gpuselect._cli.flags import Subcommand, add_hosts, add_user_flag, read_user
from gpuselect._cli.overview import Overview, read_overview
from gpuselect._cli.status_json import status_document
from gpuselect._cli.tables import console

_STATUS_HELP = """\
Show the GPUs, who holds them, who uses them without a claim, and who waits.

examples:
  gpuselect
  gpuselect status --watch --user alice
  gpuselect status --hosts a,b,c
  gpuselect status --json > machine.json
"""

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.05, 86400


def _add_status_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, which --machine can read")
    parser.add_argument(
        "--watch", action="store_true", help="redraw until q is pressed; in a pipe, print changes"
    )
    parser.add_argument("--interval", metavar="TIME", help="how often --watch looks (default: 1s)")
    add_hosts(parser, "show these machines instead")
    add_user_flag(parser, "claims, requests and processes")


def _status_command(options: argparse.Namespace) -> int:
    interval = _read_interval(options)
    if options.hosts:
        from gpuselect._cli.hosts import show_hosts

        return show_hosts(options)
    uid, settings = read_user(options), load_usable_settings(options.machine)

    def read() -> Overview:
        # A watch goes on while the site file is being edited.
        overview = read_overview(Site.of(refreshed(settings), options.backend))
        return overview if uid is None else overview.of_user(uid)

    if options.watch:
        (_watch_json if options.json else _watch_text)(read, interval)
    elif options.json:
        print(json.dumps(status_document(read()), indent=2))
    else:
        from gpuselect._cli.status_text import StatusText

        print(*StatusText(read(), console()).lines(), sep="\n")
    return 0


def _read_interval(options: argparse.Namespace) -> float:
    if options.interval is None:
        return 1.0
    if not options.watch:
        raise UsageError("--interval has no meaning alone", "add --watch")
    interval = parse_duration(options.interval)
    if not _SHORTEST_INTERVAL <= interval <= _LONGEST_INTERVAL:
        raise UsageError(f"--interval: {options.interval} is out of range", "give 50ms to 1d")
    return interval


# `status --watch`: redrawn on a terminal, and printed at each change in a pipe.


def _watch_json(read: Callable[[], Overview], interval: float) -> None:
    shown = None
    for overview, _ in _readings(read, interval, _wait_for_pipe):
        if (document := status_document(overview)) != shown:
            print(json.dumps(document), flush=True)
            shown = document


def _watch_text(read: Callable[[], Overview], interval: float) -> None:
    from gpuselect._cli.status_text import StatusText

    output = console()
    if sys.stdout.isatty() and not output.is_dumb_terminal:
        with Terminal() as terminal:
            for overview, idle_since in _readings(read, interval, terminal.wait):
                clock = time.strftime("%H:%M:%S") + ", q quits" * terminal.takes_keys()
                # The last row is left for the cursor.
                height = max(1, output.height - 1)
                terminal.draw(StatusText(overview, output, idle_since).lines(clock, height))
        return
    shown = None
    for overview, idle_since in _readings(read, interval, _wait_for_pipe):
        # That time has passed does not count as a change.
        timeless = StatusText(overview, output, duration=lambda _: "").lines()
        if timeless != shown:
            lines = StatusText(overview, output, idle_since).lines(time.strftime("%H:%M:%S"))
            print(*lines, "", sep="\n", flush=True)
            shown = timeless


def _readings(
    read: Callable[[], Overview], interval: float, wait: Callable[[float], bool]
) -> Iterator[tuple[Overview, dict[str, float]]]:
    """Each comes with the time at which each of its idle claims was first seen idle."""
    idle_since: dict[str, float] = {}
    while True:
        overview = read()
        # An open driver would keep an administrator from resetting a GPU.
        overview.machine.backend.close()
        idle = (holding.record.id for holding in overview.holdings if holding.idle)
        idle_since = {each: idle_since.get(each, time.time()) for each in idle}
        yield overview, idle_since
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
            self._usual_modes = termios.tcgetattr(_STDIN)
            tty.setcbreak(_STDIN, termios.TCSANOW)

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


SUBCOMMANDS = {"status": Subcommand(_STATUS_HELP, _add_status_arguments, _status_command)}
