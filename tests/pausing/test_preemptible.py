"""Jobs that give way by themselves."""

import json
import os
import shutil
import signal

import pytest

from tests.accounts import as_user, needs_root
from tests.pausing.helpers import claim_of, id_of, is_stopped, start, steps, works
from tests.standin import Card
from tests.support import (
    GIB,
    HOLD,
    Job,
    cli,
    holder,
    mask_for,
    output,
    python_job,
    request_job,
    run,
    status,
    until,
    wait_for_exit,
    waiter,
)


def keeper_of(job, claims_dir):
    note = json.loads((claims_dir / f"{id_of(job)}.pause").read_text())
    return note["keeper"][0]


def test_it_gives_way_and_resumes_ahead_of_preemptible_jobs_that_have_not_started(gpu):
    job = start("--preemptible", program=(1.25, "polling"))
    later = waiter("--preemptible")
    assert steps(gpu) == []
    ordinary = start()
    assert f"(pid {job.pid})" in ordinary.says("has to be paused first")
    assert f"(pid {ordinary.pid})" in job.says("is paused")
    assert "paused, 1.2 in host memory" in output(cli("status"))
    ordinary.finish()
    job.says("has resumed")
    assert works(job)
    assert not later.has_spoken()


def test_a_series_of_short_jobs_costs_one_pause(gpu):
    job = start("--preemptible")
    series = python_job("""
        import gpuselect, time
        for _ in range(4):
            with gpuselect.claim_best_gpu():
                time.sleep(0.05)
            time.sleep(0.05)
    """)
    output(series.finish())
    job.says("has resumed")
    assert steps(gpu) == ["Checkpoint", "Restore"]


def test_the_job_with_the_least_memory_is_the_one_that_is_paused(driver):
    driver([Card(), Card()], live=True)
    large, small = start("--preemptible"), start("--preemptible", program=[0.5])
    assert holder().mask == "1"
    assert is_stopped(small.pid)
    assert not is_stopped(large.pid)


def test_the_gpu_is_not_given_away_before_its_memory_is_free(gpu):
    start("--preemptible")
    gpu.stalled = "cuCheckpointProcessCheckpoint"
    gpu.save()
    ordinary = request_job()
    until(lambda: steps(gpu))
    assert len(status()["waiting"]) == 1
    assert not ordinary.has_spoken()
    gpu.stalled = None
    gpu.save()
    assert ordinary.line() == "0"


def test_a_job_with_managed_memory_becomes_an_ordinary_claim(gpu):
    job = start("--preemptible", program=(1, "managed"))
    ordinary = waiter()
    assert "managed memory" in job.says("cannot be paused")
    ordinary.says("held by")
    assert "managed memory" in output(cli("status"))
    assert not claim_of(job)["preemptible"]
    assert works(job)


@pytest.mark.parametrize(
    ("command", "card", "obstacle"),
    [
        (["run"], Card(slices=[Card(total=20 * GIB)]), "a MIG slice"),
        (["submit", "--wait"], Card(mps_clients=[(1, 2**20)]), "shared through MPS"),
    ],
)
def test_mig_and_mps_are_refused_at_the_start(driver, command, card, obstacle):
    driver([card])
    result = run("gpuselect", *command, "--preemptible", "--", "true")
    assert result.returncode == 0
    assert f"cannot be paused: GPU 0{':0' if card.slices else ''} is {obstacle}" in result.stderr


def test_a_shell_is_refused_at_the_start(one_gpu):
    result = cli("env", "--preemptible", "--pid", Job("cat").pid)
    assert "cannot be paused" in result.stderr
    assert not status()["claims"][0]["preemptible"]


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_paused_job_stays_stopped_but_can_be_killed(one_gpu, by_hand):
    if by_hand:
        job = holder()
        output(cli("pause", id_of(job)))
    else:
        job = holder("--preemptible")
        holder()
    job.signal(signal.SIGCONT)
    until(lambda: is_stopped(job.pid))
    job.signal(signal.SIGTERM)
    assert job.finish().returncode == -signal.SIGTERM
    assert status()["waiting"] == []


def test_a_job_that_is_paused_by_hand_no_longer_resumes_by_itself(one_gpu):
    job = holder("--preemptible")
    ordinary = holder()
    claim_id = id_of(job)
    output(cli("pause", claim_id))
    ordinary.finish()
    assert mask_for("--preemptible") == "0"
    output(cli("resume", claim_id))
    assert holder().mask == "0"
    assert is_stopped(job.pid)


def test_a_stopped_keeper_is_named_and_resume_replaces_a_killed_one(gpu, claims_dir):
    job = start("--preemptible")
    keeper = keeper_of(job, claims_dir)
    os.kill(keeper, signal.SIGSTOP)
    ordinary = waiter()
    os.kill(keeper, signal.SIGCONT)
    assert "held by" in ordinary.notice
    assert f"kill -CONT {keeper}" in ordinary.notice
    job.says("is paused")
    os.kill(keeper, signal.SIGKILL)
    wait_for_exit(keeper)
    ordinary.finish()
    claim_id = id_of(job)
    assert f"gpuselect resume {claim_id}" in output(cli("status"))
    output(cli("resume", claim_id))
    assert works(job)
    assert holder().mask == "0"


def test_python_code_can_be_preemptible_for_the_length_of_a_block(gpu):
    job = python_job("""
        import gpuselect
        from tests.pausing.program import driver, take
        with gpuselect.claim_best_gpu(preemptible=True):
            take(1)
            print()
            input()
            print(driver.cuCtxSynchronize()[0].name)
        print("released")
        input()
    """)
    job.line()
    holder().finish()
    job.tell()
    assert [job.line(), job.line()] == ["CUDA_SUCCESS", "released"]
    assert mask_for() == "0"
    assert steps(gpu) == ["Checkpoint", "Restore"]


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_a_preemptible_job_stays_stopped_in_a_tmux_window(gpu, public):
    tmux = ["tmux", "-f", os.devnull, "-S", public / "socket"]
    try:
        # This session keeps the server alive between the other two.
        output(run(*tmux, "new", "-d", "cat"))
        output(run(*tmux, "new", "-d", "gpuselect", "run", "--preemptible", "--", "cat"))
        until(lambda: status()["claims"])
        (claim,) = status()["claims"]
        ordinary = holder()
        assert is_stopped(claim["pid"])
        first_processes = output(run(*tmux, "list-panes", "-a", "-F", "#{pane_pid}")).split()
        assert str(claim["pid"]) not in first_processes
        ordinary.finish()
        output(cli("cancel", claim["id"]))
        output(run(*tmux, "new", "-d", "gpuselect", "run", "--", "cat"))
        until(lambda: status()["claims"])
        assert "tmux does not let" in cli("pause", status()["claims"][0]["id"]).stderr
    finally:
        run(*tmux, "kill-server")


@needs_root
def test_each_job_is_paused_by_its_own_user_for_anyone(public, machine):
    description = public / "one-gpu.json"
    description.write_text('{"gpus": [{"uuid": "GPU-1", "memory_total": "24G"}]}')
    machine(description)
    job = Job(*as_user(61001, "run", "--preemptible", "--", *HOLD))
    job.line()
    visitor = Job(*as_user(61002, "run", "--", *HOLD))
    assert visitor.line() == "0"
    assert is_stopped(job.pid)
    visitor.finish()
    job.says("has resumed")
    output(job.finish())


def check_that_it_gives_way(borrower, server, lender, mask):
    server.finish()
    assert lender.line() == mask
    borrower.says("is paused")
    lender.finish()
    borrower.says("has resumed")
    assert works(borrower)


def test_it_borrows_a_gpu_that_is_held_back_and_gives_way_when_the_server_ends(driver):
    driver([Card(total=3 * GIB), Card(total=3 * GIB)], live=True)
    server, large = holder(), waiter("-g2")
    check_that_it_gives_way(start("--preemptible"), server, large, "0,1")


def test_a_share_borrows_room_beside_the_server_itself(gpu):
    server, whole = holder("--memory=256M"), waiter()
    assert (mask_for("--memory=256M"), mask_for("--memory=256M", "--time=1h")) == (75, "0")
    check_that_it_gives_way(start("--preemptible", "--memory=1500M"), server, whole, "0")
