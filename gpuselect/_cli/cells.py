"""The short forms in which the tables of `status` and `history` fit 80 columns."""

from collections.abc import Iterable, Mapping, Sequence

from rich.text import Text

from gpuselect._devices.gpu import Gpu, name_gpus
from gpuselect._messages import printable
from gpuselect._processes import user_name
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._tables import Column
from gpuselect._units import GIB, format_duration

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


def gpu_list(uuids: Iterable[str], gpus: Mapping[str, Gpu]) -> str:
    """Indices, and the start of the UUID for a GPU that is not here."""
    uuids = list(uuids)
    here = name_gpus(gpus[uuid] for uuid in uuids if uuid in gpus)
    return ",".join(filter(None, [here, *(uuid[:12] for uuid in uuids if uuid not in gpus)]))


def clipped(text: str | None, notes: Iterable[Note] = ()) -> Text:
    """One line that a narrow terminal cuts short. The notes come first."""
    parts = [Text(printable(f"[{note}]"), style) for note, style in notes]
    cell = Text(" ").join([*parts, Text(printable(text or ""))])
    cell.no_wrap, cell.overflow = True, "ellipsis"
    return cell
