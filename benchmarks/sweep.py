"""A sweep of small PyTorch jobs on one real GPU, which together need 2.4 times its memory."""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.timing import Command, Rows
from gpuselect import list_gpus

# Each job's budget, in percent of the GPU.
BUDGETS = [10, 10, 20, 40] * 3
JOB = """
import sys, torch
data = torch.zeros(int(sys.argv[1]) // 4096, 1024, device="cuda")
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(2000):
    batch = data[step * 64 : step * 64 + 64].normal_()
    loss = (model(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(loss.item())
"""


def pytorch_sweep() -> Rows:
    whole = (list_gpus()[0].memory_free or 0) // 2**20
    launchers: dict[str, Callable[[int], Command]] = {
        "gpuselect --memory": lambda mib: [
            "gpuselect",
            "run",
            "--only=0",
            f"--memory={mib}M",
            "--",
        ],
        "one at a time, flock(1)": lambda _: ["flock", os.environ["GPUSELECT_DIR"] + ".lock"],
        "gpu-gate": lambda mib: ["gpu-gate", "run", "--only=0", f"--min-free-mb={mib}", "--"],
        "gpurun -j 2": lambda _: ["gpurun", "--gpus", "0", "-j", "2"],
        "nvisel": lambda mib: [
            *("sh", "-c", f'CUDA_VISIBLE_DEVICES=$(nvisel -i 0 -n 1 -f {mib}MiB) "$@"', "sh")
        ],
    }

    def job(mib: int) -> Command:
        return [sys.executable, "-c", JOB, str((mib - 1280) * 2**20)]

    subprocess.run(job(whole // 10), check=True, capture_output=True)
    budgets = [whole * percent // 100 for percent in BUDGETS]
    for tool, launcher in launchers.items():
        began = time.perf_counter()
        with ThreadPoolExecutor(len(budgets)) as threads:
            outcomes = Counter(threads.map(_outcome, [[*launcher(b), *job(b)] for b in budgets]))
        yield "sweep", tool, f"{time.perf_counter() - began:.0f} s, {dict(outcomes)}"


def _outcome(command: Command) -> str:
    job = subprocess.run(command, capture_output=True, text=True, check=False)
    if job.returncode == 0:
        return "finished"
    if "out of memory" in job.stderr:
        return "out of memory"
    return f"status {job.returncode}: {job.stderr.strip().splitlines()[-1:]}"
