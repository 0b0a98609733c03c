"""Starting the keeper, a detached process of the job's user.

The keeper of a preemptible job lives as long as the claim. A job that is paused by hand gets one
that only keeps it stopped, and ends when the job resumes.
"""

import contextlib
import json
import os
import sys
from typing import TYPE_CHECKING

from gpuselect import _processes
from gpuselect._claims.job_processes import WATCHER_NAME
from gpuselect._claims.wording import cannot_be_paused
from gpuselect._config import MACHINE_VARIABLE, load_settings
from gpuselect._detaching import detach
from gpuselect._devices.backend import Backend, find_backend
from gpuselect._messages import say
from gpuselect._pausing.guard import guard_until_resumed
from gpuselect._pausing.job import Job, open_job
from gpuselect._pausing.keeper import Keeper
from gpuselect._pausing.stopping import let_hold_threads
from gpuselect._pausing.survey import obstacle_at_start
from gpuselect._pausing.tmux import tmux_obstacle
from gpuselect._settings import Settings

if TYPE_CHECKING:
    import subprocess

_PROGRAM = (
    "import importlib, json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "sys.exit(importlib.import_module(sys.argv[2]).main(sys.argv[3:]))"
)


class ForkedKeeper:
    """A keeper that waits to be given a job, and exits if this process ends without giving one.

    Create it before this process starts CUDA or a thread, because those do not survive a fork.
    """

    def __init__(self, backend: Backend, settings: Settings, reports: bool = True) -> None:
        self._backend, self._settings = backend, settings
        orders, self._orders = os.pipe()
        pids, its_pid = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.setsid()
                # A second fork, so that the job does not find a child that it never started.
                if pid := os.fork():
                    os.write(its_pid, b"%d" % pid)
                else:
                    _serve(orders, backend, settings, reports)
            finally:
                os._exit(0)
        os.close(orders)
        os.close(its_pid)
        with open(pids, "rb") as pipe:
            self.process = _processes.find(int(pipe.read() or 0))
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)

    def keep(self, job: Job, is_in_use: bool = False) -> None:
        """Hand over the job, or say why it will never be paused. Call it with `job.control`."""
        with open(self._orders, "w") as pipe:
            if any(each.preemptible and each.id in job.claim.outer for each in job.others):
                # It is paused together with that outer claim.
                return
            obstacle = obstacle_at_start(job.claim, job.gpus, job.backend)
            # A notebook's kernel is never stopped, so tmux is no obstacle to it.
            if job.claim.preemptible:
                obstacle = obstacle or tmux_obstacle(job.claim.process)
            if obstacle:
                job.write(refusal=obstacle)
                # The first rank of a launch has said it for them all.
                if job.claim.seat is None or not job.claim.preemptible:
                    say(cannot_be_paused(obstacle))
            elif self.process:
                job.write(keeper=self.process, is_in_use=is_in_use)
                pipe.write(f"keep {job.claim.id}")

    def guard(self, job: Job) -> None:
        """Have the paused job kept stopped until it is resumed."""
        with contextlib.suppress(BrokenPipeError), open(self._orders, "w") as pipe:
            pipe.write(f"guard {job.claim.id}")

    def keep_own_job(self, claim_id: str) -> None:
        """Like `keep`, for a process that is about to exec the job's command."""
        with open_job(claim_id, self._backend, self._settings) as job, job.control():
            self.keep(job)
        if self.process:
            let_hold_threads(self.process.pid)


def _serve(orders: int, backend: Backend, settings: Settings, reports: bool) -> None:
    stderr = None
    with contextlib.suppress(OSError):
        stderr = os.dup(2) if reports else None
    # The folder's path may be relative, and the keeper leaves the working directory.
    settings = settings._replace(dir=os.path.abspath(settings.dir))
    os.environ["GPUSELECT_DIR"] = settings.dir
    detach([orders, *filter(None, [stderr])], WATCHER_NAME)
    with open(orders) as pipe:
        duty, _, claim_id = pipe.read().partition(" ")
    if claim_id:
        with open_job(claim_id, backend, settings) as job:
            if duty == "guard":
                guard_until_resumed(job)
            else:
                Keeper(job, stderr).serve()


def python_command(module: str, arguments: list[str], program: str | None = None) -> list[str]:
    """The command that calls `main(arguments)` of this module, in a Python like this one."""
    search_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    return [sys.executable, "-P", "-c", program or _PROGRAM, search_path, module, *arguments]


def run_command(
    job: Job, module: str, arguments: list[str], stderr: int | None = None
) -> "subprocess.Popen[str]":
    """Start another Python that sees the same claims. Ctrl-C does not reach it by itself."""
    import subprocess

    return subprocess.Popen(
        python_command(module, [*arguments, "--backend", job.backend.name]),
        env=os.environ
        | {"GPUSELECT_DIR": job.settings.dir, MACHINE_VARIABLE: job.backend.description or ""},
        stdin=subprocess.DEVNULL,
        stderr=stderr,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def main(arguments: list[str]) -> None:
    """Start the keeper of a Python claim. Its own process may have threads, so it cannot fork."""
    claim_id, _, backend_name = arguments
    settings = load_settings()
    backend = find_backend(backend_name, settings.machine)
    keeper = ForkedKeeper(backend, settings)
    with open_job(claim_id, backend, settings) as job, job.control():
        keeper.keep(job, is_in_use=not job.claim.preemptible)
