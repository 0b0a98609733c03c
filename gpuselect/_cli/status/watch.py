"""The status again and again: redrawn on a terminal, and printed at each change in a pipe."""

import json
import select
import sys
import time
from collections.abc import Callable, Iterator

from gpuselect._claims.overview import Overview
from gpuselect._cli.status.document import status_document
from gpuselect._cli.status.text import StatusText
from gpuselect._tables import console

# With no second screen and no hidden cursor, no signal can leave the terminal in a bad state.
_HOME, _CLEAR_SCREEN, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2J", "\x1b[2K", "\x1b[J"


def watch_json(read: Callable[[], Overview], interval: float) -> None:
    shown = None
    for overview in _readings(read, interval):
        if (document := status_document(overview)) != shown:
            print(json.dumps(document), flush=True)
            shown = document


def watch_text(read: Callable[[], Overview], interval: float) -> None:
    output = console()
    redraws = sys.stdout.isatty() and not output.is_dumb_terminal
    idle_since: dict[str, float] = {}
    shown = None
    for number, overview in enumerate(_readings(read, interval)):
        now, clock = time.monotonic(), time.strftime("%H:%M:%S")
        idle = (holding.record.id for holding in overview.holdings if holding.idle)
        idle_since = {each: idle_since.get(each, now) for each in idle}
        idle_for = {each: now - since for each, since in idle_since.items()}
        text = StatusText(overview, output, idle_for)
        if redraws:
            _redraw(text.lines(clock), output.height, is_first=not number)
        # That time has passed is no change.
        elif (timeless := StatusText(overview, output, duration=lambda _: "").lines()) != shown:
            print(*text.lines(clock), "", sep="\n", flush=True)
            shown = timeless


def _readings(read: Callable[[], Overview], interval: float) -> Iterator[Overview]:
    """Ends when nobody reads stdout any more, which a quiet machine would never show by SIGPIPE."""
    hangup = select.poll()
    hangup.register(sys.stdout, 0)
    yield read()
    while not hangup.poll(interval * 1000):
        yield read()


def _redraw(lines: list[str], height: int, is_first: bool) -> None:
    # The last row is the cursor's.
    room = max(2, height - 1)
    if len(lines) > room:
        lines[room - 1 :] = [f"and {len(lines) - room + 1} more lines"]
    frame = "".join(f"{_CLEAR_LINE}{line}\n" for line in lines)
    print(_CLEAR_SCREEN * is_first + _HOME + frame + _CLEAR_BELOW, end="", flush=True)
