"""Jobs on the stand-in driver."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from gpuselect._base.config import load_settings
from gpuselect._claims.site import Site
from gpuselect._store.folder import Folder
from gpuselect._store.pausing import ControlLock
from gpuselect._store.scan import scan
from tests import warm_commands
from tests.samples import ROOT
from tests.support import HOLD, PATIENCE, Job, output, supervisors, until

PROGRAM = [sys.executable, Path(__file__).with_name("program.py")]

_servers = []


@contextlib.contextmanager
def serving_commands(standin_libraries):
    server = subprocess.Popen(
        [sys.executable, "-m", "tests.pausing.command_server"],
        cwd=ROOT,
        env=os.environ | {"LD_LIBRARY_PATH": str(standin_libraries)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    _servers.append(server)
    with server:
        yield
        _servers.pop().kill()


def cli(*arguments, killed_at=0):
    """Like `support.cli`, but the command server runs it."""
    (server,) = _servers
    words = list(map(str, arguments))
    return warm_commands.ask(server, words, "", dict(os.environ), PATIENCE, killed_at)


def status():
    return json.loads(output(cli("status", "--json")))


def mask_for(*request):
    result = cli("run", "--timeout=0", *request, "--", *HOLD)
    return result.returncode or result.stdout.strip()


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
