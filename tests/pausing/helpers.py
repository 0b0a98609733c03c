"""Jobs on the stand-in driver."""

import sys
import time
from pathlib import Path

from gpuselect._claims.planning import visit
from gpuselect._config import load_settings
from gpuselect._devices.backend import find_backend
from tests.support import PATIENCE, Job, status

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
    with visit(find_backend("cuda", load_settings().machine), load_settings()) as (_, contents):
        claims = (*contents.claims, *contents.paused)
    return next(claim.id for claim in claims if claim.process.pid == job.pid)


def works(job):
    """Whether the job can use its GPU, and none of its CUDA calls has ever failed."""
    job.tell()
    return job.line() == "0"


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def steps(gpu):
    """The checkpoints and restores so far."""
    calls = (call for call in gpu.calls() if call.startswith("cuCheckpointProcess"))
    return [call.removeprefix("cuCheckpointProcess") for call in calls]


def until(condition):
    """Wait for something that has no event."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
