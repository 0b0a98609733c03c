"""Fitting the sections of the status into a terminal that is too low for all of them."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console, RenderableType
from rich.text import Text

from gpuselect._messages import printable
from gpuselect._tables import Cell, Column, render, table


class Section(NamedTuple):
    # The word for its rows in "and 5 more claims".
    noun: str
    title: Text | None
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    # Explanations below the table. They are the first thing to go when room is short.
    remarks: Sequence[Text] = ()


def title(name: str, explanation: str) -> Text:
    return Text.assemble((name, "bold"), (f" ({explanation})", "dim"))


def remark(text: str, style: str = "dim") -> Text:
    return Text(printable(text), style)


def lay_out(output: Console, sections: Sequence[Section], height: int | None) -> list[str]:
    """The sections' lines, at most `height` of them. The last section is the last to be cut."""
    if height is None or sum(len(section.rows) for section in sections) < height:
        lines = render(output, (part for section in sections for part in _whole(section)))
        if height is None or len(lines) <= height:
            return lines
    # A section needs its heading, a row, and the line that says how many more there are.
    while len(sections) > 1 and sum(1 + min(2, len(each.rows)) for each in sections) > height:
        sections = sections[1:]
    sizes, room = [len(section.rows) for section in sections], height - len(sections)
    # The first section, the GPUs, stays whole unless that would take over half the room.
    whole = [size for size in sizes[:1] if size <= min(room / 2, room - 2 * len(sizes[1:]))]
    shares = whole + _share_out(sizes[len(whole) :], room - sum(whole))
    parts = (_cut(section, share) for section, share in zip(sections, shares, strict=True))
    return render(output, (part for each in parts for part in each))[:height]


def _whole(section: Section) -> list[RenderableType]:
    titles = [section.title] if section.title else []
    return [Text(), *titles, table(section.columns, section.rows), *section.remarks]


def _cut(section: Section, room: int) -> list[RenderableType]:
    """Without its title and remarks, and in at most `room` lines below its heading."""
    if len(section.rows) <= room:
        return [table(section.columns, section.rows)]
    shown = section.rows[: max(1, room - 1)]
    more = Text(f"and {len(section.rows) - len(shown)} more {section.noun}", "dim", no_wrap=True)
    return [table(section.columns, shown), more]


def _share_out(wanted: Sequence[int], room: int) -> list[int]:
    """Equal shares of the room, where what one does not need goes to the others."""
    shares = [0] * len(wanted)
    for done, at in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[at] = min(wanted[at], room // (len(wanted) - done))
        room -= shares[at]
    return shares
