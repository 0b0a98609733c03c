"""List your submitted jobs, each with its state, budget and peak memory.

With --failed, the jobs are then grouped by the last error line in their logs.

examples:
  gpuselect jobs
  gpuselect jobs 3fa91c07
  gpuselect jobs --failed --label lr-sweep
  gpuselect jobs --json
"""

import argparse
import functools
import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gpuselect._cli.cells import duration, first_of, gibibytes
from gpuselect._cli.submitted import add_ids, describe_failures, explainer, tell_of_other_folders
from gpuselect._messages import plural, printable
from gpuselect._sweeps.archive import archive_old
from gpuselect._sweeps.error_lines import error_of
from gpuselect._sweeps.folder import RECENT_DAYS, own_folder
from gpuselect._sweeps.following import shown_state, tell_of_trouble
from gpuselect._sweeps.job import AUTO
from gpuselect._sweeps.progress import describe_counts
from gpuselect._sweeps.selection import Chosen, all_jobs, by_submission, find_jobs
from gpuselect._sweeps.steps import awaited_ids
from gpuselect._tables import Column, print_long_table
from gpuselect._units import parse_size

_COLUMNS = (
    Column("ID"),
    Column("State"),
    Column("Exit", right=True),
    Column("Runs", right=True),
    Column("GPU"),
    Column("Budget", right=True),
    Column("Peak", right=True),
    Column("Time", right=True),
    Column("Label"),
    Column("Command"),
)
_HOST = os.uname().nodename
_LONGEST_LABEL = 20
_LONGEST_COMMAND = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--all", action="store_true", help=f"also those older than {RECENT_DAYS} days"
    )
    parser.add_argument("--failed", action="store_true", help="only failed and lost jobs")
    parser.add_argument("--label", metavar="TEXT", help="only jobs with this label")


def main(options: argparse.Namespace) -> int:
    with own_folder() as folder:
        if options.ids:
            chosen = find_jobs(folder, options.ids, explainer(options))
        else:
            chosen = all_jobs(folder.submissions(options.all))
        old = archive_old(folder)
    submissions = list(by_submission(chosen))
    chosen = [each for each in chosen if options.label in (None, each.submission.label)]
    chosen = [each for each in chosen if each.job.has_failed() or not options.failed]
    documents = [_document(each) for each in chosen]
    if options.json:
        # Only JSON has every job's error, which costs a read of its log.
        documents = [d | {"error": error_of(c)} for d, c in zip(documents, chosen, strict=True)]
        print(json.dumps({"jobs": documents}, indent=2))
    elif chosen:
        print_long_table(_COLUMNS, map(_row, chosen, documents), "Submitted jobs (memory in GiB)")
        print(describe_counts(Counter(each["state"] for each in documents)))
        _print_cancellations(chosen)
        for headline, lines in describe_failures(chosen) if options.failed else ():
            print("", headline, *lines, sep="\n")
    else:
        print(
            "No such jobs." if submissions else "No submitted jobs. See `gpuselect submit --help`."
        )
    if old and not (options.ids or options.all or options.json):
        print(f"Not shown: {plural(old, 'submission')} older than {RECENT_DAYS} days. See --all.")
    tell_of_trouble(submissions)
    tell_of_other_folders()
    return 0


def _print_cancellations(chosen: Sequence[Chosen]) -> None:
    """Say why, for the jobs that their owner did not simply cancel."""
    by_reason: dict[str, list[str]] = {}
    for _, job in chosen:
        if job.state == "cancelled" and job.reason:
            by_reason.setdefault(job.reason, []).append(job.id)
    for reason, ids in by_reason.items():
        print(printable(f"{first_of(ids)}: {reason}"))


def _document(chosen: Chosen) -> dict[str, Any]:
    submission, job = chosen
    # A job that is queued again shows nothing of its last attempt but the count.
    attempt = None if job.state == "queued" else job.attempt
    return {
        "id": job.id,
        "state": shown_state(job),
        "exit_status": job.exit_status,
        "attempts": job.attempts,
        "command": job.command_line(),
        "label": submission.label,
        "log": chosen.log(),
        "gpus": attempt.gpus if attempt else [],
        "memory": attempt.budget if attempt else _budget(job.words.get("memory")),
        "memory_peak": attempt.peak if attempt else None,
        "sweep": submission.id,
        "index": job.index,
        "folder": submission.order.directory,
        "host": (attempt and attempt.host) if submission.order.hosts else _HOST,
        "submitted": submission.order.submitted,
        "started": attempt.started if attempt else None,
        "ended": job.ended,
        "held": job.is_held and job.state == "queued",
        "after": _awaited_ids(submission),
    }


_awaited_ids = functools.cache(awaited_ids)


@functools.cache
def _budget(word: str | int | None) -> int | None:
    """None unless it is a number of bytes that is the same on every GPU."""
    size = None if word is None or word == AUTO else parse_size(word)
    return size if isinstance(size, int) else None


def _state(chosen: Chosen, document: dict[str, Any]) -> str:
    if document["held"]:
        return "queued (held)"
    if chosen.job.is_waiting:
        return f"queued (after {first_of(document['after'])})"
    attempt = chosen.job.attempt
    if document["state"] == "running" and attempt and attempt.exit_status is not None:
        return "running (leftovers)"
    return str(document["state"])


def _row(chosen: Chosen, document: dict[str, Any]) -> Sequence[str]:
    attempt = chosen.job.attempt if document["started"] else None
    has_gpus = bool(document["gpus"])
    budget, peak = document["memory"], document["memory_peak"]
    if budget is not None:
        budget = gibibytes(budget)
    elif has_gpus:
        budget = "whole"
    else:
        budget = "auto" if chosen.job.is_measured() else ""
    return (
        document["id"],
        _state(chosen, document),
        "" if document["exit_status"] is None else str(document["exit_status"]),
        str(document["attempts"]),
        ":".join(filter(None, (attempt.host, attempt.gpu_names))) if attempt else "",
        budget,
        gibibytes(peak) if has_gpus else "",
        duration((attempt.ended or time.time()) - attempt.started) if attempt else "",
        _shortened(document["label"] or "", _LONGEST_LABEL),
        _shortened(document["command"], _LONGEST_COMMAND),
    )


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
