"""The table of ranks on stderr, and its summary for a large job."""

import locale
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuselect._messages import in_columns, plural, printable, write_stderr
from gpuselect._ranks.rank_row import RankRow
from gpuselect._ranks.timeline import Series, Timeline, highest
from gpuselect._units import MIB, format_duration, format_ranges, format_size

# A job with more ranks than this is summarised.
MOST_ROWS = 64
_MOST_OF_A_KIND = 8
_SPARKLINE_WIDTH = 20
_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
# The columns that are left out, one after another, until the table fits the terminal.
_DROPPED_IF_NARROW = ("Name", "Total")
_HEADINGS = {
    "memory_free": "Free",
    "memory_total": "Total",
    "memory_used": "Used",
    "memory_peak": "Peak",
}


class _Column(NamedTuple):
    heading: str
    cell: Callable[[RankRow], str]
    right: bool = False


def print_rank_table(rows: Sequence[RankRow], title: str, sizes: Sequence[str]) -> None:
    """`sizes` are the keys to show after free and total memory."""
    _print(rows, title, [*map(_size_column, sizes)], sizes[0])


def print_first_table(rows: Sequence[RankRow], shows_placement: bool) -> None:
    placement = [
        _Column("CPUs", lambda row: format_ranges(row["cpus"])),
        _Column("NUMA", lambda row: format_ranges(row["numa_nodes"] or ()) or "unknown"),
        _Column("NIC", lambda row: row["nic"] or ""),
    ]
    _print(rows, "memory at the start", placement if shows_placement else [], "memory_free")


def print_last_table(rows: Sequence[RankRow], timeline: Timeline) -> None:
    by_rank = timeline.by_rank()
    # All ranks share one scale, so that the one that grew stands out.
    top = highest(map(highest, by_rank.values())) or 1
    bars = _BARS if locale.getencoding().lower().startswith("utf") else _ASCII_BARS
    over_time = _Column(
        f"Use over {format_duration(max(1, timeline.duration()))}",
        lambda row: sparkline(by_rank.get(row["rank"], []), top, bars),
    )
    columns = [over_time, _size_column("memory_peak")]
    _print(rows, "memory at the start, and peak use", columns, "memory_peak")


def sparkline(series: Series, top: int, bars: str = _BARS) -> str:
    """Each bar is the highest use in its stretch of time. It is blank where there was none."""
    steps, width = len(series), min(len(series), _SPARKLINE_WIDTH)
    sizes = (
        highest(series[at * steps // width : (at + 1) * steps // width]) for at in range(width)
    )
    return "".join(" " if n is None else bars[round(n / top * (len(bars) - 1))] for n in sizes)


def _size_column(key: str) -> _Column:
    def cell(row: RankRow) -> str:
        if not row["indices"]:
            return "-"
        if key == "memory_peak" and row[key] is None and row["device_memory_peak"]:
            return f"unknown (device: {format_size(row['device_memory_peak'])})"
        return format_size(row[key])

    return _Column(_HEADINGS[key], cell, right=True)


def _print(rows: Sequence[RankRow], title: str, extra: Sequence[_Column], key: str) -> None:
    """Of a large job, only the ranks that stand out by their value for `key` are shown."""
    notes = {row["rank"]: _marks(row, rows) for row in rows}
    footer: list[str] = []
    if len(rows) > MOST_ROWS:
        rows, footer = _summarise(rows, key, notes)
    columns = [
        _Column("Host", lambda row: row["host"]),
        _Column("Rank", lambda row: str(row["rank"]), right=True),
        _Column("GPU", lambda row: ",".join(row["indices"]) or "none", right=True),
        _Column("Name", lambda row: row["name"] or ""),
        _size_column("memory_free"),
        _size_column("memory_total"),
        *extra,
        _Column("Note", lambda row: ", ".join(notes[row["rank"]])),
    ]
    lines = _lay_out(columns, rows)
    for heading in _DROPPED_IF_NARROW:
        if max(map(len, lines)) > _terminal_width():
            columns = [column for column in columns if column.heading != heading]
            lines = _lay_out(columns, rows)
    write_stderr("".join(f"{line}\n" for line in (f"gpuselect: {title}", *lines, *footer)))


def _marks(row: RankRow, rows: Sequence[RankRow]) -> list[str]:
    marks = ["ended first"] if row.get("ended_first") else []
    if row.get("over_budget"):
        marks.append(f"over its budget of {format_size(row['memory_budget'])}")
    for uuid, other in row["other_gpus"].items():
        owners = (
            each["rank"] for each in rows if uuid in each["gpus"] and each["host"] == row["host"]
        )
        whose = next((f" (rank {rank}'s)" for rank in owners), "")
        marks.append(f"{format_size(other['memory_peak'])} on GPU {other['index']}{whose}")
    return marks


def _summarise(
    rows: Sequence[RankRow], key: str, notes: Mapping[int, list[str]]
) -> tuple[list[RankRow], list[str]]:
    """The rows worth showing, and the lines to put under them.

    The reason for showing each row is added to `notes`.
    """
    over = [row for row in rows if row.get("over_budget")]
    shown = {row["rank"] for row in over[:_MOST_OF_A_KIND]}
    shown |= {row["rank"] for row in rows if row.get("ended_first")}
    astray = [row for row in rows if row["other_gpus"]]
    shown |= {row["rank"] for row in astray[:_MOST_OF_A_KIND]}
    known = sorted((row for row in rows if row[key] is not None), key=lambda row: row[key])
    facts = []
    if known:
        picks = {"least": known[0], "median": known[len(known) // 2], "most": known[-1]}
        outliers = _outliers(known, key)
        for note, row in [*picks.items(), *(("outlier", r) for r in outliers[:_MOST_OF_A_KIND])]:
            notes[row["rank"]].append(note)
            shown.add(row["rank"])
        facts += [f"{note} {format_size(row[key])}" for note, row in picks.items()]
        facts.append(plural(len(outliers), "outlier"))
    else:
        shown.add(rows[0]["rank"])
    facts += [f"unknown for {len(rows) - len(known)}"] if len(known) < len(rows) else []
    facts += [f"{len(over)} over budget"] if over else []
    facts += [f"{len(astray)} on another GPU than their own"] if astray else []
    hosts = plural(len({row["host"] for row in rows}), "host")
    return [row for row in rows if row["rank"] in shown], [
        f"{_HEADINGS[key]} of {len(rows)} ranks on {hosts}: {', '.join(facts)}",
        f"{len(rows) - len(shown)} ranks are not shown; `gpuselect mpirun --report` keeps them all",
    ]


def _outliers(ordered: Sequence[RankRow], key: str) -> list[RankRow]:
    """The ranks that are far from the median, the farthest first."""
    median = ordered[len(ordered) // 2][key]
    distances = sorted(abs(row[key] - median) for row in ordered)
    # Where most ranks use exactly the same, a small difference is still of no interest.
    usual = max(5 * distances[len(distances) // 2], median // 10, 64 * MIB)
    far = [row for row in ordered if abs(row[key] - median) > usual]
    return sorted(far, key=lambda row: -abs(row[key] - median))


def _lay_out(columns: Sequence[_Column], rows: Sequence[RankRow]) -> list[str]:
    """Columns with nothing in them are left out."""
    shown = [(heading, cell, right) for heading, cell, right in columns if any(map(cell, rows))]
    lines = [[heading for heading, _, _ in shown]]
    lines += ([printable(cell(row)) for _, cell, _ in shown] for row in rows)
    return list(in_columns(lines, [right for _, _, right in shown]))


def _terminal_width() -> int:
    try:
        return os.get_terminal_size(2).columns or sys.maxsize
    except OSError:
        return sys.maxsize
