"""`gpuselect history`."""

import argparse
import contextlib
import csv
import functools
import json
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from gpuselect._base.errors import DriverError, UsageError
from gpuselect._base.messages import plural, printable, say
from gpuselect._base.proc import user_name
from gpuselect._base.records import split_reason
from gpuselect._base.units import parse_duration
from gpuselect._cli import tables
from gpuselect._cli.flags import Subcommand, add_user_flag, read_site, read_user
from gpuselect._cli.tables import Cell, Column, print_long_table, print_table
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu
from gpuselect._history.logs import Report, build_report, latest, read_claims
from gpuselect._history.totals import TIME_FIELDS, Period, Total, gpu_seconds_of
from gpuselect._store.history import FINISHED, PastClaim

_HISTORY_HELP = """\
Show past claims, and GPU-hours by user.

Each row gives the wait, the run time, the most memory that was seen on any one GPU, and any unusual
end. The totals cover the whole period, however few rows are shown, and include claims that are
still running. A share counts as its fraction of the GPU, and paused time is not counted.

A date without a time means the midnight at its start, in this machine's time zone.

examples:
  gpuselect history
  gpuselect history --since 7d --user alice --last all
  gpuselect history --since 2026-11-01 --until 2026-12-01 --csv > november.csv
"""

_DEFAULT_ROWS = 20
_DRIVER_PATIENCE = 1.0


def _add_history_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since", metavar="TIME|DATE", help="the period's start: 12h, 7d, 2026-11-01T14:00"
    )
    parser.add_argument("--until", metavar="TIME|DATE", help="the period's end (default: now)")
    add_user_flag(parser, "claims")
    parser.add_argument(
        "--last",
        metavar="N|all",
        help=f"list the latest N claims (default: {_DEFAULT_ROWS}, or all with --json and --csv)",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print CSV, one row for each claim")


def _history_command(options: argparse.Namespace) -> int:
    period, uid, last = _read_period(options), read_user(options), _read_last(options)
    site = read_site(options)
    past, live = read_claims(site.path)
    has_any = bool(past.claims or past.older or live)
    # CSV names GPUs by UUID, and needs their sizes only for the shares that release 0.1 recorded.
    has_unsized = any(each.memory and each.fraction is None for each in (*past.claims, *live))
    needs_gpus = has_unsized if options.csv else has_any
    report = build_report(past, live, _read_gpus(site.backend) if needs_gpus else (), period, uid)
    if options.json or options.csv:
        (print_json if options.json else print_csv)(report, last)
        for note in report.notes_on_missing_rows():
            say(note)
    else:
        _print_text(report, last, has_any)
    return 0


def _read_gpus(backend: Backend) -> Sequence[Gpu]:
    """The driver is asked only for the GPUs' indices and sizes, and history can do without."""
    try:
        return backend.read(_DRIVER_PATIENCE).gpus
    except DriverError:
        say("the GPU driver cannot be read, so GPUs are named by UUID; see `gpuselect doctor`")
        return ()


def _read_period(options: argparse.Namespace) -> Period:
    since = 0.0 if options.since is None else _parse_moment("--since", options.since)
    until = math.inf if options.until is None else _parse_moment("--until", options.until)
    if options.since is not None and until <= since:
        raise UsageError(
            f"--until {options.until} is not after --since {options.since}",
            "give a later end (a date means the midnight at its start, and 7d means 7 days ago)",
        )
    return Period(since, until)


def _parse_moment(flag: str, text: str) -> float:
    if text.strip().lower() == "now":
        return time.time()
    # A date is tried first, since 20261101 would also pass for a number of seconds.
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).timestamp()
    try:
        return time.time() - parse_duration(text)
    except UsageError:
        raise UsageError(
            f"{flag}: {text!r} is no duration or date", "write it like 12h, 7d or 2026-11-01"
        ) from None


def _read_last(options: argparse.Namespace) -> int | None:
    if options.last is None:
        return None if options.json or options.csv else _DEFAULT_ROWS
    text = options.last.strip().lower()
    if text != "all" and not (text.isdecimal() and len(text) < 20):
        raise UsageError(
            f"--last: {options.last!r} is not a number of rows", "give a number, or all"
        )
    return None if text == "all" else int(text)


# One row for each piece of work: a launch with all its ranks, a claim with all inside it.


class FoldedClaim(NamedTuple):
    # The claim itself, or the ranks of a launch.
    parts: list[PastClaim]
    inner: list[PastClaim]

    def as_claim(self) -> PastClaim:
        first = self.parts[0]
        if len(self.parts) == 1 and not self.inner:
            return first
        everyone = (*self.parts, *self.inner)
        ends = [each.ended for each in self.parts if each.ended is not None]
        peaks = [each.memory_peak for each in everyone if each.memory_peak is not None]
        budgets = [each.memory for each in self.parts if each.memory is not None]
        unusual = (
            each.end_reason for each in self.parts if each.end_reason not in (None, FINISHED)
        )
        return first._replace(
            gpus=tuple(dict.fromkeys(uuid for each in self.parts for uuid in each.gpus)),
            ended=max(ends, default=None),
            memory=max(budgets, default=None),
            memory_peak=max(peaks, default=None),
            label=next((each.label for each in everyone if each.label), None),
            end_reason=next(unusual, first.end_reason),
        )

    def is_over_budget(self) -> bool:
        everyone = (*self.parts, *self.inner)
        return any(each.memory and (each.memory_peak or 0) > each.memory for each in everyone)


def fold(claims: Sequence[PastClaim]) -> list[FoldedClaim]:
    """The claims are in the order of their starts. One whose outer claim still runs has a row."""
    rows: list[FoldedClaim] = []
    # By user and by the ID of a claim or a launch. A job's later attempt replaces the earlier one.
    row_of: dict[tuple[int, str | None], FoldedClaim] = {}
    for claim in claims:
        if claim.outer and (row := row_of.get((claim.uid, claim.outer))):
            row.inner.append(claim)
        elif claim.launch and (row := row_of.get((claim.uid, claim.launch))):
            row.parts.append(claim)
        else:
            rows.append(row := FoldedClaim([claim], []))
            row_of[claim.uid, claim.launch] = row
        row_of[claim.uid, claim.id] = row
    return rows


# Past claims and their totals, as tables.

_CLAIM_COLUMNS = (
    *map(Column, ("ID", "Started", "User", "GPU")),
    *(Column(heading, right=True) for heading in ("Waited", "Ran", "Peak", "Budget")),
    Column("Label", shrinks=True),
)
_TOTAL_COLUMNS = tuple(
    Column(heading, right=True) for heading in ("Claims", "Whole", "Shared", "GPU-hours")
)
_WASTE_COLUMNS = (Column("Idle", right=True), Column("Mean wait", right=True))
# Fitting a row to the terminal takes a millisecond, so longer lists are printed as they are.
_MOST_FITTED_ROWS = 200


def _print_text(report: Report, last: int | None, has_any: bool) -> None:
    if not report.ended:
        whose = "" if report.uid is None else " of that user"
        print(f"No claim{whose} has ended {'in that time' if has_any else 'yet'}.")
    every_row = fold(report.ended)
    if shown := latest(every_row, last):
        show = print_table if len(shown) <= _MOST_FITTED_ROWS else print_long_table
        rows = (_claim_row(row, report.gpus) for row in shown)
        show(_CLAIM_COLUMNS, rows, "Past claims (GiB on each GPU; ? was not observed)")
    if report.by_user:
        most_first = sorted(report.by_user.items(), key=lambda item: -item[1].gpu_seconds)
        users = (_user_row(uid, total) for uid, total in most_first)
        print()
        print_table([Column("User"), *_TOTAL_COLUMNS, *_WASTE_COLUMNS], users, "GPU time by user")

        uuids = [uuid for uuid in {**report.gpus, **report.by_gpu} if uuid in report.by_gpu]
        gpus = ([tables.gpu_list([u], report.gpus), *_total_cells(report.by_gpu[u])] for u in uuids)
        print()
        print_table([Column("GPU"), *_TOTAL_COLUMNS], gpus, "Time by GPU")
    if notes := [*_cancellations(shown), *_notes(report, len(shown), len(every_row))]:
        print("", *map(printable, notes), sep="\n")


def _cancellations(rows: Sequence[FoldedClaim]) -> Iterator[str]:
    """A reason that somebody has given would not fit into the table."""
    by_reason: dict[str, list[str]] = {}
    for claim in map(FoldedClaim.as_claim, rows):
        if claim.end_reason and split_reason(claim.end_reason)[1]:
            by_reason.setdefault(claim.end_reason, []).append(claim.id)
    return (f"{tables.first_of(ids)}: {reason}" for reason, ids in by_reason.items())


def _notes(report: Report, shown: int, count: int) -> Iterator[str]:
    if shown < count:
        yield f"The latest {shown:,} of {count:,} claims are listed; --last all lists every one."
    if report.live:
        yield f"The totals include {plural(len(report.live), 'claim')} still running."
    if untimed := sum(total.untimed for total in report.by_user.values()):
        yield f"The totals leave out {plural(untimed, 'claim')} whose end was not observed."
    yield from report.notes_on_missing_rows()


def _claim_row(row: FoldedClaim, gpus: Mapping[str, Gpu]) -> list[Cell]:
    claim = row.as_claim()
    how = split_reason(claim.end_reason or FINISHED)[0]
    notes = {
        "reservation": claim.kind == "reservation",
        "inner": claim.outer is not None,
        f"{len(row.parts)} ranks": len(row.parts) > 1,
        f"{len(row.inner)} inner": bool(row.inner),
        "over budget": row.is_over_budget(),
        f"ended: {how}" if how in ("over budget", "idle") else how: how != FINISHED,
    }
    return [
        claim.id,
        _moment(claim.started),
        user_name(claim.uid),
        tables.gpu_list(claim.gpus, gpus),
        tables.duration(claim.waited()),
        tables.duration(claim.ran()),
        tables.gibibytes(claim.memory_peak),
        tables.budget(claim.memory),
        tables.clipped(
            claim.label or claim.program, [(note, "cyan") for note, holds in notes.items() if holds]
        ),
    ]


def _moment(seconds: float | None) -> str:
    try:
        return time.strftime("%d %b %H:%M", time.localtime(seconds)) if seconds else tables.UNKNOWN
    except (OSError, OverflowError):
        return tables.UNKNOWN


def _user_row(uid: int, total: Total) -> list[str]:
    idle, mean_wait = _hours(total.idle()), tables.duration(total.mean_wait())
    return [user_name(uid), *_total_cells(total), idle, mean_wait]


def _total_cells(total: Total) -> list[str]:
    observed = total.untimed < total.claims or total.gpu_seconds > 0
    times = (total.exclusive_seconds, total.shared_seconds)
    durations = (tables.duration(seconds if observed else None) for seconds in times)
    return [str(total.claims), *durations, _hours(total.gpu_seconds if observed else None)]


def _hours(seconds: float | None) -> str:
    return tables.UNKNOWN if seconds is None else f"{seconds / 3600:.2f}"


# History for other programs. Rows are written one by one, since there may be very many.

_CSV_COLUMNS = (
    *("id", "user", "kind", "gpus", "label", "requested", "started", "ended", "waited", "ran"),
    *("memory", "memory_peak", "outer", "gpu_seconds", "launch", "end_reason", "idle_seconds"),
)
_user_name = functools.cache(user_name)


def _fields(claim: PastClaim, period: Period) -> dict[str, Any]:
    fields = claim._asdict()
    del fields["fraction"], fields["pauses"]
    return fields | {
        "user": _user_name(claim.uid),
        "waited": claim.waited(),
        "ran": claim.ran(),
        "gpu_seconds": _gpu_seconds(claim, period),
    }


def _gpu_seconds(claim: PastClaim, period: Period) -> float | None:
    """What the claim is charged in this period. An inner claim is paid for by its outer one."""
    if claim.ended is None:
        return None
    return 0.0 if claim.outer else gpu_seconds_of(claim, period)


def _time_fields(total: Total) -> dict[str, float]:
    return {name: getattr(total, name) for name in TIME_FIELDS}


def print_json(report: Report, last: int | None) -> None:
    print('{\n  "claims": [', end="")
    for number, claim in enumerate(latest(report.ended, last)):
        separator = "," if number else ""
        sys.stdout.write(f"{separator}\n    {json.dumps(_fields(claim, report.period))}")
    rest = {
        "users": [
            {
                "user": _user_name(uid),
                **_time_fields(total),
                "idle_gpu_seconds": total.idle(),
                "mean_wait": total.mean_wait(),
            }
            for uid, total in report.by_user.items()
        ],
        "gpus": [
            {"uuid": uuid, "index": report.gpus[uuid].index if uuid in report.gpus else None}
            | _time_fields(total)
            for uuid, total in report.by_gpu.items()
        ],
        "rows_missing_before": report.rows_missing_before(),
    }
    print("\n  ]," + json.dumps(rest, indent=2).removeprefix("{"))


def print_csv(report: Report, last: int | None) -> None:
    """A claim that still runs has a row too, with no end."""
    writer = csv.writer(sys.stdout)
    writer.writerow(_CSV_COLUMNS)
    to_terminal = sys.stdout.isatty()
    for claims, changes in ((latest(report.ended, last), {}), (report.live, {"ended": None})):
        for claim in claims:
            fields = _fields(claim, report.period) | {"gpus": " ".join(claim.gpus), **changes}
            writer.writerow(_csv_cell(fields[column], to_terminal) for column in _CSV_COLUMNS)


def _csv_cell(value: object, to_terminal: bool) -> object:
    if isinstance(value, float):
        return round(value, 3)
    if not isinstance(value, str):
        return value
    text = printable(value) if to_terminal else value
    # A spreadsheet would run such a cell as a formula. The apostrophe marks it as text.
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text


SUBCOMMANDS = {"history": Subcommand(_HISTORY_HELP, _add_history_arguments, _history_command)}
