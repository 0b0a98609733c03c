"""--memory auto, on a stand-in driver whose readings the test sets."""

import sys
from pathlib import Path

import pytest

from tests.releases import LAST_RELEASE, extract
from tests.standin import Card
from tests.support import GIB, MIB, cli, mask_for, output, run, status
from tests.sweeps.helpers import UNTIL_GO, jobs, lines_of, states, stored, submit, until

BUDGET = 11 * GIB + 256 * MIB


def test_the_others_join_the_first_job_once_its_use_has_settled(driver):
    gpus = driver([Card()])
    line = f"echo $XLA_PYTHON_CLIENT_PREALLOCATE >>seen; {UNTIL_GO}"
    first, *_ = submit("--memory=auto", lines=[line] * 9, XLA_PYTHON_CLIENT_PREALLOCATE="true")
    assert [claim["memory"] for claim in status()["claims"]] == [None]
    gpus.cards[0].processes = [(stored()[first].attempt.process.pid, 10 * GIB)]
    gpus.save()
    until(lambda: len(lines_of("seen")) == 7)
    assert [claim["memory"] for claim in status()["claims"]] == [BUDGET] * 7
    assert (states().count("queued"), set(lines_of("seen"))) == (2, {"false"})
    assert (jobs()[0]["memory"], jobs()[0]["memory_peak"]) == (BUDGET, 10 * GIB)


def test_a_job_that_runs_out_of_memory_gets_more_and_keeps_its_retries(driver):
    gpus = driver([Card()])
    hungry = """sh -c 'echo "${GPUSELECT_MEMORY_FRACTION:-whole}" >>tries; sleep 0.2
        test -z "$GPUSELECT_MEMORY_FRACTION" || { echo CUDA out of memory >&2; exit 1; }'"""
    Path("hungry.sh").write_text(hungry)
    lines = [UNTIL_GO, "sh hungry.sh", "sh hungry.sh >own.txt 2>&1", "exit 1"]
    first, *_ = submit("--memory=auto", lines=lines)
    gpus.cards[0].processes = [(stored()[first].attempt.process.pid, 10 * GIB)]
    gpus.save()
    until(lambda: stored()[first].attempt.peak)
    Path("go").touch()
    until(lambda: states()[0] == "done")
    gpus.cards[0].processes = []
    gpus.save()
    assert cli("wait").returncode == 1
    ends = [(job["state"], job["attempts"], job["memory"]) for job in jobs()]
    assert ends == [("done", 1, None), ("done", 4, None), ("done", 4, None), ("failed", 1, BUDGET)]
    assert "with 22.5 GiB" in output(cli("logs", jobs()[1]["id"]))


def test_jobs_that_cannot_be_measured_each_get_a_whole_gpu(machine):
    machine("pcie-server")
    submit("--memory=auto", lines=[UNTIL_GO] * 2)
    until(lambda: states() == ["running"] * 2)
    assert [job["memory"] for job in jobs()] == [None, None]


def show_use(gpus, job_id, size):
    gpus.cards[0].processes = [(until(lambda: stored()[job_id].attempt).process.pid, size)]
    gpus.save()
    until(lambda: stored()[job_id].attempt.peak == size)


def test_the_first_job_can_grow_so_only_its_own_sweep_may_join_it(driver, tmp_path):
    gpus = driver([Card(total=16 * GIB)])
    first, _ = submit("--memory=auto", lines=[UNTIL_GO, "true"])
    show_use(gpus, first, 1400 * MIB)
    until(lambda: states() == ["running", "done"])
    assert mask_for("--memory=12G") == 75
    assert cli("submit", "--wait", "--timeout=0", "--memory=1G", "--", "true").returncode == 1
    if earlier := extract(LAST_RELEASE, tmp_path / "earlier"):
        request = ["-m", "gpuselect", "run", "--timeout=0", "--memory=12G", "--", "true"]
        assert run(sys.executable, *request, cwd=earlier).returncode == 75
    show_use(gpus, first, 8 * GIB)
    shown = output(cli("status"))
    assert ("over budget" in shown, [claim["memory"] for claim in status()["claims"]]) == (
        False,
        [2040 * MIB],
    )


@pytest.mark.parametrize("word", ["min_free", "memory"])
@pytest.mark.parametrize(("first_asks", "attempts"), [(True, 1), (False, 2)])
def test_a_measured_budget_gives_way_to_what_the_job_asks_for(driver, word, first_asks, attempts):
    gpus = driver([Card()])
    Path("train.py").write_text(
        f"import gpuselect\nwith gpuselect.claim_best_gpu({word}='10GiB'): open('asked', 'w')"
    )
    first_line = f"{'python train.py' if first_asks else 'touch asked'}; {UNTIL_GO}"
    first, second = submit("--memory=auto", lines=[first_line, "python train.py 2>/dev/null"])
    until(Path("asked").exists)
    show_use(gpus, first, GIB)
    Path("go").touch()
    output(cli("wait"))
    assert (stored()[second].attempts, jobs()[1]["memory"]) == (attempts, 10 * GIB)


def test_free_gpus_do_not_idle_while_the_first_job_is_measured(driver):
    driver([Card(), Card()])
    submit("--memory=auto", lines=[UNTIL_GO] * 3)
    until(lambda: states() == ["running", "running", "queued"])
    assert [claim["memory"] for claim in status()["claims"]] == [None, None]


def test_no_job_starts_while_the_host_lacks_the_memory_that_the_first_took(driver, sysroot):
    def set_free_memory(size):
        sysroot.write("proc", meminfo=f"MemAvailable: {size // 1024} kB")

    gpus = driver([Card()])
    set_free_memory(50 * MIB)
    large = "python -c 'import time; kept = b\"x\" * 200_000_000; time.sleep(600)'"
    first, _ = submit("--memory=auto", lines=[large, "true"])
    show_use(gpus, first, 2 * GIB)
    until(lambda: "the host lacks the memory" in cli("jobs").stderr)
    assert states() == ["running", "queued"]
    assert "1 claim, 1 waiting" in output(cli("status"))
    set_free_memory(100 * GIB)
    until(lambda: states() == ["running", "done"])
