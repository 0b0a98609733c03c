"""The commands that show submitted jobs: `jobs`, `logs` and `wait`."""

import argparse
import contextlib
import functools
import json
import math
import os
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

from gpuselect._base.config import JOBS_VARIABLE, jobs_path
from gpuselect._base.errors import UsageError
from gpuselect._base.messages import plural, printable, say, say_once, write_stderr
from gpuselect._base.records import ClaimRecord, Waiter
from gpuselect._base.units import KIB, format_duration, parse_duration, parse_size
from gpuselect._claims.fence import SCHEDULER_JOB_VARIABLES
from gpuselect._claims.site import matching_id
from gpuselect._claims.wording import name_holder
from gpuselect._cli.flags import Subcommand, read_site
from gpuselect._cli.tables import Column, console, duration, first_of, gibibytes, print_long_table
from gpuselect._sweeps.context import enclosing_scripts
from gpuselect._sweeps.failures import error_of, group_failures
from gpuselect._sweeps.folder import RECENT_DAYS, JobsFolder, archive_old, own_folder
from gpuselect._sweeps.job import AUTO, JOB_VARIABLE
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.selection import (
    Chosen,
    JobIndex,
    all_jobs,
    by_submission,
    describe_counts,
    find_jobs,
    folders_in_use,
    follow,
    labelled,
    no_such_job,
    note_reported,
    shown_state,
    tell_of_bad_gpus,
    tell_of_trouble,
    time_left,
)
from gpuselect._sweeps.steps import awaited_ids
from gpuselect._sweeps.submitting import read_number

_JOBS_HELP = """\
List your submitted jobs, each with its state, budget and peak memory.

With --failed, the jobs are then grouped by the last error line in their logs.

examples:
  gpuselect jobs
  gpuselect jobs 3fa91c07
  gpuselect jobs --failed --label lr-sweep
  gpuselect jobs --json
"""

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


def _add_jobs_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--all", action="store_true", help=f"also those older than {RECENT_DAYS} days"
    )
    parser.add_argument("--failed", action="store_true", help="only failed and lost jobs")
    parser.add_argument("--label", metavar="TEXT", help="only jobs with this label")


def _jobs_command(options: argparse.Namespace) -> int:
    with own_folder() as folder:
        if options.ids:
            chosen = find_jobs(folder, options.ids, explainer(options))
        else:
            chosen = all_jobs(folder.submissions(options.all))
        old = archive_old(folder)
    submissions = list(by_submission(chosen))
    chosen = [each for each in chosen if options.label in (None, each.submission.label)]
    chosen = [each for each in chosen if each.job.has_failed() or not options.failed]
    if options.json:
        _print_json(chosen)
    elif chosen:
        documents = [_document(each) for each in chosen]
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


def _print_json(chosen: Sequence[Chosen]) -> None:
    # Only JSON has every job's error, which costs a read of its log.
    documents = [_document(each) | {"error": error_of(each)} for each in chosen]
    print(json.dumps({"jobs": documents}, indent=2))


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


# gpuselect logs

_LOGS_HELP = """\
Print the output of submitted jobs.

A log holds stdout and stderr together, of every attempt. With a sweep's ID or --failed, each job's
output comes under a heading.

examples:
  gpuselect logs 3fa91c07
  gpuselect logs -f 3fa
  gpuselect logs --failed --tail 5
"""

_BLOCK = 64 * KIB
_MOST_LINES = 10**9


def _add_logs_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the jobs end")
    parser.add_argument("--tail", metavar="N", help="only the last N lines of each log")
    parser.add_argument("--failed", action="store_true", help="only failed and lost jobs")


def _logs_command(options: argparse.Namespace) -> int:
    if not options.ids and not options.failed:
        raise UsageError("logs needs to know which jobs", "give an ID, or --failed")
    tail = read_number(options.tail, "--tail", 0, _MOST_LINES)
    with own_folder() as folder:
        if options.ids:
            chosen = find_jobs(folder, options.ids, explainer(options))
        else:
            chosen = all_jobs(folder.submissions())
        printer = _Printer(has_headings=options.failed or len(chosen) > 1)
        chosen = [each for each in chosen if each.job.has_failed() or not options.failed]
        if not chosen:
            say("there is no failed job")
        elif all(each.job.state == "queued" and not each.job.attempts for each in chosen):
            one = f"job {chosen[0].job.id} has not started"
            say(f"{one if len(chosen) == 1 else 'none of these jobs has started'} yet")
        for _ in follow(list(by_submission(chosen))):
            # The states were read before the logs, so an ended job's last output is never missed.
            for each in chosen:
                printer.print_new(each, tail)
            chosen, tail = [each for each in chosen if not each.job.is_finished()], None
            if not (chosen and options.follow):
                break
    return 0


class _Printer:
    def __init__(self, has_headings: bool) -> None:
        self._has_headings = has_headings
        # By job ID, how much of its log has been printed.
        self._copied: dict[str, int] = {}
        self._last_id: str | None = None

    def print_new(self, chosen: Chosen, tail: int | None) -> None:
        job, output = chosen.job, sys.stdout.buffer
        if job.state == "queued" and not job.attempts and self._has_headings:
            return
        with contextlib.suppress(FileNotFoundError), open(chosen.log(), "rb") as log:
            size = os.fstat(log.fileno()).st_size
            if size == self._copied.get(job.id):
                return
            if self._has_headings and job.id != self._last_id:
                gap, self._last_id = "\n" if self._last_id else "", job.id
                command = printable(job.command_line()[:_LONGEST_COMMAND])
                print(f"{gap}==> {job.id} {job.state}: {command} <==", flush=True)
            log.seek(self._copied.get(job.id, 0) if tail is None else _tail_start(log, size, tail))
            shutil.copyfileobj(log, output)
            output.flush()
            self._copied[job.id] = log.tell()


def _tail_start(log: BinaryIO, size: int, lines: int) -> int:
    """Where the last lines begin. Only they are read, however long the log is."""
    if not lines:
        return size
    # The newline at the very end begins no further line.
    end = size - 1
    while end > 0:
        start = log.seek(max(0, end - _BLOCK))
        block = log.read(end - start)
        if (count := block.count(b"\n")) >= lines:
            return start + len(block.rsplit(b"\n", lines)[0]) + 1
        end, lines = start, lines - count
    return 0


# gpuselect wait

_WAIT_HELP = """\
Wait for submitted jobs, and say why some failed.

With no ID or label it takes your unfinished jobs, and those that have ended unnoticed: neither an
earlier `wait` has reported them, nor did you cancel them. In a script that has submitted jobs,
in a submitted job and in a Slurm job, it takes only what was submitted from there. It exits with 0
if all succeeded, and otherwise with 1. Ctrl-C stops the waiting, not the jobs.

examples:
  gpuselect wait
  gpuselect wait --label lr-sweep && python plot.py
  gpuselect wait --timeout 10m --json 3fa91c07 8b2
"""


def _add_wait_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("--label", metavar="TEXT", help="your jobs with this label")
    parser.add_argument("--timeout", metavar="TIME", help="then exit with 75; the jobs go on")
    parser.add_argument("--json", action="store_true", help="then print the jobs as JSON")


def _wait_command(options: argparse.Namespace) -> int:
    if options.ids and options.label is not None:
        raise UsageError("both IDs and --label were given", "give one or the other")
    timeout = math.inf if options.timeout is None else parse_duration(options.timeout)
    with own_folder() as folder:
        chosen = _awaited(folder, options)
        status = wait_for(chosen, timeout)
    if options.json:
        _print_json(chosen)
    return status


def _awaited(folder: JobsFolder, options: argparse.Namespace) -> list[Chosen]:
    if options.ids:
        return find_jobs(folder, options.ids, explainer(options))
    tell_of_other_folders()
    if options.label is None:
        chosen = _unreported(_submitted_from_here(folder.submissions()))
    else:
        chosen = labelled(folder, options.label)
    return [each for each in chosen if each.job.id != os.environ.get(JOB_VARIABLE)]


def _submitted_from_here(submissions: list[Submission]) -> list[Submission]:
    names = [name for name in SCHEDULER_JOB_VARIABLES if name in os.environ]
    if any(os.environ.get(JOB_VARIABLE) in each.running for each in submissions):
        # The other jobs may be waiting for this job's GPU, or for this job to end.
        names = [JOB_VARIABLE]
    return [
        submission
        for submission in submissions
        if all(submission.order.environment.get(name) == os.environ[name] for name in names)
    ]


def _unreported(submissions: list[Submission]) -> list[Chosen]:
    """A script judges its own jobs, whatever anyone else has been told of them."""
    for script in enclosing_scripts():
        if own := all_jobs(each for each in submissions if script in each.order.scripts):
            return [e for e in own if not (e.job.is_finished() and script in e.job.reported_to)]
    return [e for e in all_jobs(submissions) if not (e.job.is_finished() and e.job.is_reported)]


# Waiting for submitted jobs: a progress bar on a terminal, and occasional lines in a log.

_MOST_NAMED = 20
_SECONDS_BETWEEN_LINES = 30.0

# Takes the number of jobs that have ended, and the text that says more.
_Show = Callable[[int, str], None]


def wait_for(chosen: Sequence[Chosen], timeout: float = math.inf) -> int:
    """Returns the exit status: 0 if all the jobs succeeded."""
    if not chosen:
        say("you have no submitted jobs to wait for")
        return 0
    jobs, deadline = [each.job for each in chosen], time.monotonic() + timeout
    sweeps = by_submission(chosen)
    submissions = list(sweeps)
    try:
        with _display(len(jobs)) as show:
            for _ in follow(submissions):
                states: Counter[str] = Counter(map(shown_state, jobs))
                left = sum(not job.is_finished() for job in jobs)
                text = describe_counts(states, always=("done", "failed"))
                if (seconds := time_left(sweeps.values(), time.time())) is not None:
                    text += f", about {format_duration(seconds)} left"
                show(len(jobs) - left, text)
                if not left:
                    break
                tell_of_trouble(submissions)
                if held := sum(job.is_held for job in jobs if job.state == "queued"):
                    say_once(still_held(held))
                if time.monotonic() >= deadline:
                    # Nothing counts as reported, so the next `wait` still judges all these jobs.
                    say(f"the wait has timed out ({text}); the jobs go on, so wait again")
                    return os.EX_TEMPFAIL
    except KeyboardInterrupt:
        say("the jobs go on; `gpuselect wait` waits again, and `gpuselect cancel` ends them")
        raise
    say(text)
    tell_of_bad_gpus(submissions)
    _explain_failures([each for each in chosen if each.job.has_failed() or each.job.is_blocked])
    note_reported(chosen)
    return 0 if states["done"] == len(jobs) else 1


def _explain_failures(unsuccessful: Sequence[Chosen]) -> None:
    for headline, lines in describe_failures(unsuccessful):
        say(headline)
        write_stderr("".join(f"{line}\n" for line in lines))
    if failed := [each for each in unsuccessful if each.job.has_failed()]:
        is_short = len(failed) <= _MOST_NAMED
        ids = dict.fromkeys(each.job.id if is_short else each.submission.id for each in failed)
        say(f"to run {'it' if len(failed) == 1 else 'them'} again: gpuselect retry {' '.join(ids)}")


@contextlib.contextmanager
def _display(total: int) -> Iterator[_Show]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield _occasional_lines(total)
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = (BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console(sys.stderr), auto_refresh=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda ended, text: bar.update(task, completed=ended, description=text, refresh=True)


def _occasional_lines(total: int) -> _Show:
    last_ended, next_line_at = 0, 0.0

    def show(ended: int, text: str) -> None:
        nonlocal last_ended, next_line_at
        is_news = ended != last_ended or not next_line_at
        if is_news and ended < total and time.monotonic() >= next_line_at:
            say(text)
            last_ended, next_line_at = ended, time.monotonic() + _SECONDS_BETWEEN_LINES

    return show


# What the commands for submitted jobs share: finding the jobs, and saying why they failed.

_MOST_GROUPS = 20


def add_ids(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ids", nargs="*", metavar="ID", help="jobs or sweeps, or unique prefixes")


def explainer(options: argparse.Namespace) -> Callable[[str], str]:
    """Says why an ID is not that of a submitted job."""
    return functools.partial(_why_not_found, options=options)


def _why_not_found(text: str, options: argparse.Namespace) -> str:
    if (other := read_site(options).find(text)) is None:
        return no_such_job(text)
    if other.uid != os.geteuid():
        return f"{other.id} belongs to {name_holder(other)}; only they can see their submitted jobs"
    return f"{other.id} is yours, but not a submitted job; see `gpuselect status`"


def refuse_if_submitted(text: str, live: Sequence[ClaimRecord | Waiter], wanted: str) -> None:
    """For a command that has found no claim with this ID, and needs one of the `wanted` kind."""
    submissions = []
    with own_folder() as folder, contextlib.suppress(PermissionError):
        submissions = folder.submissions()
    sweeps = {each.sweep.id for each in live if each.sweep}
    if found := matching_id(text, sweeps, JobIndex(submissions).ids):
        raise UsageError(
            f"{found} is {'a sweep' if found in sweeps else 'a submitted job'}, not {wanted}",
            f"see `gpuselect jobs`, or end it with `gpuselect cancel {found}`",
        )


def tell_of_other_folders() -> None:
    """Another shell may have had another HOME or XDG_STATE_HOME."""
    for path in sorted(folders_in_use(os.geteuid()) - {jobs_path(os.environ)}):
        setting = f"{JOBS_VARIABLE}={shlex.quote(os.path.dirname(path))}"
        say_once(f"you have unfinished jobs in another jobs folder; to see them, set {setting}")


def still_held(count: int) -> str:
    return f"{plural(count, 'held job')} will not start until `gpuselect update ID --no-hold`"


def describe_failures(chosen: Sequence[Chosen]) -> Iterator[tuple[str, list[str]]]:
    """For each cause, commonest first, a headline and the lines to put under it."""
    groups = group_failures(chosen)
    for error, members in groups[:_MOST_GROUPS]:
        first, job = members[0], members[0].job
        who = job.id if len(members) == 1 else f"{len(members):,} jobs"
        how = "" if job.reason else f" (exit status {job.exit_status})"
        example = "" if len(members) == 1 else f"such as {job.id}: "
        lines = [example + job.command_line()[:_LONGEST_COMMAND]]
        lines += [first.log()] if os.path.exists(first.log()) else []
        if not error and isinstance(job.command, str) and ";" in job.command:
            lines.append("a line stops at its first failing command, as under bash -e -o pipefail")
        headline = f"{who} {job.state}{how}" + (f": {error}" if error else "")
        yield printable(headline), [f"    {printable(line)}" for line in lines]
    if rest := sum(len(members) for _, members in groups[_MOST_GROUPS:]):
        yield f"and {rest:,} more for other causes; `gpuselect jobs --json` has each one's", []


SUBCOMMANDS = {
    "jobs": Subcommand(_JOBS_HELP, _add_jobs_arguments, _jobs_command),
    "logs": Subcommand(_LOGS_HELP, _add_logs_arguments, _logs_command),
    "wait": Subcommand(_WAIT_HELP, _add_wait_arguments, _wait_command),
}
