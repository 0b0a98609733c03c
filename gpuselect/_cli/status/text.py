"""The status as lines of text."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from rich.console import Console
from rich.text import Text

from gpuselect._claims.overview import Overview
from gpuselect._claims.wording import lost_record_warning
from gpuselect._cli import cells
from gpuselect._cli.status.claims import ClaimsTable, strangers_section
from gpuselect._cli.status.gpus import FREE, gpu_section, state_of
from gpuselect._cli.status.layout import Section, lay_out, remark
from gpuselect._cli.status.queue import queue_section
from gpuselect._messages import plural, printable
from gpuselect._processes import user_name
from gpuselect._tables import is_ascii, render


@dataclass
class StatusText:
    overview: Overview
    output: Console
    # When --watch first saw each idle claim idle.
    seen_idle_since: Mapping[str, float] = field(default_factory=dict)
    duration: Callable[[float | None], str] = cells.duration

    def lines(self, clock: str = "", height: int | None = None) -> list[str]:
        """With `height`, the tables are shortened so that all of them stay in view."""
        head = render(self.output, self._head(clock))
        room = None if height is None else max(0, height - len(head))
        sections = [section for section in self._sections() if section.rows]
        return [*head, *lay_out(self.output, sections, room)][:height]

    def _head(self, clock: str) -> Iterator[Text]:
        machine = self.overview.machine
        if machine.gpus:
            parts = ((clock and f"{clock}  ", "dim"), (printable(self._summary()), "bold"))
            yield Text.assemble(*parts, no_wrap=True, overflow="ellipsis")
        else:
            message = str(machine.backend.why_no_gpu())
            yield remark(message[0].upper() + message[1:] + ".", "")
        for path in self.overview.lost_records:
            yield remark(f"Warning: {lost_record_warning(path)}", "red")

    def _summary(self) -> str:
        overview = self.overview
        free = sum(state_of(load, overview)[0] == FREE for load in overview.loads)
        whose = "" if overview.uid is None else f"{user_name(overview.uid)} has "
        described = overview.machine.description
        return (
            f"{plural(len(overview.loads), 'GPU')}, {free} free; {whose}"
            f"{plural(len(overview.holdings), 'claim')}, {overview.waiting_count()} waiting"
            + (f" (described machine {described.rpartition('/')[2]})" if described else "")
        )

    def _sections(self) -> Iterator[Section]:
        overview, ascii_only = self.overview, is_ascii(self.output)
        yield gpu_section(overview, ascii_only)
        yield ClaimsTable(overview, ascii_only, self.duration, self.seen_idle_since).section()
        yield strangers_section(overview)
        yield queue_section(overview, self.duration)
