import json
import sys
from pathlib import Path

import pytest

from tests.support import MIB, Job, cli, holder, output, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("single_gpu")]
EXAMPLES = Path(__file__).parents[2] / "examples"
TRAIN = [sys.executable, EXAMPLES / "train.py"]


def assert_trained(shown):
    print(shown)
    assert "as cuda:0" in shown
    assert float(shown.partition("accuracy ")[2].split()[0]) > 0.95


def test_training_waits_for_the_first_job_and_then_trains():
    first, second = holder(), Job(*TRAIN)
    print(second.says("waiting for"))
    first.finish()
    assert_trained(output(second.finish()))


def test_training_inside_the_job_script():
    assert_trained(output(run(EXAMPLES / "job.sh", *TRAIN)))


def test_training_inside_a_budget_leaves_its_peak_in_history():
    assert_trained(output(cli("run", "--memory=4GiB", "--", *TRAIN)))
    print(output(cli("history")))
    peaks = [
        claim["memory_peak"] for claim in json.loads(output(cli("history", "--json")))["claims"]
    ]
    assert 200 * MIB < max(filter(None, peaks)) < 4096 * MIB


def test_ranks_show_what_each_allocated(tmp_path):
    program = ("-n", 3, "--oversubscribe", sys.executable, EXAMPLES / "mpi_allocate.py")
    result = cli("mpirun", f"--report={tmp_path}/ranks.json", *program)
    print(output(result), result.stderr, sep="\n")
    peaks = [
        row["memory_peak"] for row in json.loads((tmp_path / "ranks.json").read_text())["ranks"]
    ]
    assert [round((peak - peaks[0]) / (512 * MIB), 1) for peak in peaks] == [0, 1, 2]


def test_the_mpi_program_under_plain_mpirun():
    result = run("mpirun", "-n", 2, "--oversubscribe", sys.executable, EXAMPLES / "mpi_allocate.py")
    print(result.stderr)
    assert len(output(result).splitlines()) == 2


def test_the_demo():
    result = run("bash", EXAMPLES / "demo.sh")
    print(output(result), result.stderr, sep="\n")
    assert "bundled" not in result.stdout and "rank 2 holds 1536 MiB" in result.stdout
