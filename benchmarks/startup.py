"""What a tool adds to the start of a job."""

import statistics
import sys
import time

from benchmarks.last_release import beside
from benchmarks.timing import Rows, median_times, milliseconds
from gpuselect import claim_best_gpu

FLOOR = """
import pynvml
pynvml.nvmlInit()
for index in range(pynvml.nvmlDeviceGetCount()):
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
"""


def command_start() -> Rows:
    commands = {
        "floor": [sys.executable, "-c", FLOOR],
        "floor with filelock": [sys.executable, "-c", f"import filelock{FLOOR}"],
        **beside("run", "--", "true"),
        "nvisel": ["nvisel", "-n", "1"],
        "gpu-gate": ["gpu-gate", "run", "--", "true"],
        "gpurun": ["gpurun", "--gpus", "0", "true"],
    }
    times = median_times(commands, 31)
    for tool, seconds in times.items():
        floors = (f"{seconds / times[name]:.2f}" for name in ("floor", "floor with filelock"))
        yield "start-up", tool, f"{milliseconds(seconds)} ({' and '.join(floors)} floors)"


def claim_and_release() -> Rows:
    times = []
    for _ in range(1000):
        began = time.perf_counter()
        with claim_best_gpu():
            pass
        times.append(time.perf_counter() - began)
    yield "claim and release", "gpuselect", milliseconds(statistics.median(times))
