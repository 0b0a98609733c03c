"""The status as lines of text."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from rich.console import Console, RenderableType
from rich.text import Text

from gpuselect._claims.overview import Holding, Overview, Queued
from gpuselect._cli import cells
from gpuselect._cli.status.gpus import FREE, gpu_section, state_of
from gpuselect._devices.gpu import short_name
from gpuselect._messages import plural, printable
from gpuselect._processes import user_name
from gpuselect._records import ClaimRecord, Gang, Requirements, Reservation, Waiter
from gpuselect._store.clock import seconds_until
from gpuselect._tables import Cell, Column, is_ascii, render, table
from gpuselect._units import format_size

_WHO = (Column("ID"), Column("User"), Column("PID", right=True))
_LABEL = Column("Label", shrinks=True)
_CLAIM_COLUMNS = (
    *_WHO,
    Column("GPU"),
    *(Column(heading, right=True) for heading in ("Age", "Used", "Budget")),
    _LABEL,
)
_STRANGER_COLUMNS = (
    Column("GPU", right=True),
    *_WHO[1:],
    Column("Used", right=True),
    Column("Program", shrinks=True),
)
_QUEUE_COLUMNS = (
    Column("#", right=True),
    *_WHO,
    Column("Waited", right=True),
    Column("Wants", shrinks=True),
    Column("Held back"),
    _LABEL,
)


@dataclass
class StatusText:
    overview: Overview
    output: Console
    # For how many seconds each idle claim has been idle at every look.
    idle_for: Mapping[str, float] = field(default_factory=dict)
    duration: Callable[[float | None], str] = cells.duration

    def lines(self, clock: str = "") -> list[str]:
        return render(self.output, self._parts(clock))

    def _parts(self, clock: str) -> Iterator[RenderableType]:
        overview = self.overview
        if not overview.machine.gpus:
            message = printable(overview.machine.backend.no_gpu_message())
            yield Text(f"{message[0].upper()}{message[1:]}.")
            return
        yield Text.assemble((clock and f"{clock}  ", "dim"), (self._summary(), "bold"))
        yield Text()
        yield from gpu_section(overview, is_ascii(self.output))
        if overview.holdings:
            yield _title("Claims", "GiB on each GPU")
            yield table(_CLAIM_COLUMNS, self._claim_rows())
            if any(holding.idle for holding in overview.holdings):
                yield Text(
                    "idle: at this look it held no GPU memory, or its GPUs were at 0%", "dim"
                )
        if overview.strangers:
            yield _title("Without a claim", "GiB")
            yield table(_STRANGER_COLUMNS, self._stranger_rows())
        if overview.queue:
            yield _title("Queue", "later requests cannot take what is held back")
            places = enumerate(overview.queue, 1)
            yield table(_QUEUE_COLUMNS, (self._queue_row(*each) for each in places))

    def _summary(self) -> str:
        overview = self.overview
        free = sum(state_of(load, overview)[0] == FREE for load in overview.loads)
        described = overview.machine.description
        return printable(
            f"{plural(len(overview.loads), 'GPU')}, {free} free; "
            f"{plural(len(overview.holdings), 'claim')}, {len(overview.queue)} waiting"
            + (f" (described machine {described.rpartition('/')[2]})" if described else "")
        )

    def _claim_rows(self) -> Iterator[list[Cell]]:
        by_id = {holding.record.id: holding for holding in self.overview.holdings}
        order = {claim_id: place for place, claim_id in enumerate(by_id)}

        def path(holding: Holding) -> list[int]:
            """Sorting by this puts each claim under those that it lies inside."""
            chain = (*reversed(holding.record.outer), holding.record.id)
            return [order[each] for each in chain if each in order]

        branch = "`-" if is_ascii(self.output) else "└ "
        for holding in sorted(by_id.values(), key=path):
            record, depth = holding.record, len(path(holding)) - 1
            claim_id, *who = _who(record)
            yield [
                (" " * (depth - 1) + branch if depth else "") + claim_id,
                *who,
                cells.gpu_list(record.gpus, self.overview.plan.snapshot.gpus()),
                self._since(record.started),
                cells.gibibytes(holding.most_used()),
                cells.budget(record.largest_budget()),
                cells.clipped(record.label, self._notes(holding)),
            ]

    def _notes(self, holding: Holding) -> Iterator[tuple[str, str]]:
        record = holding.record
        if isinstance(record.holder, Reservation) and record.expires:
            yield f"{self.duration(seconds_until(record.expires))} left", "cyan"
        elif isinstance(record.holder, Gang):
            yield "kept for ranks", "cyan"
        elif record.uid is None:
            yield "record missing", "yellow"
        if record.budgets and any(
            (used or 0) > (record.budget(uuid) or 0) for uuid, used in holding.used.items()
        ):
            yield "over budget", "bold red"
        if holding.idle:
            watched = self.idle_for.get(record.id, 0)
            yield f"idle {self.duration(watched)}" if watched >= 1 else "idle", "yellow"

    def _stranger_rows(self) -> Iterator[list[Cell]]:
        for gpu, pid, memory, user, program in self.overview.strangers:
            user, program = user or cells.UNKNOWN, program or cells.UNKNOWN
            yield [short_name(gpu), user, str(pid), cells.gibibytes(memory), cells.clipped(program)]

    def _queue_row(self, place: int, queued: Queued) -> list[Cell]:
        record = queued.record
        notes = [("stopped", "yellow")] * queued.record.is_stopped
        notes += [(f"in {outer}", "cyan") for outer in record.outer[:1]]
        return [
            str(place),
            *_who(record),
            self._since(record.requested),
            _wants(record.requires),
            cells.gpu_list(queued.held_back, self.overview.plan.snapshot.gpus()) or "-",
            cells.clipped(record.label, notes),
        ]

    def _since(self, moment: float | None) -> str:
        return self.duration(None if moment is None else time.time() - moment)


def _title(title: str, remark: str) -> Text:
    return Text.assemble("\n", (title, "bold"), (f" ({remark})", "dim"))


def _who(record: ClaimRecord | Waiter) -> list[str]:
    if record.uid is None:
        return [record.id, cells.UNKNOWN, cells.UNKNOWN]
    return [record.id, user_name(record.uid), str(record.process.pid) if record.process else "-"]


def _wants(need: Requirements) -> str:
    count, memory = need.gpu_count, need.memory
    parts = [plural(count, "GPU") if memory is None else f"{count} x {format_size(memory)}"]
    if need.min_free is not None:
        parts.append(f"{format_size(need.min_free)} free")
    if need.idle:
        parts.append("idle")
    return ", ".join(parts)
