"""A list spread over three pretend hosts of four GPUs, which are ssh servers on loopback."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.timing import Rows
from tests import standin
from tests.hosts.lab import SSHD, Lab

_HOSTS, _GPUS, _JOBS, _SECONDS = ("a", "b", "c"), 4, 200, 5
_LIST = f"yes sleep {_SECONDS} | head -{_JOBS}"
_LOGINS = ",".join(f"{_GPUS}/{host}" for host in _HOSTS)
_TOOLS = {
    "gpuselect": f"{_LIST} | gpuselect submit --hosts {','.join(_HOSTS)} --wait -f -",
    "parallel": f"{_LIST} | parallel --will-cite --sshlogin {_LOGINS}",
}


def spread_list() -> Rows:
    if not SSHD:
        return
    # The jobs cannot be split, so the last round is not full.
    ideal = -(-_JOBS // (len(_HOSTS) * _GPUS)) * _SECONDS
    with tempfile.TemporaryDirectory() as scratch:
        lab = Lab(Path(scratch, "lab"), standin.build(Path(scratch)))
        environment = {name: value for name, value in os.environ.items() if "STANDIN" not in name}
        environment["PATH"] = f"{lab.folder}:{environment['PATH']}"
        try:
            for host in _HOSTS:
                lab.add(host, _GPUS)
            for tool in filter(shutil.which, _TOOLS):
                began = time.perf_counter()
                subprocess.run(
                    _TOOLS[tool], shell=True, env=environment, check=True, capture_output=True
                )
                took = time.perf_counter() - began
                yield (
                    f"{_JOBS} jobs on 3 hosts",
                    tool,
                    f"{took:.1f} s, {took / ideal:.2f} of {ideal} s",
                )
        finally:
            lab.close()
