"""Choosing a set of GPUs by its links."""

import json
import statistics
import tempfile
import time
from collections.abc import Iterator

from benchmarks.timing import Rows, milliseconds
from gpuselect._devices.backend import Machine, find_backend
from gpuselect._scheduling.choice import Candidate, choose


def _machines() -> Iterator[tuple[str, Machine]]:
    yield "DGX-1", find_backend(None, "dgx-1").read()
    yield "DGX A100", find_backend(None, "dgx-a100").read()
    for size in (16, 64):
        switched = [dict.fromkeys(range(size), 6) for _ in range(size)]
        cube = [{gpu ^ 1 << bit: 1 + bit % 2 for bit in range(4)} for gpu in range(size)]
        for name, links in (("switched", switched), ("hypercube", cube)):
            gpus = [
                {
                    "uuid": f"GPU-{gpu}",
                    "nvlinks": links[gpu],
                    "pcie": {peer: "NODE" for peer in range(size) if peer // 8 == gpu // 8}
                    | {gpu ^ 1: "PIX"},
                }
                for gpu in range(size)
            ]
            with tempfile.NamedTemporaryFile("w") as file:
                json.dump({"gpus": gpus}, file)
                file.flush()
                yield name, find_backend(None, file.name).read()


def set_choice() -> Rows:
    for name, machine in _machines():
        candidates = [Candidate(gpu) for gpu in machine.gpus]
        times = {}
        for count in range(1, min(len(candidates), 17)):
            tries = []
            for _ in range(3):
                began = time.perf_counter()
                choose(candidates, count, "memory", machine.topology)
                tries.append(time.perf_counter() - began)
            times[count] = statistics.median(tries)
        worst = max(times, key=times.__getitem__)
        figure = f"{milliseconds(times[worst])}, for {worst}"
        yield f"slowest set of {len(candidates)} GPUs, {name}", "gpuselect", figure
