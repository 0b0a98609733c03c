"""Jobs that wait for other jobs."""

import shutil
from pathlib import Path

import pytest

from tests.support import cli, holder, mask_for, output, python, status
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

pytestmark = pytest.mark.usefixtures("one_gpu")


def test_an_experiment_runs_in_order_and_a_waiting_step_holds_nothing():
    (prepare,) = submit("-g0", lines=[gate("go")])
    trials = submit("--after", prepare, lines=["echo train >>started"] * 3)
    submit("--after", "\n".join(trials), lines=["echo evaluate >>started"])
    until(lambda: lines_of("started"))
    assert (status()["claims"], status()["waiting"], mask_for()) == ([], [], "0")
    assert [job["after"] for job in jobs()[:2]] == [[], [prepare]]
    assert jobs()[-1]["after"] == [jobs()[1]["sweep"]]
    assert f"queued (after {prepare})" in output(cli("jobs"))
    Path("go").touch()
    output(cli("wait"))
    assert lines_of("started") == ["go", "train", "train", "train", "evaluate"]


def test_it_waits_only_for_the_jobs_that_it_names():
    a, _, c = submit("-g0", "--jobs=3", lines=["true", gate("never"), gate("go")])
    (step,) = submit("--after", f"{a},", "--after", c[:6], lines=["true"])
    assert states()[-1] == "queued"
    Path("go").touch()
    output(cli("wait", step))
    assert states() == ["done", "running", "done", "done"]


def test_a_failure_cancels_what_depends_on_it_and_a_retry_brings_that_back():
    first, second = submit(lines=[f"{gate('go')}; test -e {name}" for name in "ab"])
    (evaluate,) = submit("--after", f"{first} {second}", lines=["echo evaluate >>ran"])
    (plot,) = submit("-g0", "--after", evaluate, lines=["echo plot >>ran"])
    submit("-g0", "--after-any", plot, lines=["echo mail >>ran"])
    Path("go").touch()
    result = cli("wait")
    assert states() == ["failed", "failed", "cancelled", "cancelled", "done"]
    assert result.returncode == 1
    assert f"{evaluate} cancelled: it had to wait for job {first}, which failed" in result.stderr
    assert jobs(plot)[0]["error"] == f"it had to wait for job {evaluate}, which was cancelled"

    refused = cli("retry", evaluate)
    assert (refused.returncode, refused.stdout, first in refused.stderr) == (1, "", True)
    Path("a").touch()
    Path("b").touch()
    assert output(cli("retry", first)).split() == [first]
    assert output(cli("retry", "--failed")).split() == [second, evaluate, plot]
    output(cli("wait"))
    assert (set(states()), lines_of("ran")) == ({"done"}, ["mail", "evaluate", "plot"])


def test_a_step_that_its_owner_cancelled_does_not_come_back():
    (first,) = submit(lines=[gate("go")])
    (step,) = submit("--after", first, lines=["true"])
    output(cli("cancel", first, step))
    assert output(cli("retry", first)).split() == [first]


def test_a_job_with_retries_left_has_not_failed():
    (first,) = submit("--retries=1", lines=[f"{gate('go')}; test $GPUSELECT_ATTEMPT = 2"])
    submit("--after", first, lines=["true"])
    Path("go").touch()
    output(cli("wait"))


def test_a_step_after_a_job_that_has_already_failed_is_cancelled_at_once():
    (first,) = submit(lines=["false"])
    cli("wait")
    result = cli("submit", "--after", first, "--", "true")
    assert (result.returncode, states()) == (0, ["failed", "cancelled"])
    assert f"job {first}, which failed" in result.stderr


def test_steps_that_are_retried_together_keep_their_order():
    (first,) = submit(lines=[gate("go")])
    (step,) = submit("-g0", "--after", first, lines=["true"])
    Path("go").touch()
    output(cli("wait"))
    Path("go").unlink()
    output(cli("retry", step, first))
    until(lambda: len(lines_of("started")) == 2)
    assert states() == ["running", "queued"]


@pytest.mark.parametrize("ids", ["", " , ", "ffffffff", "no such"])
def test_a_bad_id_queues_nothing(ids):
    result = cli("submit", "--after", ids, "--", "true")
    assert (result.returncode, states()) == (2, [])


def test_an_earlier_step_may_build_the_program():
    (build,) = submit("-g0", lines=[f"{gate('go')}; cp /bin/true app"])
    submit("--after", build, "--", "./app")
    Path("go").touch()
    output(cli("wait"))


def test_the_time_out_counts_from_when_the_step_is_free_to_start():
    (first,) = submit("-g0", lines=["sleep 1.5"])
    submit(lines=[gate("go")])
    submit("--after", first, "--timeout=1s", lines=["true"])
    until(lambda: states()[-1] == "failed")
    assert jobs()[-1]["ended"] - jobs()[0]["ended"] > 0.9


def test_steps_go_on_after_their_dispatchers_are_killed():
    (first,) = submit(lines=[gate("go")])
    submit("--after", first, lines=["true"])
    until(lambda: lines_of("started"))
    kill(*dispatchers())
    Path("go").touch()
    output(cli("wait"))


def test_a_step_is_cancelled_if_the_record_of_its_job_is_deleted():
    (first,) = submit("-g0", lines=[gate("go")])
    (step,) = submit("--after", first, lines=["true"])
    shutil.rmtree(Path(jobs(first)[0]["log"]).parent)
    assert "has been deleted" in cli("wait", step).stderr
    Path("go").touch()


def test_clean_leaves_a_job_that_a_step_waits_for():
    (old,) = submit("--wait", lines=["true"])
    (running,) = submit("-g0", lines=[gate("go")])
    (step,) = submit("--after", f"{old},{running}", lines=["true"])
    assert f"{step} still waits for it" in cli("clean", old).stderr
    Path("go").touch()
    output(cli("wait"))
    assert states() == ["done"] * 3


@pytest.mark.parametrize("flag", ["--after", "--after-any"])
def test_a_step_that_waits_for_a_gpu_does_not_start_during_a_rerun(flag):
    (first,) = submit("-g0", "--wait", lines=[f"[ $GPUSELECT_ATTEMPT = 1 ] || {{ {gate('go')}; }}"])
    busy = holder("--only=0")
    (step,) = submit("--only=0", flag, first, lines=["test -e go"])
    until(lambda: status()["waiting"])
    output(cli("retry", first))
    assert (status()["waiting"], stored()[step].is_waiting) == ([], True)
    busy.finish()
    Path("go").touch()
    output(cli("wait", step))


def test_a_steps_hold_outlasts_the_failure_and_retry_of_what_it_waits_for():
    (first,) = submit("-g0", lines=[f"{gate('go')}; [ $GPUSELECT_ATTEMPT = 2 ]"])
    (step,) = submit("--after", first, lines=["true"])
    output(cli("update", step, "--hold"))
    Path("go").touch()
    assert cli("wait").returncode == 1
    assert "held job" in cli("retry", first).stderr
    until(lambda: states()[0] == "done" and not stored()[step].is_waiting)
    assert (jobs(step)[0]["held"], states()) == (True, ["done", "queued"])


def test_a_steps_retry_waits_for_a_rerun_that_began_while_it_ran():
    (first,) = submit("-g0", "--wait", lines=[f"[ $GPUSELECT_ATTEMPT = 1 ] || {{ {gate('go')}; }}"])
    (step,) = submit("--retries=1", "--after", first, lines=[f"{gate('fail')}; test -e go"])
    until(lambda: lines_of("started"))
    output(cli("retry", first))
    Path("fail").touch()
    until(lambda: stored()[step].is_waiting)
    Path("go").touch()
    output(cli("wait", step))


def test_a_long_chain_and_a_backlog_of_submissions_keep_their_order():
    first = holder()
    code = """
        import gpuselect
        job = None
        for n in range(24):
            gpuselect.submit("echo free >>started")
            job = gpuselect.submit(f"echo {n} >>started", after=job)
        gpuselect.submit("echo urgent >>started", priority=1)
    """
    output(python(code))
    first.finish()
    output(cli("wait"))
    started = lines_of("started")
    assert (started[0], started.count("free")) == ("urgent", 24)
    assert [each for each in started if each.isdigit()] == list(map(str, range(24)))
