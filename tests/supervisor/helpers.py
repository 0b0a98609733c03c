"""Jobs that hold their claims in each of the ways."""

import os
import shlex
import sys
from pathlib import Path

from tests.ranks.launches import open_mpi
from tests.support import HOLD, Job, status
from tests.sweeps.helpers import lines_of, submit, until

SAVER = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("saver.py"))])
LINE = f"{SAVER} | tee checkpoint"
WAYS = ("python", "run", "hook", "submit", "launch", "pool", "inner")
_PYTHON = {
    "python": "with claim_best_gpu(**request): os.system(line)",
    "pool": "with GpuProcessPool(**request) as pool: pool.submit(os.system, line).result()",
}


class Held:
    """A job that runs this shell line, once it has written its PID to `pids`."""

    def __init__(self, way, line=LINE, **request):
        flags = [f"--{key}" + f"={value}" * (value is not True) for key, value in request.items()]
        self.log = Path("log").absolute()
        in_shell = ["--", "sh", "-c", f"exec 2>>{self.log}; {line}"]
        to_log = ["sh", "-c", f'exec "$@" 2>>{self.log}', "-"]
        if way in _PYTHON:
            code = f"import os; from gpuselect import *; request, line = {request, line}\n"
            Job(*to_log, sys.executable, "-c", code + _PYTHON[way])
        elif way == "hook":
            Job(*to_log, "bash", "-c", f'eval "$(gpuselect env {shlex.join(flags)})"; {line}; :')
        elif way == "submit":
            (job_id,) = submit(*flags, lines=[line])
            self.log = Path(os.environ["GPUSELECT_JOBS_DIR"], os.uname().nodename, job_id)
            self.log /= f"{job_id}.log"
        elif way == "launch":
            Job(*to_log, "gpuselect", "bind", *flags, *in_shell, **open_mpi(0, 2))
            # `env` makes it a new process too, with the same parent and about the same delay.
            Job("env", "gpuselect", "bind", *flags, "--", *HOLD, **open_mpi(1, 2)).line()
        else:
            outer = ["gpuselect", "run", "--", "sh", "-c", '"$@"; :', "-"] * (way == "inner")
            Job(*to_log, *outer, "gpuselect", "run", *flags, *in_shell)
        self.pid = int(until(lambda: lines_of("pids"))[0])
        self.way = way

    def claim(self):
        claims = sorted(status()["claims"], key=lambda each: each["started"])
        if self.way == "launch":
            return next(each for each in claims if each["rank"] == 0)
        return claims[self.way == "inner"]

    def says(self, text):
        return until(lambda: text in self.log.read_text())


def use(gpus, pid, size):
    gpus.cards[0].processes = [(pid, size)] if size else []
    gpus.save()


def site(text):
    Path(os.environ["GPUSELECT_CONFIG"]).write_text(f"[limits]\n{text}\n")
