"""Pausing, together with submitted jobs, time limits and history."""

import json
import time

import pytest

from tests.pausing.helpers import PROGRAM, claim_of, steps, until
from tests.support import GIB, cli, holder, output, status
from tests.sweeps.helpers import jobs, states, submit


@pytest.fixture
def submitted(gpu):
    """The ID of a preemptible job that holds GPU memory."""
    (job_id,) = submit("--preemptible", "--", *PROGRAM, 1.25, "endless")
    until(lambda: any(claim["memory_used"] for claim in status()["claims"]))
    yield job_id
    cli("cancel", "--all")


def test_a_submitted_job_gives_way_and_can_be_cancelled_while_it_is_paused(submitted):
    holder()
    assert [job["state"] for job in jobs()] == ["paused"]
    output(cli("cancel", submitted))
    assert states() == ["cancelled"]
    assert len(status()["claims"]) == 1
    until(lambda: not status()["waiting"])


def test_a_submitted_job_is_run_again_after_a_failed_restore(gpu, submitted):
    ordinary = holder()
    gpu.stalled = "cuCheckpointProcessRestore"
    gpu.save()
    ordinary.finish()
    until(lambda: "Restore" in steps(gpu))
    gpu.stalled, gpu.cards[0].used = None, GIB
    gpu.save()
    until(lambda: "can never go on" in cli("logs", submitted).stdout)
    gpu.cards[0].used = 0
    gpu.save()
    until(lambda: [(job["state"], job["attempts"]) for job in jobs()] == [("running", 2)])
    until(lambda: status()["claims"][0]["preemptible"])
    assert holder().mask == "0"


def test_paused_time_counts_towards_neither_the_limit_nor_usage(one_gpu):
    job = holder("--time=1h")
    claim = claim_of(job)
    output(cli("pause", claim["id"]))
    began = time.time()
    assert claim_of(job)["state"] == "paused"
    paused = time.time() - began
    output(cli("resume", claim["id"]))
    assert claim_of(job)["ends_by"] > claim["ends_by"] + paused
    job.finish()
    lasted = time.time() - claim["started"]
    (user,) = json.loads(output(cli("history", "--json")))["users"]
    assert user["gpu_seconds"] < lasted - paused
