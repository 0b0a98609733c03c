"""Past claims and their totals, as tables."""

import time
from collections.abc import Iterator, Mapping, Sequence

from gpuselect._cli import cells
from gpuselect._cli.history.folding import Row, fold
from gpuselect._cli.history.report import Report, latest
from gpuselect._devices.gpu import Gpu
from gpuselect._messages import plural, printable
from gpuselect._processes import user_name
from gpuselect._records import split_reason
from gpuselect._store.gpu_time import Total
from gpuselect._store.history import FINISHED
from gpuselect._tables import Cell, Column, print_long_table, print_table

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


def print_history(report: Report, last: int | None) -> None:
    every_row = fold(report.ended)
    if shown := latest(every_row, last):
        show = print_table if len(shown) <= _MOST_FITTED_ROWS else print_long_table
        rows = (_claim_row(row, report.gpus) for row in shown)
        show(_CLAIM_COLUMNS, rows, "Past claims (GiB on each GPU; ? was not observed)")
    if report.by_user:
        most_first = sorted(report.by_user.items(), key=lambda item: -item[1].gpu_seconds)
        users = (
            [
                user_name(uid),
                *_total_cells(total),
                _hours(total.idle()),
                cells.duration(total.mean_wait()),
            ]
            for uid, total in most_first
        )
        print()
        print_table([Column("User"), *_TOTAL_COLUMNS, *_WASTE_COLUMNS], users, "GPU time by user")

        uuids = [uuid for uuid in {**report.gpus, **report.by_gpu} if uuid in report.by_gpu]
        gpus = ([cells.gpu_list([u], report.gpus), *_total_cells(report.by_gpu[u])] for u in uuids)
        print()
        print_table([Column("GPU"), *_TOTAL_COLUMNS], gpus, "Time by GPU")
    if notes := [*_cancellations(shown), *_notes(report, len(shown), len(every_row))]:
        print("", *map(printable, notes), sep="\n")


def _cancellations(rows: Sequence[Row]) -> Iterator[str]:
    """A reason that somebody has given would not fit into the table."""
    by_reason: dict[str, list[str]] = {}
    for claim in map(Row.as_claim, rows):
        if claim.end_reason and split_reason(claim.end_reason)[1]:
            by_reason.setdefault(claim.end_reason, []).append(claim.id)
    return (f"{cells.first_of(ids)}: {reason}" for reason, ids in by_reason.items())


def _notes(report: Report, shown: int, count: int) -> Iterator[str]:
    if shown < count:
        yield f"The latest {shown:,} of {count:,} claims are listed; --last all lists every one."
    if report.live:
        yield f"The totals include {plural(len(report.live), 'claim')} still running."
    if untimed := sum(total.untimed for total in report.by_user.values()):
        yield f"The totals leave out {plural(untimed, 'claim')} whose end was not observed."
    yield from report.notes_on_missing_rows()


def _claim_row(row: Row, gpus: Mapping[str, Gpu]) -> list[Cell]:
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
        cells.gpu_list(claim.gpus, gpus),
        cells.duration(claim.waited()),
        cells.duration(claim.ran()),
        cells.gibibytes(claim.memory_peak),
        cells.budget(claim.memory),
        cells.clipped(
            claim.label or claim.program, [(note, "cyan") for note, holds in notes.items() if holds]
        ),
    ]


def _moment(seconds: float | None) -> str:
    try:
        return time.strftime("%d %b %H:%M", time.localtime(seconds)) if seconds else cells.UNKNOWN
    except (OSError, OverflowError):
        return cells.UNKNOWN


def _total_cells(total: Total) -> list[str]:
    observed = total.untimed < total.claims or total.gpu_seconds > 0
    times = (total.exclusive_seconds, total.shared_seconds)
    durations = (cells.duration(seconds if observed else None) for seconds in times)
    return [str(total.claims), *durations, _hours(total.gpu_seconds if observed else None)]


def _hours(seconds: float | None) -> str:
    return cells.UNKNOWN if seconds is None else f"{seconds / 3600:.2f}"
