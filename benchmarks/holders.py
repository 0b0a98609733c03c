"""The processor time that idle claims spend on watching their GPUs' memory.

It always uses the stand-in driver, on which every holder can have a process on one GPU.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import Rows
from tests import standin

_HOLDER = """
import os, sys, time
from gpuselect import claim_best_gpu
with claim_best_gpu(memory="600M"):
    for _ in range(2):
        print(time.process_time(), flush=True)
        sys.stdin.readline()
    print(time.process_time(), flush=True)
    os._exit(0)
"""
_SECONDS = 5


def _share_of_a_core(count: int, folder: Path) -> float:
    card = standin.Card()
    driver = standin.Driver(standin.build(folder), folder / "state", [card])
    environment = os.environ | driver.environment | {"GPUSELECT_DIR": str(folder / "claims")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    holders = []
    for _ in range(count):
        holders.append(subprocess.Popen([sys.executable, "-c", _HOLDER], env=environment, **pipes))
        holders[-1].stdout.readline()
    card.processes = [(holder.pid, 500 * standin.MIB) for holder in holders]
    driver.save()

    def seconds_used() -> float:
        for holder in holders:
            print(file=holder.stdin, flush=True)
        return sum(float(holder.stdout.readline()) for holder in holders)

    # Each holder looks the new processes up once, which is not part of being idle.
    time.sleep(3)
    before, start = seconds_used(), time.monotonic()
    time.sleep(_SECONDS)
    share = (seconds_used() - before) / (time.monotonic() - start)
    for holder in holders:
        holder.wait()
    return share


def idle_holders() -> Rows:
    for count in (25, 100):
        with tempfile.TemporaryDirectory() as folder:
            share = _share_of_a_core(count, Path(folder))
        yield f"{count} idle holders", "gpuselect", f"{share:.0%} of a core"
