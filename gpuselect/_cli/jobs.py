"""List your submitted jobs, each with its state, budget and peak memory.

examples:
  gpuselect jobs
  gpuselect jobs --failed --label lr-sweep
  gpuselect jobs --json
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gpuselect._cli.cells import duration, gibibytes
from gpuselect._cli.submitted import own_folder, shown_state, tell_of_other_folders, tell_of_trouble
from gpuselect._sweeps.progress import describe_counts
from gpuselect._sweeps.selection import Chosen, all_jobs
from gpuselect._tables import Column, print_long_table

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
_LONGEST_LABEL = 20
_LONGEST_COMMAND = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--failed", action="store_true", help="only failed and lost jobs")
    parser.add_argument("--label", metavar="TEXT", help="only jobs with this label")


def main(options: argparse.Namespace) -> int:
    with own_folder() as folder:
        submissions = folder.submissions()
    chosen = all_jobs(submissions, options.label)
    chosen = [each for each in chosen if each.job.has_failed() or not options.failed]
    documents = [_document(each) for each in chosen]
    if options.json:
        print(json.dumps({"jobs": documents}, indent=2))
    elif chosen:
        print_long_table(_COLUMNS, map(_row, chosen, documents), "Submitted jobs (memory in GiB)")
        print(describe_counts(Counter(each["state"] for each in documents)))
    else:
        print(
            "No such jobs." if submissions else "No submitted jobs. See `gpuselect submit --help`."
        )
    tell_of_trouble(submissions)
    tell_of_other_folders()
    return 0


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
        "memory": attempt.budget if attempt else submission.order.memory,
        "memory_peak": attempt.peak if attempt else None,
    }


def _row(chosen: Chosen, document: dict[str, Any]) -> Sequence[str]:
    attempt = chosen.job.attempt if document["gpus"] else None
    budget, peak = document["memory"], document["memory_peak"]
    if budget is not None:
        budget = gibibytes(budget)
    elif attempt:
        budget = "whole"
    else:
        budget = "auto" if chosen.submission.order.auto_memory else ""
    return (
        document["id"],
        document["state"],
        "" if document["exit_status"] is None else str(document["exit_status"]),
        str(document["attempts"]),
        attempt.gpu_names if attempt else "",
        budget,
        gibibytes(peak) if attempt else "",
        duration((attempt.ended or time.time()) - attempt.started) if attempt else "",
        _shortened(document["label"] or "", _LONGEST_LABEL),
        _shortened(document["command"], _LONGEST_COMMAND),
    )


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
