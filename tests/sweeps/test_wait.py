"""Which jobs a bare `wait` judges."""

import json
from pathlib import Path

import pytest

from tests.support import Job, cli, holder, output
from tests.sweeps.helpers import UNTIL_GO, jobs, states, submit, until


@pytest.fixture(autouse=True)
def gpus(machine):
    machine("pcie-server")


def test_a_failure_counts_once_even_if_it_came_before_the_wait():
    (old,) = submit("--", "false")
    until(lambda: states() == ["failed"])
    assert [cli("wait").returncode for _ in range(2)] == [1, 0]
    assert cli("wait", old).returncode == 1

    _, new = submit(lines=["true", "false"])
    failed = cli("wait")
    assert (failed.returncode, old in failed.stderr) == (1, False)
    assert failed.stderr.endswith(f"gpuselect retry {new}\n")
    output(cli("retry", new))
    assert [cli("wait").returncode for _ in range(2)] == [1, 0]


def test_any_other_way_of_waiting_reports_a_failure_too():
    assert cli("submit", "--wait", "--", "false").returncode == 1
    submit("--label=a", "--", "false")
    assert [cli("wait", *each).returncode for each in (["--label=a"], [])] == [1, 0]


def test_jobs_that_the_user_cancelled_do_not_count_but_withdrawn_ones_do():
    submit("--jobs=1", lines=[UNTIL_GO] * 2)
    output(cli("cancel", "--all"))
    assert (cli("wait").returncode, states()) == (0, ["cancelled"] * 2)
    holder("--only=0")
    output(cli("release", *submit("--only=0", "--", "true")))
    assert cli("wait").returncode == 1


def test_an_interrupted_wait_reports_nothing():
    submit(lines=["false", UNTIL_GO])
    until(lambda: states()[0] == "failed")
    waiting = Job("gpuselect", "wait")
    waiting.says("1 failed")
    waiting.kill()
    Path("go").touch()
    assert cli("wait").returncode == 1


def test_inside_a_slurm_job_it_waits_only_for_that_ones():
    submit(lines=[UNTIL_GO, "false"], SLURM_JOB_ID=1)
    submit("--", "true", SLURM_JOB_ID=2)
    output(cli("wait", SLURM_JOB_ID=2))
    assert (states()[0], states()[2]) == ("running", "done")


def test_each_script_waits_for_its_own_jobs_and_a_new_terminal_for_all():
    script = 'id=$(gpuselect submit -- "$0"); echo; read _; gpuselect wait'
    failing, succeeding = (Job("bash", "-c", script, each) for each in ("false", "true"))
    failing.line(), succeeding.line()
    assert succeeding.finish().returncode == 0
    assert Job("gpuselect", "wait").finish().returncode == 1
    assert failing.finish().returncode == 1


def test_a_wait_that_times_out_leaves_the_jobs_and_their_failures_to_the_next():
    submitted = json.loads(output(cli("submit", "--json", "-f", "-", input=f"false\n{UNTIL_GO}")))
    until(lambda: states() == ["failed", "running"])
    for timeout in ("0", "0.05s"):
        waited = cli("wait", "--timeout", timeout, "--json")
        shown = [(e["sweep"], e["id"], e["state"]) for e in json.loads(waited.stdout)["jobs"]]
        pairs = zip(submitted["jobs"], ["failed", "running"], strict=True)
        assert (waited.returncode, shown) == (75, [(submitted["sweep"], *each) for each in pairs])
    Path("go").touch()
    waited = cli("wait", "--timeout=1h", "--json")
    assert (waited.returncode, json.loads(waited.stdout)["jobs"]) == (1, jobs())
    assert json.loads(output(cli("wait", "--timeout=0", "--json"))) == {"jobs": []}
    assert cli("wait", "--timeout=soon").returncode == 2
