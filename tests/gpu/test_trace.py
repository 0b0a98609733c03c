"""Each rank's memory over time, as the real driver reports it."""

import json
import sys

import pytest

from tests.ranks.launches import read_trace
from tests.support import GIB, MIB, cli

pytestmark = pytest.mark.gpu

# Rank 0 stays at 1 GiB and has one short spike. Rank 1 leaks 1 GiB a step, and then fails.
PROGRAM = """
import os, time
from cuda.bindings import driver

def allocate(gib):
    status, pointer = driver.cuMemAlloc(gib * 2**30)
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return pointer

driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
    allocate(1)
    time.sleep(0.5)
    spike = allocate(1)
    time.sleep(0.2)
    driver.cuMemFree(spike)
    time.sleep(60)
for _ in range(5):
    allocate(1)
    time.sleep(0.6)
os._exit(3)
"""


def test_a_leak_is_traced_named_and_marked(single_gpu, tmp_path):
    trace, report = tmp_path / "memory.csv", tmp_path / "ranks.json"
    flags = ["--trace", trace, "--report", report, "--warn-at=90%", "--memory=4G"]
    result = cli("mpirun", *flags, "-n", 2, "--oversubscribe", sys.executable, "-c", PROGRAM)
    print(result.stderr)
    assert result.returncode == 3

    rows = read_trace(trace)
    steady, leaking = ([int(r["memory_used"]) for r in rows if r["rank"] == n] for n in "01")
    context = max(leaking) - 5 * GIB
    assert 0 < context < 1536 * MIB
    assert {1, 2, 3, 4, 5} <= {round((size - context) / GIB) for size in leaking}
    after_spike = steady[steady.index(max(steady)) :]
    assert round((max(steady) - context) / GIB) == 2
    assert 1 in {round((size - context) / GIB) for size in after_spike}

    warnings = [line for line in result.stderr.splitlines() if "its budget on GPU" in line]
    assert [line.split()[2] for line in warnings] == ["1"]
    ranks = json.loads(report.read_text())["ranks"]
    assert [rank["memory_peak"] for rank in ranks] == [max(steady), max(leaking)]
    assert [(rank["over_budget"], rank["ended_first"]) for rank in ranks] == [
        (False, False),
        (True, True),
    ]
