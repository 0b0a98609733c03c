"""Past claims and their totals, as tables."""

import time
from collections.abc import Iterator, Mapping, Sequence

from gpuselect._cli import cells
from gpuselect._cli.history.report import Report
from gpuselect._devices.gpu import Gpu
from gpuselect._messages import plural, printable
from gpuselect._processes import user_name
from gpuselect._store.gpu_time import Total
from gpuselect._store.history import PastClaim
from gpuselect._tables import Cell, Column, print_long_table, print_table

_CLAIM_COLUMNS = (
    *map(Column, ("ID", "Started", "User", "GPU")),
    *(Column(heading, right=True) for heading in ("Waited", "Ran", "Peak", "Budget")),
    Column("Label", shrinks=True),
)
_TOTAL_COLUMNS = tuple(
    Column(heading, right=True) for heading in ("Claims", "Whole", "Shared", "GPU-hours")
)
# Fitting a row to the terminal takes a millisecond, so longer lists are printed as they are.
_MOST_FITTED_ROWS = 200


def print_history(report: Report) -> None:
    if report.rows:
        rows = (_claim_row(claim, report.gpus) for claim in report.rows)
        show = print_table if len(report.rows) <= _MOST_FITTED_ROWS else print_long_table
        show(_CLAIM_COLUMNS, rows, "Past claims (GiB on each GPU; ? was not observed)")
    if report.by_user:
        most_first = sorted(report.by_user.items(), key=lambda item: -item[1].gpu_seconds)
        users = [(user_name(uid), total) for uid, total in most_first]
        _print_totals("User", users, "GPU time by user")

        uuids = [uuid for uuid in {**report.gpus, **report.by_gpu} if uuid in report.by_gpu]
        gpus = [(cells.gpu_list([uuid], report.gpus), report.by_gpu[uuid]) for uuid in uuids]
        _print_totals("GPU", gpus, "Time by GPU")
    if notes := list(_notes(report)):
        print("", *map(printable, notes), sep="\n")


def _notes(report: Report) -> Iterator[str]:
    if len(report.rows) < report.claim_count:
        yield (
            f"The latest {len(report.rows):,} of {report.claim_count:,} claims are listed; "
            "--last all lists every one."
        )
    if report.live:
        yield f"The totals include {plural(len(report.live), 'claim')} still running."
    if untimed := sum(total.untimed for total in report.by_user.values()):
        yield f"The totals leave out {plural(untimed, 'claim')} whose end was not observed."
    yield from report.notes_on_missing_rows()


def _claim_row(claim: PastClaim, gpus: Mapping[str, Gpu]) -> list[Cell]:
    notes = {
        "reservation": claim.kind == "reservation",
        "inner": claim.outer is not None,
        "over budget": claim.memory is not None and (claim.memory_peak or 0) > claim.memory,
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


def _print_totals(heading: str, totals: Sequence[tuple[str, Total]], title: str) -> None:
    def row(name: str, total: Total) -> list[str]:
        observed = total.untimed < total.claims or total.gpu_seconds > 0
        times = (total.exclusive_seconds, total.shared_seconds)
        hours = f"{total.gpu_seconds / 3600:.2f}" if observed else cells.UNKNOWN
        durations = (cells.duration(seconds if observed else None) for seconds in times)
        return [name, str(total.claims), *durations, hours]

    print()
    print_table([Column(heading), *_TOTAL_COLUMNS], (row(*each) for each in totals), title)
