"""History for other programs. Rows are written one by one, since there may be very many."""

import csv
import functools
import json
import sys
from typing import Any

from gpuselect import _processes
from gpuselect._cli.history.report import Report, latest
from gpuselect._messages import printable
from gpuselect._store.gpu_time import TIME_FIELDS, Period, Total, gpu_seconds_of
from gpuselect._store.history import PastClaim

_CSV_COLUMNS = (
    *("id", "user", "kind", "gpus", "label", "requested", "started", "ended", "waited", "ran"),
    *("memory", "memory_peak", "outer", "gpu_seconds", "launch", "end_reason", "idle_seconds"),
)
_user_name = functools.cache(_processes.user_name)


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
