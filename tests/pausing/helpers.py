"""Jobs on the stand-in driver."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from gpuselect._base.config import load_settings
from gpuselect._claims.site import Site
from gpuselect._store.folder import Folder
from gpuselect._store.pausing import ControlLock
from gpuselect._store.scan import scan
from tests.support import PATIENCE, Job, status, supervisors, until

PROGRAM = [sys.executable, Path(__file__).with_name("program.py")]


def start(*request, program=(1.25,)):
    """A job that holds GPU memory, by default more than half of the GPU."""
    job = Job("gpuselect", "run", *request, "--", *PROGRAM, *program)
    job.line()
    return job


def claim_of(job):
    (claim,) = (each for each in status()["claims"] if each["pid"] == job.pid)
    return claim


def id_of(job):
    """The ID of its claim, read without the cost of a command."""
    with Site.of(load_settings(), "cuda").visit() as (_, contents):
        claims = (*contents.claims, *contents.paused)
    return next(claim.id for claim in claims if claim.process.pid == job.pid)


def works(job):
    """Whether the job can use its GPU, and none of its CUDA calls has ever failed."""
    job.tell()
    return job.line() == "0"


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


@contextlib.contextmanager
def controlling(claims_dir):
    """Have control of the one claim there, as its supervisor has while it checks the job."""
    with Folder(str(claims_dir)) as folder:
        contents = scan(folder)
        (claim,) = (*contents.claims, *contents.paused)
        with contextlib.closing(ControlLock(folder, claim)) as lock:
            until(lock.try_to_take)
            yield folder


@contextlib.contextmanager
def frozen_supervisors(claims_dir):
    """Stop them at a moment when they hold no lock."""
    pids = [int(each.name) for each in until(lambda: list(supervisors(claims_dir)))]
    with controlling(claims_dir) as folder, folder.lock(PATIENCE):
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        until(lambda: all(map(is_stopped, pids)))
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def steps(gpu):
    """The checkpoints and restores so far."""
    calls = (call for call in gpu.calls() if call.startswith("cuCheckpointProcess"))
    return [call.removeprefix("cuCheckpointProcess") for call in calls]
