"""The status table of waiting requests, and why each waits."""

import time
from collections.abc import Callable, Iterator

from rich.text import Text

from gpuselect._claims.overview import Overview, Queued
from gpuselect._claims.wording import clock_time
from gpuselect._cli import cells
from gpuselect._cli.status.layout import Section, remark, title
from gpuselect._messages import plural
from gpuselect._records import Requirements
from gpuselect._scheduling.circles import circle_of_waits
from gpuselect._tables import Cell, Column
from gpuselect._units import format_ranges, format_size

_COLUMNS = (
    Column("#", right=True),
    *cells.WHO_COLUMNS,
    Column("Waited", right=True),
    Column("Wants"),
    Column("Held back"),
    Column("Starts by"),
    Column("Label", shrinks=True),
)


def queue_section(overview: Overview, duration: Callable[[float | None], str]) -> Section:
    now, gpus = time.time(), overview.plan.snapshot.gpus()
    rows: list[list[Cell]] = [
        [
            str(queued.place),
            *_who(queued),
            duration(queued.record.requested and now - queued.record.requested),
            _wants(queued.record.requires),
            cells.gpu_list(queued.held_back, gpus) or "-",
            _short_time(queued.starts_by, now),
            cells.clipped(queued.record.label or queued.record.program, _notes(queued)),
        ]
        for queued in overview.queue
    ]
    heading = title("Queue", "later requests cannot take what is held back")
    columns = list(_COLUMNS)
    if not any(queued.starts_by for queued in overview.queue):
        # Without time limits no start is ever known, and the labels can use the room.
        del columns[-2]
        for row in rows:
            del row[-2]
    return Section("waiting", heading, columns, rows, list(_reasons(overview)))


def _who(queued: Queued) -> list[str]:
    """A sweep goes by its own ID, since cancelling its next job's would leave the others queued."""
    request_id, user, pid = cells.who(queued.record, queued.pid)
    sweep = queued.record.sweep
    return [sweep.id, user, "sweep"] if sweep else [request_id, user, pid]


def _short_time(moment: float | None, now: float) -> str:
    if moment is None:
        return cells.UNKNOWN
    # Within the coming days the weekday says enough.
    return clock_time(moment, "%a" if moment - now < 6 * 86400 else "%d %b")


def _wants(requires: Requirements) -> str:
    count, memory = requires.gpu_count, requires.memory
    return plural(count, "GPU") if memory is None else f"{count} x {format_size(memory)}"


def _notes(queued: Queued) -> Iterator[cells.Note]:
    waiter = queued.record
    if waiter.is_stopped:
        yield "stopped", "yellow"
    if waiter.sweep:
        yield f"{queued.job_count()} queued", "cyan"
    if waiter.outer:
        yield f"in {waiter.outer[0]}", "cyan"
    if waiter.terms.resumes:
        yield "to resume", "magenta"
    elif waiter.terms.preemptible:
        yield "preemptible", "cyan"
    if waiter.terms.priority:
        yield f"priority {waiter.terms.priority}", "cyan"
    if waiter.requires.min_free is not None:
        yield f"{format_size(waiter.requires.min_free)} free", "cyan"
    if waiter.requires.idle:
        yield "wants idle", "cyan"


def _reasons(overview: Overview) -> Iterator[Text]:
    """Requests that wait for the same reason share a line."""
    places: dict[tuple[str, str], list[int]] = {}
    for queued in overview.queue:
        inside = f" in {queued.record.outer[0]}" if queued.record.outer else ""
        places.setdefault((inside, queued.reason), []).append(queued.place)
    for (inside, reason), numbers in places.items():
        verb = "waits" if len(numbers) == 1 else "wait"
        yield remark(f"#{format_ranges(numbers)}{inside} {verb}: {reason}")
    if circle := circle_of_waits(overview.plan):
        yield remark(
            f"A circle of waits ({', '.join(waiter.id for waiter in circle)}): each holds GPUs "
            "that it or another of them waits for; cancel one, and have it claim all at once.",
            "red",
        )
