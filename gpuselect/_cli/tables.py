"""Tables for terminals and pipes. Cells are text, never markup."""

import locale
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, TYPE_CHECKING, NamedTuple, TypeAlias

from gpuselect._base.messages import in_columns, printable
from gpuselect._base.proc import user_name
from gpuselect._base.records import ClaimRecord, Waiter
from gpuselect._base.units import GIB, format_duration
from gpuselect._devices.gpu import Gpu, name_gpus

# rich is slow to import, so that waits until something is drawn.
if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table
    from rich.text import Text

Cell: TypeAlias = "str | Text"
# A pipe has no width to fit, and a reader such as grep wants every row whole.
_PIPE_WIDTH = 10_000


class Column(NamedTuple):
    heading: str
    right: bool = False
    # Whether this column may be made narrower to fit the terminal.
    shrinks: bool = False


def console(file: IO[str] | None = None) -> "Console":
    from rich.console import Console

    file = file or sys.stdout
    return Console(file=file, highlight=False, width=None if file.isatty() else _PIPE_WIDTH)


def table(columns: Sequence[Column], rows: Iterable[Sequence[Cell]]) -> "Table":
    from rich.table import Table
    from rich.text import Text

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
    from rich.text import Text

    heading = [Text(printable(title), style="bold")] if title else []
    lines = render(console(file), [*heading, table(columns, rows)])
    print(*lines, sep="\n", file=file, flush=True)


def print_long_table(columns: Sequence[Column], rows: Iterable[Sequence[Cell]], title: str) -> None:
    """Quick for any number of rows, because it uses no styles and ignores the terminal's width."""
    lines = [tuple(column.heading for column in columns)]
    lines += (tuple(sys.intern(printable(str(cell))) for cell in row) for row in rows)
    print(title)
    sys.stdout.writelines(f"{line}\n" for line in in_columns(lines, [c.right for c in columns]))


def is_ascii(output: "Console") -> bool:
    # Python writes UTF-8 even under LC_ALL=C, which says that the terminal cannot show it.
    return output.options.ascii_only or not locale.getencoding().lower().startswith("utf")


def render(output: "Console", parts: Iterable["RenderableType"]) -> list[str]:
    """Finished lines: no trailing spaces, and only the styles and characters `output` can show."""
    from rich.text import Text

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


# The short forms in which the tables of `status` and `history` fit 80 columns.

UNKNOWN = "?"
WHO_COLUMNS = (Column("ID"), Column("User"), Column("PID", right=True))

# A few words that stand in brackets before a label, and their style.
Note = tuple[str, str]


def who(request: ClaimRecord | Waiter, pid: int | None) -> list[str]:
    if request.uid is None:
        return [request.id, UNKNOWN, UNKNOWN]
    no_pid = UNKNOWN if request.process else "-"
    return [request.id, user_name(request.uid), no_pid if pid is None else str(pid)]


def first_of(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def gibibytes(size: int | None) -> str:
    if size is None:
        return UNKNOWN
    return "<0.1" if 0 < size < GIB / 20 else f"{size / GIB:.1f}"


def budget(size: int | None) -> str:
    return "whole" if size is None else gibibytes(size)


def duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else format_duration(seconds)


def percent(value: int | None) -> str:
    return UNKNOWN if value is None else f"{value}%"


def model(gpu: Gpu) -> str:
    return gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce ")


def gpu_list(uuids: Iterable[str], gpus: Mapping[str, Gpu]) -> str:
    """Indices, and the start of the UUID for a GPU that is not here."""
    uuids = list(uuids)
    here = name_gpus(gpus[uuid] for uuid in uuids if uuid in gpus)
    return ",".join(filter(None, [here, *(uuid[:12] for uuid in uuids if uuid not in gpus)]))


def clipped(text: str | None, notes: Iterable[Note] = ()) -> "Text":
    """One line that a narrow terminal cuts short. The notes come first."""
    from rich.text import Text

    parts = [Text(printable(f"[{note}]"), style) for note, style in notes]
    cell = Text(" ").join([*parts, Text(printable(text or ""))])
    cell.no_wrap, cell.overflow = True, "ellipsis"
    return cell
