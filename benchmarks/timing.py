"""What the benchmarks share."""

import statistics
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

# What was measured, of whom, and the figure.
Rows = Iterator[tuple[str, str, str]]
Command = Sequence[str]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{2 if seconds < 0.002 else 1 if seconds < 0.1 else 0}f} ms"


def median_times(commands: Mapping[str, Command], rounds: int) -> dict[str, float]:
    """They take turns, so that a change in the machine's load meets them all."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, command in commands.items():
            began = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True, timeout=120)
            times[name].append(time.perf_counter() - began)
            # What a tool leaves running must not be charged to the next.
            time.sleep(0.05)
    return {name: statistics.median(each[1:]) for name, each in times.items()}
