"""The examples that need no GPU. tests/gpu/test_examples.py runs them all on a real one."""

import re
from pathlib import Path

import pytest

from tests.standin import Card
from tests.support import holder, output, run, status

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.exhaustive
def test_the_demo_on_a_machine_with_no_gpu(driver):
    driver([])
    result = run("bash", EXAMPLES / "demo.sh")
    shown = output(result)
    assert "has no GPU" in shown and "using the described machine" not in result.stderr
    assert len(re.findall(r"script-\d runs on GPU", shown)) == 6
    assert len(set(re.findall(r"rank \d sees GPU (\d)", shown))) == 3
    assert "peak" in result.stderr.lower() and "\nreleased\n" in shown
    assert "wait exits with 1" in shown and re.search(r"seed 1 on GPU \d$", shown)


def test_the_job_script(machine):
    machine("pcie-server")
    holder("--only=0")
    lines = output(run(EXAMPLES / "job.sh", "printenv", "CUDA_VISIBLE_DEVICES")).splitlines()
    assert (lines, len(status()["claims"])) == (["this script has GPU 1", "1", "released"], 1)


def test_the_mpi_program(driver):
    driver([Card(), Card()])
    result = run("mpirun", "-n", 2, "--oversubscribe", "python", EXAMPLES / "mpi_allocate.py")
    assert sorted(output(result).splitlines()) == [
        "rank 0 holds 512 MiB on GPU 0",
        "rank 1 holds 1024 MiB on GPU 1",
    ]
