"""Submits jobs again and again, and kills gpuselect before its first, second, third... change.

The dispatcher is forked from `submit` without an exec, so the count of changes runs on in it and
in its supervisors. Only calls that change something are counted: a kill before any other call
leaves what a kill before the next change would.
"""

import contextlib
import functools
import io
import itertools
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

from gpuselect._base.config import has_unfinished_jobs, jobs_path
from gpuselect._cli.main import main as gpuselect_main
from gpuselect._sweeps import dispatcher, launching, queueing
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.wake import revive_dispatchers
from tests.claims.saboteur import in_a_child, live_claims
from tests.sweeps.helpers import lines_of, stored, until

CHANGES = {
    os: "open write pwrite mkdir mkfifo rename unlink fork waitpid",
    subprocess: "Popen",
    socket.socket: "bind listen",
}
# The first attempt fails, so that a retry is part of the scenario.
JOB = ["sh", "-c", "echo ran >>runs; test $(wc -l <runs) = 2"]


def sabotage(step):
    calls, touch = itertools.count(1), functools.partial(open, os.path.abspath("reached"), "w")

    def wrap(name, original):
        def operation(*arguments, **keywords):
            is_change = name != "open" or arguments[1] & (os.O_CREAT | os.O_WRONLY)
            if is_change and next(calls) == step:
                touch().close()
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **keywords)

        return operation

    for owner, names in CHANGES.items():
        for name in names.split():
            setattr(owner, name, wrap(name, getattr(owner, name)))


def command(*arguments, before=lambda: None):
    def run():
        before()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return gpuselect_main(arguments)

    return in_a_child(run)


def attempt(step):
    os.mkdir(str(step))
    os.chdir(str(step))
    os.environ["GPUSELECT_JOBS_DIR"] = os.path.abspath("jobs")
    status = command("submit", "--retries=1", "--", *JOB, before=lambda: sabotage(step))
    deadline = time.monotonic() + 30
    while has_unfinished_jobs():
        assert time.monotonic() < deadline, f"stuck at step {step}"
        revive_dispatchers()
        time.sleep(0.01)
    ends = [(job.state, job.attempts) for job in stored().values()]
    expected = [([("done", 2)], 2)] if status == 0 else [([("done", 2)], 2), ([], 0)]
    assert (ends, len(lines_of("runs"))) in expected, f"at step {step}: {ends}"
    until(lambda: not live_claims())
    assert not lines_of(f"{JobsFolder(jobs_path(os.environ)).path}/dispatcher.log"), step
    reached = Path("reached").exists()
    os.chdir("..")
    return reached


def refuse_to_exec(*_):
    raise PermissionError


if __name__ == "__main__":
    os.execve = refuse_to_exec
    launching._SECONDS_BETWEEN_ADOPTIONS = dispatcher._SECONDS_BETWEEN_LOOKS = 0.01
    queueing._SECONDS_AFTER_TROUBLE = (0.01,) * 3
    # Load everything once, and not in each child.
    gpuselect_main(["submit", "--wait", "--", "true"])
    print(next(step for step in itertools.count(1) if not attempt(step)))
