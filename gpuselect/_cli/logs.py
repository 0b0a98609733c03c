"""Print the output of submitted jobs.

A log holds stdout and stderr together, of every attempt. With a sweep's ID or --failed, each job's
output comes under a heading.

examples:
  gpuselect logs 3fa91c07
  gpuselect logs -f 3fa
  gpuselect logs --failed --tail 5
"""

import argparse
import contextlib
import os
import shutil
import sys
from typing import BinaryIO

from gpuselect._cli.submitted import add_ids, explainer
from gpuselect._errors import UsageError
from gpuselect._messages import printable, say
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.following import follow
from gpuselect._sweeps.selection import Chosen, all_jobs, by_submission, find_jobs
from gpuselect._sweeps.submitting import read_number
from gpuselect._units import KIB

_BLOCK = 64 * KIB
_MOST_LINES = 10**9
_LONGEST_COMMAND = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_ids(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the jobs end")
    parser.add_argument("--tail", metavar="N", help="only the last N lines of each log")
    parser.add_argument("--failed", action="store_true", help="only failed and lost jobs")


def main(options: argparse.Namespace) -> int:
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
