"""Ending real jobs, and clearing up after them."""

import shlex
import sys
from pathlib import Path

import pytest

from tests.pushing_out import check_five_requeues
from tests.support import GIB, Job, cli, holder, output, status
from tests.sweeps.helpers import dispatchers, jobs, kill, lines_of, states, submit, until

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("single_gpu")]

PYTHON = shlex.quote(sys.executable)
LINE = (
    f"{PYTHON} {shlex.quote(str(Path(__file__).with_name('programs')))}/saver.py | tee checkpoint"
)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(claims_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_paused_job_gets_its_gpu_back_to_save_when_it_is_cancelled():
    Job("gpuselect", "run", "--", "sh", "-c", LINE)
    until(lambda: lines_of("pids"))
    output(cli("pause", status()["claims"][0]["id"]))
    output(cli("cancel", "--all"))
    assert lines_of("checkpoint") == ["saved 100"]


def test_a_submitted_job_gives_way_and_meets_its_limit_without_a_dispatcher():
    submit("--preemptible", "--time=15s", lines=[LINE])
    until(lambda: lines_of("pids"))
    kill(*dispatchers())
    ordinary = holder(GPUSELECT_JOBS_DIR="none")
    ordinary.finish()
    until(lambda: states() == ["failed"])
    assert (lines_of("checkpoint"), dispatchers()) == (["saved 100"], [])
    log = output(cli("logs", jobs()[0]["id"]))
    assert all(words in log for words in ("is paused", "has resumed", "time limit"))
    assert jobs()[0]["memory_peak"] > GIB / 4


def test_the_worker_of_a_crashed_job_is_ended_before_the_next_job_starts(single_gpu):
    size = int(0.7 * single_gpu.memory_total)
    take = f"import torch; x = torch.empty({size}, dtype=torch.uint8, device='cuda'); print()"
    Path("crash.py").write_text(f"""import subprocess, sys
worker = subprocess.Popen([sys.executable, "-c", {take + "; input()"!r}], stdout=-1, stdin=-1)
worker.stdout.readline()
subprocess.Popen(["sleep", "60"], pass_fds=[worker.stdin.fileno()])
sys.exit(3)""")
    submit("--min-free=1G", lines=[f"{PYTHON} crash.py", f"{PYTHON} -c {shlex.quote(take)}"])
    cli("wait")
    assert [job["exit_status"] for job in jobs()] == [3, 0]
    assert "what it has left is being ended" in output(cli("logs", jobs()[0]["id"]))


@pytest.mark.timeout(600)
def test_two_ranks_that_are_pushed_out_five_times_end_with_the_same_loss():
    check_five_requeues()
