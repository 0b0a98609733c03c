"""Submitted jobs that need no GPU."""

import os
from pathlib import Path

import pytest

from tests.standin import Card
from tests.supervisor.helpers import LINE, site
from tests.support import cli, holder, output, run, status
from tests.sweeps.helpers import (
    dispatchers,
    gate,
    jobs,
    kill,
    lines_of,
    states,
    stored,
    submit,
    until,
)

ON_ONE_CPU = ["taskset", "-c", str(min(os.sched_getaffinity(0))), "gpuselect", "submit", "-g0"]


def test_it_sees_no_gpu_and_takes_no_turn(one_gpu):
    holder()
    (job_id,) = submit("-g", "0", "--wait", lines=['echo "<${CUDA_VISIBLE_DEVICES-all}>"'])
    assert output(cli("logs", job_id)) == "<>"
    assert (jobs()[0]["gpus"], len(status()["claims"])) == ([], 1)


def test_it_needs_no_driver():
    submit("-g0", "--wait", "--backend=cuda", "--", "true")
    assert states() == ["done"]


def test_a_claim_inside_it_is_refused_with_the_remedy(one_gpu):
    result = cli("submit", "-g0", "--wait", "--", "gpuselect", "run", "--", "true")
    assert "submitted with -g 0" in output(cli("logs", result.stdout))


@pytest.mark.parametrize(("mask", "count"), [(None, 3), ("1,2", 2)])
def test_it_can_submit_jobs_on_all_the_gpus_that_its_submitter_saw(driver, mask, count):
    driver([Card(), Card(), Card()])
    inner = f"gpuselect submit -g {count} -- sh -c 'echo $CUDA_VISIBLE_DEVICES >mask'"
    submit("-g0", "--wait", lines=[f"{inner} && gpuselect wait"], CUDA_VISIBLE_DEVICES=mask)
    assert sorted(lines_of("mask")[0].split(",")) == ["0", "1", "2"][-count:]


def test_all_submissions_together_run_one_job_for_each_processor(one_gpu):
    for name, priority in (("a", 0), ("b", 0), ("c", 1)):
        output(run(*ON_ONE_CPU, f"--priority={priority}", "--", "sh", "-c", gate(name)))
    output(run(*ON_ONE_CPU, "--jobs=2", "-f", "-", input=f"{gate('x')}\n" * 3))
    until(lambda: states().count("running") == 3)
    assert states() == ["running", "queued", "queued", "running", "running", "queued"]
    Path("a").touch()
    until(lambda: "c" in lines_of("started"))
    assert states()[:3] == ["done", "queued", "running"]


def test_a_job_can_wait_for_its_own_jobs_on_the_only_processor(one_gpu):
    output(run(*ON_ONE_CPU, "--wait", "--", "gpuselect", "submit", "-g0", "--wait", "--", "true"))
    assert states() == ["done", "done"]


@pytest.mark.parametrize("flag", ["--memory=1G", "--memory=auto", "--preemptible", "--only=0"])
def test_flags_about_gpus_are_refused(one_gpu, flag):
    result = cli("submit", "-g0", flag, "--", "true")
    assert (result.returncode, states()) == (2, [])
    assert flag.partition("=")[0] in result.stderr


def test_cancel_lets_it_save(one_gpu):
    (job_id,) = submit("-g0", lines=[LINE])
    until(lambda: lines_of("pids"))
    output(cli("cancel", job_id))
    assert (states(), lines_of("checkpoint")) == (["cancelled"], ["saved"])


def test_its_own_time_limit_binds_under_a_new_supervisor_and_the_sites_does_not(one_gpu):
    site('time = "1s"')
    (job_id,) = submit("-g0", "--time=1h", lines=[LINE])
    until(lambda: lines_of("pids"))
    kill(*dispatchers(), stored()[job_id].attempt.supervisor.pid)
    output(cli("update", job_id, "--time=0.1s"))
    assert "its time was up" in cli("wait").stderr
    assert (states(), lines_of("checkpoint")) == (["failed"], ["saved"])
