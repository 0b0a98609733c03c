"""Jobs that are ended and queued again, at their time limit or to make room."""

import os
import shlex
from pathlib import Path

import pytest

from tests.pausing.helpers import PROGRAM, start
from tests.standin import MIB, Card
from tests.supervisor.helpers import SAVER, site
from tests.support import Job, cli, holder, output, status, wait_for_exit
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

# It saves on SIGTERM, until its fourth attempt succeeds at once.
SAVING = f"test $GPUSELECT_ATTEMPT = 4 || {SAVER} | tee -a checkpoint"


def test_it_saves_at_its_time_limit_and_uses_no_retries(one_gpu):
    (job_id,) = submit("--requeue", "--time=1h", lines=[SAVING])
    for attempt in (1, 2, 3):
        until(lambda: len(lines_of("pids")) == attempt)  # noqa: B023
        output(cli("update", job_id, "--time=0.01s", "--hold"))
        until(lambda: jobs()[0]["held"])
        output(cli("update", job_id, "--time=1h", "--no-hold"))
    output(cli("wait"))
    assert (lines_of("checkpoint"), stored()[job_id].failures) == (["saved"] * 3, 0)
    assert output(cli("logs", job_id)).count("it is then queued again") == 3


def test_the_sites_limit_requeues_it_too_and_a_failure_does_not(one_gpu):
    site('time = "0.5s"')
    submit("--requeue", lines=["test $GPUSELECT_ATTEMPT = 2 && exit 3; sleep 99"])
    cli("wait")
    assert [(job["state"], job["attempts"], job["exit_status"]) for job in jobs()] == [
        ("failed", 2, 3)
    ]


def test_a_job_that_cannot_be_paused_is_ended_for_each_ordinary_request(driver):
    driver([Card()], version="565.57.01")
    result = cli("submit", "--requeue", "--preemptible", "-f", "-", input=f"{SAVING}\n{gate('go')}")
    assert "cannot be paused" not in result.stderr
    for attempt in (1, 2, 3):
        until(lambda: len(lines_of("pids")) == attempt)  # noqa: B023
        assert status()["claims"][0]["preemptible"]
        ordinary = holder("--label=urgent")
        assert lines_of("checkpoint") == ["saved"] * attempt
        until(lambda: states() == ["queued"] * 2)
        ordinary.finish()
    until(lambda: lines_of("started"))
    assert states() == ["done", "running"]
    assert "urgent), so it gets SIGTERM" in output(cli("logs", jobs()[0]["id"]))


@pytest.mark.parametrize(("processes", "state"), [(1, "paused"), (2, "queued")])
def test_it_is_ended_only_if_it_cannot_be_paused(driver, processes, state):
    driver([Card(total=3000 * MIB)], live=True)
    os.mkfifo("input")
    program = f"{shlex.join(map(str, PROGRAM))} {1.5 / processes} <>input"
    submit("--preemptible", "--requeue", lines=[f"{program} & " * processes + "wait"])
    until(lambda: len(lines_of(jobs()[0]["log"])) == processes)
    start()
    until(lambda: jobs()[0]["state"] == state)
    assert jobs()[0]["attempts"] == 1


SLOW_SAVER = f"trap '{gate('saved')}; exit 0' TERM; echo $$ >>pids; while :; do sleep 0.02; done"


@pytest.fixture
def saving(one_gpu):
    """The ID of a job that has had its SIGTERM, and goes on until the file `saved` exists."""
    (job_id,) = submit("--requeue", "--time=1h", lines=[SLOW_SAVER])
    until(lambda: lines_of("pids"))
    output(cli("update", job_id, "--time=0.01s", "--hold"))
    until(lambda: lines_of("started"))
    return job_id


def test_a_job_that_saved_while_nobody_watched_is_not_taken_for_done(saving):
    kill(*dispatchers(), stored()[saving].attempt.supervisor.pid)
    Path("saved").touch()
    wait_for_exit(int(lines_of("pids")[0]))
    until(lambda: jobs()[0]["state"] != "running")
    assert states() == ["queued"]


def test_a_job_that_is_cancelled_while_it_saves_stays_cancelled(saving):
    cancelling = Job("gpuselect", "cancel", saving)
    until(lambda: stored()[saving].is_being_cancelled)
    Path("saved").touch()
    output(cancelling.finish())
    assert states() == ["cancelled"]
