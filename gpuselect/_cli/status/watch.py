"""The status again and again: redrawn on a terminal, and printed at each change in a pipe."""

import json
import select
import sys
import time
from collections.abc import Callable, Iterator

from gpuselect._claims.overview import Overview
from gpuselect._cli.status.document import status_document
from gpuselect._cli.status.terminal import Terminal
from gpuselect._cli.status.text import StatusText
from gpuselect._tables import console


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
