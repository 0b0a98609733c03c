"""Submitted jobs that are preemptible."""

import os
import shlex
from pathlib import Path

import pytest

from tests.pausing.helpers import PROGRAM, start, steps
from tests.standin import GIB, MIB, Card
from tests.support import Job, cli, output, status
from tests.sweeps.helpers import UNTIL_GO, jobs, lines_of, states, stored, submit, until


@pytest.fixture
def paused(driver):
    """The stand-in GPU, a submitted job's ID, and the ordinary job that has pushed it out."""
    gpu = driver([Card(total=2560 * MIB)], live=True)
    os.mkfifo("input")
    (job_id,) = submit(
        "--preemptible",
        "--min-free=1.5G",
        lines=[f"exec {shlex.join(map(str, PROGRAM))} 1.25 <>input"],
    )
    until(lambda: lines_of(jobs()[0]["log"]))
    ordinary = start()
    assert jobs()[0]["state"] == "paused"
    return gpu, job_id, ordinary


def test_it_resumes_by_itself(paused):
    _, _, ordinary = paused
    ordinary.finish()
    until(lambda: jobs()[0]["state"] == "running")
    Path("input").write_text("\n")
    until(lambda: "0" in lines_of(jobs()[0]["log"]))
    assert jobs()[0]["attempts"] == 1


def test_wait_calls_it_paused_and_goes_on_waiting(paused):
    waiting = Job("gpuselect", "wait")
    assert waiting.says("done").endswith("0 done, 0 failed, 1 paused")
    output(cli("cancel", paused[1]))
    assert waiting.finish().returncode == 1


@pytest.mark.parametrize("priority", [0, 5])
def test_resuming_goes_before_the_later_jobs_of_its_sweep(driver, priority):
    driver([Card()], live=True)
    lines = [f"echo >>started; {UNTIL_GO.replace('go', name)}" for name in ("end", "go", *"abc")]
    first, *_ = submit(f"--priority={priority}", lines=lines)
    until(lambda: lines_of("started"))
    output(cli("pause", first))
    until(lambda: len(lines_of("started")) == 2)
    resuming = Job("gpuselect", "resume", first)
    resuming.says("place 1 in the queue")
    Path("go").touch()
    output(resuming.finish())
    assert states() == ["running", "done", "queued", "queued", "queued"]


def test_it_can_be_cancelled_while_paused(paused):
    _, job_id, ordinary = paused
    output(cli("cancel", job_id))
    assert states() == ["cancelled"]
    until(lambda: not status()["waiting"])
    assert [claim["pid"] for claim in status()["claims"]] == [ordinary.pid]


def test_it_is_run_again_if_another_program_takes_its_room_during_the_restore(paused):
    gpu, job_id, ordinary = paused
    gpu.stalled = "cuCheckpointProcessRestore"
    gpu.save()
    ordinary.finish()
    until(lambda: "Restore" in steps(gpu))
    gpu.stalled, gpu.cards[0].used = None, GIB
    gpu.save()
    until(lambda: "will be run again" in Path(jobs()[0]["log"]).read_text())
    gpu.cards[0].used = 0
    gpu.save()
    until(lambda: stored()[job_id].attempts == 2)
    assert (states(), stored()[job_id].failures) == (["running"], 0)
