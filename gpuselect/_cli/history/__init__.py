"""Show past claims, and GPU-hours by user.

Each row gives the wait, the run time, the most memory that was seen on any one GPU, and any unusual
end. The totals cover the whole period, however few rows are shown, and include claims that are
still running. A share counts as its fraction of the GPU, and paused time is not counted.

A date without a time means the midnight at its start, in this machine's time zone.

examples:
  gpuselect history
  gpuselect history --since 7d --user alice --last all
  gpuselect history --since 2026-11-01 --until 2026-12-01 --csv > november.csv
"""

import argparse
import contextlib
import math
import time
from collections.abc import Sequence
from datetime import datetime

from gpuselect._cli.flags import read_site
from gpuselect._cli.history.report import Report, build_report, read_claims
from gpuselect._cli.users import add_user_flag, read_user
from gpuselect._devices.backend import Backend
from gpuselect._devices.gpu import Gpu
from gpuselect._errors import DriverError, UsageError
from gpuselect._messages import say
from gpuselect._store.gpu_time import Period
from gpuselect._units import parse_duration

_DEFAULT_ROWS = 20
_DRIVER_PATIENCE = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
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


def main(options: argparse.Namespace) -> int:
    period, uid, last = _read_period(options), read_user(options), _read_last(options)
    site = read_site(options)
    past, live = read_claims(site.path)
    has_any = bool(past.claims or past.older or live)
    # CSV names GPUs by UUID, and needs their sizes only for the shares that release 0.1 recorded.
    has_unsized = any(each.memory and each.fraction is None for each in (*past.claims, *live))
    needs_gpus = has_unsized if options.csv else has_any
    report = build_report(past, live, _read_gpus(site.backend) if needs_gpus else (), period, uid)
    if options.json or options.csv:
        from gpuselect._cli.history.export import print_csv, print_json

        (print_json if options.json else print_csv)(report, last)
        for note in report.notes_on_missing_rows():
            say(note)
    else:
        _print_text(report, last, has_any)
    return 0


def _print_text(report: Report, last: int | None, has_any: bool) -> None:
    from gpuselect._cli.history.text import print_history

    if not report.ended:
        whose = "" if report.uid is None else " of that user"
        print(f"No claim{whose} has ended {'in that time' if has_any else 'yet'}.")
    print_history(report, last)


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
