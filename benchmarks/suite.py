"""A test suite under the pytest plugin, beside a serial run and bare xdist."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import Rows, median_times, milliseconds

_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-p", "no:cacheprovider"]
_EMPTY_TESTS = "".join(f"def test_{n}(): pass\n" for n in range(300))
_SUITE = [*_PYTEST, str(Path(__file__).with_name("pytorch_tests.py"))]


def pytorch_suite() -> Rows:
    _last_line(["-k", "[1]"])
    for flags in ([], ["-n8"], ["--gpuselect", "-n8"], ["--gpuselect-request=--mps", "-n8"]):
        yield "129 PyTorch tests", " ".join(flags) or "serial", _last_line(flags)
    for flags in (["-n8"], ["--gpuselect", "-n8"]):
        yield "the same with one bad kernel", " ".join(flags), _last_line(flags, BAD_KERNEL="1")


def cost_for_each_test() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_empty.py").write_text(_EMPTY_TESTS)
        commands = {"off": [*_PYTEST, folder], "on": [*_PYTEST, folder, "--gpuselect"]}
        times = median_times(commands, rounds=3)
    yield (
        "added to each of 300 tests",
        "--gpuselect",
        milliseconds((times["on"] - times["off"]) / 300),
    )


def _last_line(flags: list[str], **variables: str) -> str:
    began = time.perf_counter()
    result = subprocess.run([*_SUITE, *flags], env=os.environ | variables, capture_output=True)
    counts = result.stdout.decode().splitlines()[-1].rpartition(" in ")[0]
    return f"{time.perf_counter() - began:.1f} s, {counts}"
