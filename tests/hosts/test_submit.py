import os
from pathlib import Path

import pytest

from tests.samples import run_sample, samples
from tests.standin import Card, mps
from tests.supervisor.helpers import LINE
from tests.support import Job, cli, holder, output, python, run, status
from tests.sweeps.helpers import (
    UNTIL_GO,
    dispatchers,
    gate,
    jobs,
    lines_of,
    states,
    stored,
    submit,
    until,
)


def test_a_list_goes_to_whichever_host_has_room_and_takes_turns_there(lab):
    a, b = lab.add("a"), lab.add("b", 2)
    rival = holder(**a.environment)
    lines = [f"echo $LAB_HOST $CUDA_VISIBLE_DEVICES $GPUSELECT_JOB; {UNTIL_GO}"] * 4
    ids = submit("--hosts=a,b", "--label=lr", lines=lines)
    until(lambda: states() == ["running"] * 2 + ["queued"] * 2)
    assert until(lambda: status(**a.environment)["waiting"])[0]["label"] == "lr"
    rival.finish()
    until(lambda: states().count("running") == 3)
    assert [job["host"] for job in jobs()] == ["b", "b", "a", None]
    assert "a:0" in output(cli("jobs"))
    Path("go").touch()
    output(cli("wait"))
    said = [output(cli("logs", each)).split() for each in ids[:3]]
    assert said == [["b", "0", ids[0]], ["b", "1", ids[1]], ["a", "0", ids[2]]]
    until(lambda: not dispatchers() and not [*a.processes(), *b.processes()])
    assert not list(lab.folder.glob("*/jobs/*/from-other-hosts/*/journal.jsonl"))


def test_retries_steps_logs_and_failures_work_as_for_a_local_list(lab):
    lab.add("a")
    first = submit("-g0", "--", "sh", "-c", UNTIL_GO)
    lines = [
        "echo $GPUSELECT_ATTEMPT; test $GPUSELECT_ATTEMPT = 2",
        "test -e mended || { echo 'Error: no data'; exit 3; }",
    ]
    flaky, broken = submit("--hosts=a", "--retries=1", "--after", *first, lines=lines)
    (last,) = submit("-g0", f"--after={flaky},{broken}", "--", "true")
    follower = Job("gpuselect", "logs", "-f", flaky)
    assert states()[1:] == ["queued"] * 3
    Path("go").touch()
    assert "Error: no data" in cli("wait").stderr
    assert output(follower.finish()).splitlines() == ["1", "gpuselect: attempt 2 begins on a", "2"]
    ends = [
        (job["state"], job["exit_status"], job["attempts"]) for job in jobs(flaky, broken, last)
    ]
    assert ends == [("done", 0, 2), ("failed", 3, 2), ("cancelled", None, 0)]
    Path("mended").touch()
    output(cli("retry", "--failed"))
    output(cli("wait", broken, last))


def test_cancel_and_a_time_limit_let_the_job_save_its_work(lab):
    a = lab.add("a")
    (job_id,) = submit("--hosts=a", lines=[LINE])
    until(lambda: lines_of("pids"))
    output(cli("cancel", job_id, "--reason=wrong data"))
    assert (states(), lines_of("checkpoint")) == (["cancelled"], ["saved"])
    assert (status(**a.environment)["claims"], "wrong data" in cli("logs", job_id).stdout) == (
        [],
        True,
    )
    line = f"test $GPUSELECT_ATTEMPT = 2 || {LINE}"
    (job_id,) = submit("--hosts=a", "--time=1s", "--requeue", "--wait", lines=[line])
    assert (stored()[job_id].attempts, "time limit of 1s" in cli("logs", job_id).stdout) == (
        2,
        True,
    )


def test_the_environment_travels_without_this_machines_mask_claim_or_agent(lab, driver):
    a = lab.add("a")
    driver([Card(), Card()])
    odd = "a 'b' $(c)\n" + os.fsdecode(b"\xff")
    claim = ["gpuselect", "run", "--only=1", "--memory=1G", "--"]
    command = [
        "gpuselect",
        "submit",
        "--hosts=a",
        "--wait",
        "--",
        "sh",
        "-c",
        'env -0 >env; printf %s "$1" >word',
        "-",
        odd,
    ]
    # The stand-in's own variables would travel too.
    unset = [f"-u{name}" for name in a.driver.environment]
    output(run(*claim, "env", *unset, *command, ODD=odd, SSH_AUTH_SOCK="/none"))
    seen = dict(
        each.split("=", 1) for each in os.fsdecode(Path("env").read_bytes()).split("\0")[:-1]
    )
    assert (seen["ODD"], os.fsdecode(Path("word").read_bytes())) == (odd, odd)
    assert (seen["CUDA_VISIBLE_DEVICES"], seen["GPUSELECT_DIR"]) == ("0", f"{a.home}/claims")
    assert [name for name in seen if "SSH_" in name or "FRACTION" in name or "ALLOC" in name] == []


@pytest.mark.parametrize(
    "flag", ["--memory=auto", "-g0", "--reservation=1234abcd", "--machine=dgx-a100"]
)
def test_a_flag_that_cannot_work_across_hosts_is_refused(lab, flag):
    refused = cli("submit", "--hosts=a", flag, "--", "true")
    assert (refused.returncode, states()) == (2, [])


def test_a_missing_folder_is_refused_at_once_with_the_hosts_name(lab, tmp_path, as_root):
    lab.add("a")
    (work := tmp_path / "shared" / "work").mkdir(parents=True)
    lab.add("b").start_hiding(work.parent)
    refused = cli("submit", "--hosts=a,b", "--", "true", cwd=work)
    assert (refused.returncode, f"b: {work} is missing" in refused.stderr, states()) == (
        2,
        True,
        [],
    )


def test_requests_that_no_host_can_meet_or_that_wait_too_long(lab):
    a = lab.add("a")
    assert cli("submit", "--hosts=a,down", "-g2", "--", "true").returncode == 69
    holder(**a.environment)
    late = cli("submit", "--hosts=a,down", "--timeout=0", "--wait", "--", "true")
    assert ("down is not used for now" in late.stderr, jobs()[0]["exit_status"]) == (True, 75)
    # The job is refused here first, and the host hears of it a moment later.
    until(lambda: not status(**a.environment)["waiting"])


def test_from_python_with_an_update_and_a_large_log(lab):
    lab.add("a", 2)
    code = """
        import gpuselect
        lines = ["head -c 9000000 /dev/zero", ["printenv", "GPUSELECT_MEMORY_FRACTION"]]
        gate = gpuselect.submit("until [ -e go ]; do sleep 0.05; done", gpus=0)
        print(*(job.id for job in gpuselect.submit_all(lines, hosts=["a"], after=gate)))
    """
    large, shared = output(python(code)).split()
    output(cli("update", shared, "--memory=25%"))
    assert cli("update", shared, "--memory=auto").returncode == 2
    Path("go").touch()
    output(cli("wait"))
    assert os.path.getsize(jobs(large)[0]["log"]) == 9_000_000
    assert float(output(cli("logs", shared))) == pytest.approx(0.25, abs=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("language", "code"), samples(needing="hosts"))
def test_a_sample_of_the_manual_runs(lab, tmp_path, language, code):
    lab.add("a", 2), lab.add("b")
    output(run_sample(language, code, tmp_path))


def test_a_list_that_is_cancelled_on_its_only_host_does_not_come_back(lab):
    a = lab.add("a")
    submit("--hosts=a", "--retries=1", lines=[gate("one")] * 2)
    until(lambda: lines_of("started") and status(**a.environment)["waiting"])
    cli("cancel", "--all", "--reason=mine now", **a.environment)
    assert "mine now" in cli("wait").stderr
    assert (states(), lines_of("started")) == (["cancelled", "failed"], ["one"])


def test_the_jobs_of_a_list_share_an_mps_server_on_their_host(lab, tmp_path, monkeypatch):
    mps.install(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    host = lab.add("a")
    line = f"echo $CUDA_MPS_PIPE_DIRECTORY >>pipes; {UNTIL_GO}"
    submit("--hosts=a", "--mps", "--memory=1G", lines=[line] * 2)
    until(lambda: len(lines_of("pipes")) == 2)
    (pipes,) = set(lines_of("pipes"))
    assert Path(pipes, "control").exists()
    assert [claim["mps"] for claim in status(**host.environment)["claims"]] == [True, True]
    Path("go").touch()
    output(cli("wait"))
    until(lambda: not Path(pipes).exists())
