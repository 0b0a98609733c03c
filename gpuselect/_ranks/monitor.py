"""What the wrapper knows of its ranks while the job runs, and what it says about them."""

import contextlib
import functools
import locale
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from gpuselect._base.errors import UsageError
from gpuselect._base.messages import in_columns, plural, printable, say, say_once, write_stderr
from gpuselect._base.units import (
    MIB,
    Percent,
    Size,
    format_duration,
    format_ranges,
    format_size,
    parse_ranges,
    parse_size,
    size_in_bytes,
)
from gpuselect._ranks.outputs import Trace
from gpuselect._ranks.rows import RankRow, Series, Timeline, highest, indices_of


class Monitor:
    def __init__(
        self,
        trace: Trace | None,
        warn_at: Size | None,
        shows_placement: bool,
        shows_tables: bool = True,
    ) -> None:
        self._shows_tables = shows_tables
        self._shows_placement = shows_placement
        self.timeline = Timeline()
        self._trace = trace
        self._warnings = None if warn_at is None else MemoryWarnings(warn_at)
        self._rows: dict[int, RankRow] = {}
        # The timeline goes by the wrapper's clock, since the nodes' clocks may differ.
        self._launched = time.monotonic()
        self._step_ends = self._launched + self.timeline.step
        self._was_interrupted = False

    def rows(self) -> list[RankRow]:
        return [row for _, row in sorted(self._rows.items())]

    def note(self, news: RankRow) -> None:
        if "gpus" in news:
            self._note_start(news)
        elif row := self._rows.get(news["rank"]):
            used = news.pop("used", None)
            if news.pop("was_ended", False):
                self._was_interrupted = True
            row.update(news)
            if used is not None:
                self._note_use(row, used)
            if "ended" in news:
                self._note_use(row, {})

    def note_interruption(self) -> None:
        """The job is being ended from outside, so no rank that ends now has caused its failure."""
        self._was_interrupted |= not any(row["ended"] for row in list(self._rows.values()))

    def note_exit_order(self, ranks: Sequence[int]) -> None:
        """Hand these ranks' end times out again, in the order in which they really ended."""
        rows = [row for rank in ranks if (row := self._rows[rank])["ended"]]
        for row, ended in zip(rows, sorted(row["ended"] for row in rows), strict=True):
            row["ended"] = ended

    def tick(self) -> float:
        """End the timeline's step if it is due. Returns the seconds until the next one is."""
        if time.monotonic() >= self._step_ends:
            self._end_step()
        return max(0.0, self._step_ends - time.monotonic())

    def finish(self, failed: bool) -> None:
        self._end_step()
        rows = self.rows()
        ended = [row for row in rows if row["ended"]]
        if ended and failed and not self._was_interrupted:
            min(ended, key=lambda row: row["ended"])["ended_first"] = True
        if rows and self._shows_tables:
            print_last_table(rows, self.timeline)

    def _note_start(self, row: RankRow) -> None:
        world_size = row.pop("world_size")
        for notice in row.pop("notices", ()):
            say_once(notice)
        row["cpus"] = parse_ranges(row["cpus"])
        self._rows[row["rank"]] = row | {
            "other_gpus": {},
            "ended": None,
            "ended_first": False,
            # For a rank with a budget this is unknown until its memory has been measured.
            "over_budget": None if row["memory_budget"] else False,
        }
        if len(self._rows) == world_size and self._shows_tables:
            print_first_table(self.rows(), self._shows_placement)

    def _note_use(self, row: RankRow, used: dict[str, int]) -> None:
        self.timeline.note(row["rank"], used)
        if row["memory_budget"] and row["memory_peak"] is not None:
            row["over_budget"] = row["memory_peak"] > row["memory_budget"]
        for warning in self._warnings.check(row, used) if self._warnings else ():
            say(warning)

    def _end_step(self) -> None:
        now = time.monotonic()
        self.timeline.end_step(now - self._launched)
        if self._trace:
            self._trace.add_last_step(self.timeline, self._rows)
        if self.timeline.is_full():
            self.timeline.merge_steps()
            if self._trace:
                self._trace.rewrite(self.timeline, self._rows)
        self._step_ends = now + self.timeline.step


# `--warn-at`: naming a rank, once, as it nears its budget or its GPU's size.


def parse_warn_at(text: str) -> Size:
    size: Size = 0
    with contextlib.suppress(UsageError):
        size = parse_size(text)
    with contextlib.suppress(ValueError):
        # Both 90 and 0.9 mean 90%.
        number = float(text)
        size = Percent(number * 100 if number <= 1 else number)
    if not (0 < size.value <= 100 if isinstance(size, Percent) else size):
        raise UsageError(f"--warn-at cannot be {text!r}", "write it like 90%, or as a size: 70GiB")
    return size


class MemoryWarnings:
    def __init__(self, level: Size) -> None:
        self._level = level
        self._named: set[int] = set()
        # For each host and GPU, the use of each rank on it.
        self._sharers: dict[tuple[str, str], dict[int, int]] = {}

    def check(self, row: RankRow, used: Mapping[str, int]) -> list[str]:
        """The warnings not yet given. `used` is the rank's present use of each of its GPUs."""
        warnings = []
        for uuid, index in indices_of(row).items():
            sharers = self._sharers.setdefault((row["host"], uuid), {})
            sharers[row["rank"]] = used.get(uuid, 0)
            if other := row["other_gpus"].get(uuid):
                there = row | {"memory_budget": None, "memory_total": other["memory_total"]}
                rank, text = self._judge(there, f"GPU {index}", sharers)
                if text and rank == row["rank"]:
                    text += f"; its own is GPU {','.join(row['indices'])}"
            else:
                rank, text = self._judge(row, f"GPU {index}", sharers)
            if text and rank not in self._named:
                self._named.add(rank)
                warnings.append(f"rank {rank} on {row['host']} {text}")
        return warnings

    def _judge(self, row: RankRow, gpu: str, sharers: Mapping[int, int]) -> tuple[int, str | None]:
        """The rank to name, and what to say of it if anything."""
        rank, budget, total = row["rank"], row["memory_budget"], row["memory_total"]
        own, together = sharers[rank], sum(sharers.values())
        if self._reaches(own, budget):
            return rank, f"uses {_part(own, budget)}, its budget on {gpu}"
        if self._reaches(own, total):
            return rank, f"uses {_part(own, total)} on {gpu}"
        if isinstance(self._level, Percent) and self._reaches(together, total):
            largest = max(sharers, key=lambda each: sharers[each])
            return largest, (
                f"uses the most, {format_size(sharers[largest])}, of the ranks that share {gpu}; "
                f"together they use {_part(together, total)}"
            )
        device = row["device_memory_peak"]
        if row["memory_peak"] is None and device and self._reaches(device, total):
            return rank, f"is on {gpu}, where all processes together use {_part(device, total)}"
        return rank, None

    def _reaches(self, used: int, limit: int | None) -> bool:
        return bool(limit and used >= size_in_bytes(self._level, limit))


def _part(used: int, limit: int) -> str:
    return f"{format_size(used)}, {used / limit:.0%} of {format_size(limit)}"


# The table of ranks on stderr, and its summary for a large job.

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
_RIGHT_ALIGNED = ("Rank", "GPU", *_HEADINGS.values())

# By its heading, the function that gives a column's cell for a row.
_Columns = dict[str, Callable[[RankRow], str]]


def print_present_table(rows: Sequence[RankRow]) -> None:
    _print(rows, "memory now", _size_columns("memory_used", "memory_peak"), "memory_used")


def print_first_table(rows: Sequence[RankRow], shows_placement: bool) -> None:
    placement: _Columns = {
        "CPUs": lambda row: format_ranges(row["cpus"]),
        "NUMA": lambda row: format_ranges(row["numa_nodes"] or ()) or "unknown",
        "NIC": lambda row: row["nic"] or "",
    }
    _print(rows, "memory at the start", placement if shows_placement else {}, "memory_free")


def print_last_table(rows: Sequence[RankRow], timeline: Timeline) -> None:
    by_rank = timeline.by_rank()
    # All ranks share one scale, so that the one that grew stands out.
    top = highest(map(highest, by_rank.values())) or 1
    bars = _BARS if locale.getencoding().lower().startswith("utf") else _ASCII_BARS
    duration = format_duration(max(1, timeline.duration()))
    columns: _Columns = {
        f"Use over {duration}": lambda row: sparkline(by_rank.get(row["rank"], []), top, bars),
        **_size_columns("memory_peak"),
    }
    _print(rows, "memory at the start, and peak use", columns, "memory_peak")


def sparkline(series: Series, top: int, bars: str = _BARS) -> str:
    """Each bar is the highest use in its stretch of time. It is blank where there was none."""
    steps, width = len(series), min(len(series), _SPARKLINE_WIDTH)
    sizes = (
        highest(series[at * steps // width : (at + 1) * steps // width]) for at in range(width)
    )
    return "".join(" " if n is None else bars[round(n / top * (len(bars) - 1))] for n in sizes)


def _size_columns(*keys: str) -> _Columns:
    return {_HEADINGS[key]: functools.partial(_size_cell, key) for key in keys}


def _size_cell(key: str, row: RankRow) -> str:
    if not row["indices"]:
        return "-"
    if key == "memory_peak" and row[key] is None and row["device_memory_peak"]:
        return f"unknown (device: {format_size(row['device_memory_peak'])})"
    return format_size(row[key])


def _print(rows: Sequence[RankRow], title: str, extra: _Columns, key: str) -> None:
    """Of a large job, only the ranks that stand out by their value for `key` are shown."""
    notes = {row["rank"]: _marks(row, rows) for row in rows}
    footer: list[str] = []
    if len(rows) > MOST_ROWS:
        rows, footer = _summarise(rows, key, notes)
    columns: _Columns = {
        "Host": lambda row: row["host"],
        "Rank": lambda row: str(row["rank"]),
        "GPU": lambda row: ",".join(row["indices"]) or "none",
        "Name": lambda row: row["name"] or "",
        **_size_columns("memory_free", "memory_total"),
        **extra,
        "Note": lambda row: ", ".join(notes[row["rank"]]),
    }
    lines = _lay_out(columns, rows)
    for heading in _DROPPED_IF_NARROW:
        if max(map(len, lines)) > _terminal_width():
            del columns[heading]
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


def _lay_out(columns: _Columns, rows: Sequence[RankRow]) -> list[str]:
    """Columns with nothing in them are left out."""
    shown = [heading for heading, cell in columns.items() if any(map(cell, rows))]
    cells = [[printable(columns[heading](row)) for heading in shown] for row in rows]
    return list(in_columns([shown, *cells], [heading in _RIGHT_ALIGNED for heading in shown]))


def _terminal_width() -> int:
    try:
        return os.get_terminal_size(2).columns or sys.maxsize
    except OSError:
        return sys.maxsize
