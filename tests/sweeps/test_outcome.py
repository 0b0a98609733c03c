"""`done` means that all of a job has run to its end, and has succeeded."""

import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

import gpuselect
from gpuselect._base import proc
from tests.standin import Card
from tests.supervisor.helpers import SAVER, site, use
from tests.support import GIB, Job, cli, mask_for, output, status, wait_for_exit
from tests.sweeps.helpers import (
    UNTIL_GO,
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

# Unlike a shell, it closes the claim's files in its child.
LAUNCHER = [
    sys.executable,
    "-Sc",
    "import subprocess as s, sys; print(s.Popen(sys.argv[1:]).pid, file=open('pids', 'w'))",
]


@pytest.fixture(autouse=True)
def gpus(driver):
    return driver([Card()])


def saver_pid():
    return int(until(lambda: lines_of("pids"))[0])


def test_a_job_that_is_cancelled_through_the_claim_around_it():
    script = f"gpuselect submit -- {SAVER}; read _"
    job_id = Job("gpuselect", "run", "--", "sh", "-c", script).line()
    saver_pid()
    (outer,) = (each["id"] for each in status()["claims"] if each["id"] != job_id)
    output(cli("cancel", outer))
    assert cli("wait").returncode == 1
    (job,) = jobs()
    assert (job["state"], job["exit_status"], outer in job["error"]) == ("cancelled", 0, True)


def in_python_claim():
    saver = shlex.split(SAVER)[-1]
    code = f"import gpuselect, runpy; gpuselect.claim_best_gpu(time=1)(runpy.run_path)({saver!r})"
    return shlex.join([sys.executable, "-c", code])


@pytest.mark.parametrize(
    "line",
    [
        f"gpuselect run --time=1s -- {SAVER}; true",
        pytest.param(f"gpuselect mpirun --time=1s -n 1 {SAVER}", marks=pytest.mark.exhaustive),
        pytest.param(in_python_claim(), marks=pytest.mark.exhaustive),
    ],
    ids=["run", "mpirun", "python"],
)
def test_a_job_of_which_a_part_has_run_out_of_time_has_failed(line):
    site('overdue = "end"')
    submit(lines=[line])
    assert "time limit" in cli("wait").stderr
    assert [(job["state"], job["exit_status"]) for job in jobs()] == [("failed", 0)]


def test_the_end_of_a_job_that_it_submitted_is_not_a_jobs_own():
    submit("--wait", lines=[f"gpuselect submit --wait --time=0.5s -- {SAVER} || true"])
    assert states() == ["done", "failed"]


@pytest.mark.exhaustive
def test_the_mark_waits_for_a_supervisor_that_was_killed(tmp_path):
    (job_id,) = submit(lines=[f"gpuselect run --time=2s -- {SAVER}"])
    pid, attempt = saver_pid(), stored()[job_id].attempt
    kill(*dispatchers(), attempt.supervisor.pid)
    wait_for_exit(pid), wait_for_exit(attempt.shell.pid)
    # Another claim clears away what has ended, and restarts no dispatcher.
    output(cli("run", "--", "true", GPUSELECT_JOBS_DIR=tmp_path / "other"))
    assert (cli("wait").returncode, states()) == (1, ["failed"])


def test_a_handle_never_returns_0_for_a_job_that_was_ended(one_gpu):
    job = gpuselect.submit(shlex.split(SAVER))
    saver_pid()
    job.cancel()
    assert (job.wait(), job.exit_status) == (1, 0)


@pytest.mark.parametrize(("exit_status", "state"), [(0, "done"), (3, "failed")])
def test_a_launchers_trainer_is_waited_for_and_judged(gpus, exit_status, state):
    (job_id,) = submit("--", *LAUNCHER, "sh", "-c", f"{UNTIL_GO}; exit {exit_status}")
    use(gpus, saver_pid(), 20 * GIB)
    until(lambda: "running (leftovers)" in output(cli("jobs")) and stored()[job_id].attempt.peak)
    assert mask_for("--memory=1G") == 75
    Path("go").touch()
    cli("wait")
    assert [(job["state"], job["exit_status"]) for job in jobs()] == [(state, exit_status)]


@pytest.mark.parametrize("count", [0, 1])
def test_a_retry_never_overlaps_the_child_of_the_attempt_before(count):
    first = f"{shlex.join(LAUNCHER)} sleep 600; exit 3"
    line = f'[ -e pids ] || {{ {first}; }}; [ ! -s "/proc/$(cat pids)/exe" ]'
    submit(f"-g{count}", "--retries=1", "--wait", lines=[line])
    assert jobs()[0]["attempts"] == 2


@pytest.mark.parametrize("by", ["cancel", "time"])
def test_the_child_of_a_job_without_gpus_is_in_reach(by):
    (job_id,) = submit("-g0", "--", "sh", "-c", f"{SAVER} >checkpoint &")
    saver_pid()
    output(cli("cancel", job_id) if by == "cancel" else cli("update", job_id, "--time=0.1s"))
    cli("wait")
    assert (states(), lines_of("checkpoint")) == (
        ["cancelled" if by == "cancel" else "failed"],
        ["saved"],
    )


@pytest.mark.exhaustive
def test_a_limit_holds_when_the_supervisor_dies_in_the_grace():
    line = "trap 'echo >>signals; [ $(wc -l <signals) = 1 ] || exit 0' TERM; echo $$ >pids"
    (job_id,) = submit("-g0", "--time=1s", "--", "sh", "-c", f"{line}; while :; do sleep 0.1; done")
    until(lambda: lines_of("signals"))
    kill(stored()[job_id].attempt.supervisor.pid)
    assert "its time was up" in cli("wait").stderr


def test_a_limit_holds_on_a_kernel_without_pidfd(tmp_path):
    refuse = "def refuse(pid): raise OSError(38, 'no pidfd')"
    text = f"from gpuselect._base import proc\n{refuse}\nproc.open_pidfd = refuse"
    (tmp_path / "sitecustomize.py").write_text(text)
    submit("-g0", "--time=0.5s", "--", "sleep", "600", PYTHONPATH=tmp_path)
    assert "its time was up" in cli("wait").stderr


def test_cancel_frees_the_gpu_of_a_job_whose_group_was_stopped():
    (job_id,) = submit(lines=[f"{SAVER} >checkpoint"])
    os.killpg(os.getpgid(pid := saver_pid()), signal.SIGSTOP)
    until(lambda: proc.is_stopped(proc.find(pid)))
    output(cli("cancel", job_id))
    assert (states(), lines_of("checkpoint"), mask_for()) == (["cancelled"], ["saved"], "0")


def test_a_bad_gpu_takes_neither_the_list_nor_the_retries(driver):
    driver([Card(), Card()])
    line = f"[ $CUDA_VISIBLE_DEVICES = 1 ]; {UNTIL_GO}"
    submit("--retries=1", lines=[line] * 7)
    until(lambda: "GPU 0 is set aside" in cli("jobs").stderr)
    Path("go").touch()
    output(cli("wait"))
    # A fourth job may have started there before the third's end was recorded.
    assert sorted(job["attempts"] for job in jobs()) in ([1] * 4 + [2] * 3, [1] * 3 + [2] * 4)


def test_jobs_that_run_one_at_a_time_move_on_from_a_bad_gpu(driver):
    driver([Card(), Card()])
    submit("--jobs=1", lines=["[ $CUDA_VISIBLE_DEVICES = 1 ]"] * 6)
    assert "GPU 0 is set aside" in cli("wait").stderr
    assert states() == ["failed"] * 3 + ["done"] * 3


def test_a_list_that_fails_on_every_gpu_ends(driver):
    driver([Card(), Card()])
    submit("--retries=2", lines=["false"] * 8)
    assert cli("wait").returncode == 1
    assert {(job["state"], job["attempts"]) for job in jobs()} == {("failed", 3)}


@pytest.mark.exhaustive
def test_a_trainer_that_crashes_on_its_way_to_the_gpu_fails_the_job():
    submit("--", *LAUNCHER, "sh", "-c", "sleep 3; exit 3")
    assert (cli("wait").returncode, jobs()[0]["exit_status"]) == (1, 3)


def test_one_leftovers_failure_does_not_cut_another_short(gpus):
    script = f"({UNTIL_GO}; exit 3) & echo $! >pids; ({gate('later')}; touch finished) &"
    (job_id,) = submit("--", "sh", "-c", script)
    use(gpus, pid := saver_pid(), 20 * GIB)
    until(lambda: stored()[job_id].attempt.peak and "leftovers" in output(cli("jobs")))
    Path("go").touch()
    until(lambda: proc.stat(pid) is None)
    Path("later").touch()
    assert (cli("wait").returncode, Path("finished").exists()) == (1, True)


@pytest.mark.exhaustive
def test_the_log_names_the_leftover_that_keeps_a_job_going():
    (job_id,) = submit("--", "sh", "-c", "sleep 600 & echo $! >pids")
    pid, log = saver_pid(), jobs(job_id)[0]["log"]
    notice = f"the command is done, but the job goes on while sleep (pid {pid}) runs"
    until(lambda: notice in Path(log).read_text())
    assert states() == ["running"]
    os.kill(pid, signal.SIGKILL)
    cli("wait")
    assert Path(log).read_text().count(notice) == 1
