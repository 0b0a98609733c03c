"""Tables for terminals and pipes. Cells are text, never markup."""

import locale
import sys
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from gpuselect._messages import in_columns, printable

Cell = str | Text
# A pipe has no width to fit, and a reader such as grep wants every row whole.
_PIPE_WIDTH = 10_000


class Column(NamedTuple):
    heading: str
    right: bool = False
    # Whether this column may be made narrower to fit the terminal.
    shrinks: bool = False


def console(file: IO[str] | None = None) -> Console:
    file = file or sys.stdout
    return Console(file=file, highlight=False, width=None if file.isatty() else _PIPE_WIDTH)


def table(columns: Sequence[Column], rows: Iterable[Sequence[Cell]]) -> Table:
    result = Table(box=None, pad_edge=False, header_style="bold")
    for heading, right, shrinks in columns:
        result.add_column(heading, justify="right" if right else "left", no_wrap=not shrinks)
    for row in rows:
        result.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    return result


def print_table(
    columns: Sequence[Column],
    rows: Iterable[Sequence[Cell]],
    title: str | None = None,
    file: IO[str] | None = None,
) -> None:
    heading = [Text(printable(title), style="bold")] if title else []
    lines = render(console(file), [*heading, table(columns, rows)])
    print(*lines, sep="\n", file=file, flush=True)


def print_long_table(columns: Sequence[Column], rows: Iterable[Sequence[Cell]], title: str) -> None:
    """Quick for any number of rows, because it uses no styles and ignores the terminal's width."""
    lines = [tuple(column.heading for column in columns)]
    lines += (tuple(sys.intern(printable(str(cell))) for cell in row) for row in rows)
    print(title)
    sys.stdout.writelines(f"{line}\n" for line in in_columns(lines, [c.right for c in columns]))


def is_ascii(output: Console) -> bool:
    # Python writes UTF-8 even under LC_ALL=C, which says that the terminal cannot show it.
    return output.options.ascii_only or not locale.getencoding().lower().startswith("utf")


def render(output: Console, parts: Iterable[RenderableType]) -> list[str]:
    """Finished lines: no trailing spaces, and only the styles and characters `output` can show."""
    with output.capture() as capture:
        for part in parts:
            for segments in output.render_lines(part, pad=False):
                line = Text.assemble(*((text, style or "") for text, style, _ in segments))
                line.rstrip()
                output.print(line, soft_wrap=True)
    text = capture.get()
    if is_ascii(output):
        text = text.replace("\N{HORIZONTAL ELLIPSIS}", "~")
        text = text.encode("ascii", "backslashreplace").decode()
    return text.splitlines()
