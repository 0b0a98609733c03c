"""The queue's rules with real jobs. tests/scheduling/test_queue_rules.py has each rule's edges."""

import getpass
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.accounts import as_user, needs_root
from tests.support import HOLD, Job, cli, holder, mask_for, output, python_job, run, status, waiter

ALICE, BOB = 61001, 61002


@pytest.fixture
def shared_gpu(public, one_gpu, machine):
    machine(shutil.copy(one_gpu, public))


def job_of(uid, *request):
    return Job(*as_user(uid, "run", *request, "--", *HOLD))


def waiter_of(uid, *request):
    job = job_of(uid, *request)
    job.notice = job.says("waiting for")
    return job


def set_site(text):
    Path(os.environ["GPUSELECT_CONFIG"]).write_text(text)


@needs_root
def test_a_single_job_does_not_wait_behind_another_users_sweep(shared_gpu):
    running = job_of(ALICE)
    running.line()
    sweep, single = [waiter_of(ALICE), waiter_of(ALICE)], waiter_of(BOB)
    assert "place 1 in" in single.notice
    expected = [single, *sweep]
    shown = [(each["place"], each["pid"]) for each in status()["waiting"]]
    assert shown == [(place, job.pid) for place, job in enumerate(expected, 1)]
    for job in expected:
        running.finish()
        assert job.line() == "0"
        running = job


@needs_root
def test_another_users_dead_waiters_take_no_place(shared_gpu, public):
    holder()
    waiter_of(ALICE).kill()
    (record,) = public.glob("**/*.wait")
    for ticket in range(2, 40):
        copy = shutil.copy(record, record.with_name(f"{ticket}-{ticket:08x}.wait"))
        os.chown(copy, ALICE, ALICE)
    assert "place 1 in" in waiter_of(BOB).notice


@needs_root
def test_root_ends_anyones_reservation_and_withdraws_anyones_request(shared_gpu):
    output(run(*as_user(ALICE, "reserve", "--for=30d")))
    first, second = waiter_of(BOB), waiter_of(BOB)
    (reservation,), (request, _) = status()["claims"], status()["waiting"]
    for other_users in (
        ["release", request["id"]],
        ["reserve", "--for=1h", "--extend=" + reservation["id"]],
    ):
        refused = run(*as_user(ALICE + 2, *other_users))
        assert (refused.returncode, "only they can" in refused.stderr) == (2, True)
    output(cli("release", request["id"]))
    assert "withdrawn" in first.finish().stderr
    output(cli("release", reservation["id"]))
    assert second.line() == "0"
    past = json.loads(output(cli("history", "--json")))["claims"]
    assert (past[0]["id"], past[0]["user"]) == (reservation["id"], str(ALICE))


def test_priority_and_one_id_from_the_queue_to_history(one_gpu):
    job = holder()
    low, high = waiter(), waiter("--priority", "2")
    request_id = status()["waiting"][0]["id"]
    assert f"ID {request_id}" in high.notice
    job.finish()
    assert (high.line(), low.has_spoken()) == ("0", False)
    assert status()["claims"][0]["id"] == request_id
    high.finish()
    low.line()
    assert request_id in output(cli("history"))


def test_time_gives_an_estimate_and_backfill(machine):
    machine("polaris")
    holder("--time=1h")
    large = waiter("-g4")
    (claim,), (request,) = status()["claims"], status()["waiting"]
    assert "starts by" in large.notice
    assert claim["ends_by"] == pytest.approx(time.time() + 3600, abs=90)
    assert request["starts_by"] == pytest.approx(claim["ends_by"] + 30, abs=1)
    assert [mask_for(*each) for each in ([], ["--time=2h"], ["--time=10m"])] == [75, 75, "1"]
    # Nothing would end a Python claim at its time.
    python = python_job("import gpuselect; print(len(gpuselect.rank_gpus(time='10m')))")
    assert python.line() == "0"


def test_gpus_that_wait_for_a_server_are_lent_for_up_to_an_hour(machine):
    machine("polaris")
    server, large = holder("--memory=10G", "--label=server"), waiter("-g4")
    assert f"no end is known for the work of {getpass.getuser()} (pid {server.pid}," in large.notice
    assert [mask_for(*each) for each in ([], ["--time=61m"], ["--time=1h"])] == [75, 75, "1"]
    assert "--time 1h or less could start now" in cli("run", "--timeout=0", "true").stderr
    short = holder("--time=1h")
    server.finish()
    (request,), (claim,) = status()["waiting"], status()["claims"]
    assert request["starts_by"] == pytest.approx(claim["ends_by"] + 30, abs=1)
    assert mask_for("--time=1h") == 75
    short.finish()
    assert large.line() == "0,1,2,3"


def test_a_long_reservation_keeps_no_other_gpu_idle(machine):
    machine("polaris")
    output(cli("reserve", "--for=30d"))
    assert "starts by" not in waiter("-g4").notice
    assert (status()["waiting"][0]["held_back"], mask_for("-g3")) == ([], "1,2,3")


def test_limits_name_themselves_and_their_file(machine):
    machine("polaris")
    set_site('[limits]\ngpus_per_user = 2\ntime = "2h"\nreservation = "1h"\n')
    file = os.environ["GPUSELECT_CONFIG"]
    refusals = {
        "gpus_per_user": cli("pick", "-g3"),
        "time": cli("run", "--time=3h", "--", "true"),
        "reservation": cli("reserve", "--for=2h"),
    }
    for key, result in refusals.items():
        assert (result.returncode, f"limit {key} =" in result.stderr, file in result.stderr) == (
            69,
            True,
            True,
        )
    # A shell is never paused, so being preemptible does not free it of the limits.
    assert [cli("env", "--preemptible", each).returncode for each in ("-g3", "--time=3h")] == [
        69
    ] * 2
    first, third = holder("-g2"), waiter()
    assert f"gpus_per_user = 2 in {file}" in third.notice
    assert status()["claims"][0]["ends_by"] == pytest.approx(time.time() + 7200, abs=90)
    first.finish()
    assert third.line() == "0"


def test_a_pools_owner_gets_one_more_while_someone_waits_for_all(machine):
    machine("polaris")
    owner = python_job("""
        import gpuselect
        with gpuselect.GpuThreadPool(1):
            input("pool\\n")
            with gpuselect.claim_best_gpu(): print("one more")
    """)
    owner.line()
    everything = waiter("-g4")
    owner.tell()
    assert (owner.line(), everything.line()) == ("one more", "0,1,2,3")


def test_a_circle_of_waits_is_named_to_both(machine):
    machine("polaris")
    code = """
        import gpuselect
        with gpuselect.GpuThreadPool(2):
            input("pool\\n")
            gpuselect.claim_best_gpu().acquire()
    """
    jobs = [python_job(code), python_job(code)]
    assert [job.line() for job in jobs] == ["pool", "pool"]
    for job in jobs:
        job.tell()
    for job, other in zip(jobs, jobs[::-1], strict=True):
        assert f"(pid {other.pid}) each hold" in job.says("this process and")


def test_prefer(machine):
    machine("dgx-a100")
    holder("--only=7")
    assert [mask_for("--prefer=7,6,5", *count) for count in ([], ["-g2"])] == ["6", "6,5"]
