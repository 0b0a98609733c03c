"""Print the output of a submitted job.

The log holds stdout and stderr together, of every attempt.

examples:
  gpuselect logs 3fa91c07
  gpuselect logs -f 3fa
"""

import argparse
import contextlib
import shutil
import sys

from gpuselect._cli.submitted import find_jobs, follow, own_folder
from gpuselect._errors import UsageError
from gpuselect._messages import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the job, or a unique prefix")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the job ends")


def main(options: argparse.Namespace) -> int:
    with own_folder() as folder:
        chosen, *others = find_jobs(folder.submissions(), [options.id], options)
    if others:
        raise UsageError(f"{options.id} is a sweep; give one of its jobs from `gpuselect jobs`")
    job, copied = chosen.job, 0
    if job.state == "queued" and not job.attempts:
        say(f"job {job.id} has not started yet")
    for _ in follow([chosen.submission]):
        # The state was read before the log, so the last output of an ended job is never missed.
        with contextlib.suppress(FileNotFoundError), open(chosen.log(), "rb") as log:
            log.seek(copied)
            shutil.copyfileobj(log, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            copied = log.tell()
        if job.has_ended() or not options.follow:
            break
    return 0
