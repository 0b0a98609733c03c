"""Submitting jobs, and following them without starting a command for each look."""

import json
import os
import signal
from pathlib import Path

from gpuselect._base import proc
from gpuselect._base.config import has_unfinished_jobs, jobs_path
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.selection import all_jobs
from tests import support
from tests.support import cli, output, wait_for_exit

# A job that runs until the test makes the file `go`.
UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


def submit(*arguments, lines=None, **environment):
    """The IDs of the submitted jobs."""
    if lines is not None:
        arguments, environment["input"] = (*arguments, "-f", "-"), "\n".join(lines)
    return output(cli("submit", *arguments, **environment)).split()


def jobs(*arguments, **environment):
    return json.loads(output(cli("jobs", "--json", *arguments, **environment)))["jobs"]


def cancel_unfinished():
    if has_unfinished_jobs():
        cli("cancel", "--all")


def stored():
    """Each job by its ID, read from the journals. No dispatcher is started by this."""
    chosen = all_jobs(JobsFolder(jobs_path(os.environ)).submissions())
    return {each.job.id: each.job for each in chosen}


def states():
    return [job.state for job in stored().values()]


def until(condition):
    return support.until(condition, explain=states)


def gate(name):
    """A line that notes its start in `started`, and then runs until the file `name` exists."""
    return f"echo {name} >>started; until [ -e {name} ]; do sleep 0.05; done"


def lines_of(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def dispatchers():
    """The PIDs of this test's dispatchers."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            arguments = (process / "cmdline").read_bytes().split(b"\0")
        except OSError:
            continue
        if os.fsencode(jobs_path(os.environ)) in arguments:
            pids.append(int(process.name))
    # A supervisor has its dispatcher's command line for a moment after the fork.
    return [pid for pid in pids if (stat := proc.stat(pid)) and stat.parent not in pids]


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
        wait_for_exit(pid)
