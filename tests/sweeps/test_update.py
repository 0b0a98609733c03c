"""`update` and `cancel --queued`."""

import errno
import os
from pathlib import Path

import pytest

from gpuselect._base.config import jobs_path
from gpuselect._sweeps import updating
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.selection import find_jobs
from tests.supervisor.helpers import LINE, site
from tests.support import GIB, Job, cli, holder, output, status, waiter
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


def noting(*names):
    return [f"echo {name} >>started" for name in names]


def update(*arguments):
    return output(cli("update", *arguments))


def time_limit():
    (claim,) = status()["claims"]
    return round(claim["ends_by"] - claim["started"])


def test_priority_reorders_jobs_within_a_sweep_and_among_sweeps():
    busy = holder()
    a, _, c = submit(lines=noting(*"abc"))
    (d,) = submit(lines=noting("d"))
    update(c, "--priority=5")
    update(d, "--priority=2")
    update(a, "--priority=-1")
    busy.finish()
    output(cli("wait"))
    assert lines_of("started") == list("cdba")


def test_a_held_job_stays_queued_and_keeps_its_place():
    busy = holder()
    a, b = submit(lines=noting(*"ab"))
    (c,) = submit(lines=noting("c"))
    update(a, b, "--hold")
    assert [(job["state"], job["held"]) for job in jobs(a, c)] == [
        ("queued", True),
        ("queued", False),
    ]
    assert [each["id"] for each in status()["waiting"]] == [c]
    kill(*dispatchers())
    update(b, "--no-hold")
    busy.finish()
    output(cli("wait", b, c))
    waiting = Job("gpuselect", "wait", a)
    waiting.says("1 held job will not start")
    assert lines_of("started") == ["b", "c"]
    update(a, "--no-hold")
    output(waiting.finish())


def test_a_hold_spares_a_running_job_but_keeps_it_from_being_tried_again():
    (job_id,) = submit("--retries=1", "--label=x", lines=[f"{gate('go')}; false"])
    until(lambda: lines_of("started"))
    update("--label=x", "--hold")
    assert states() == ["running"]
    Path("go").touch()
    until(lambda: jobs()[0]["held"])
    assert (stored()[job_id].attempts, status()["waiting"]) == (1, [])


def test_a_new_budget_and_a_new_number_of_jobs_apply_to_what_starts_next():
    ids = submit("--memory=20G", "--jobs=1", lines=[gate("go")] * 4)
    until(lambda: lines_of("started"))
    result = cli("update", jobs()[0]["sweep"], "--memory=1G", "--jobs=3")
    assert "next attempt" in result.stderr
    until(lambda: len(lines_of("started")) == 3)
    assert [(job["id"], job["memory"]) for job in jobs()] == list(
        zip(ids, [20 * GIB, GIB, GIB, GIB], strict=True)
    )
    assert states()[-1] == "queued"


def test_retry_uses_what_was_set_on_the_ended_job():
    (job_id,) = submit("--memory=auto", "--label=x", lines=["test -e mended"])
    submit(lines=["false"])
    cli("wait")
    update(job_id, "--memory=3G")
    assert states() == ["failed"] * 2
    Path("mended").touch()
    assert output(cli("retry", "--label=x")) == job_id
    output(cli("wait"))
    assert jobs()[0]["memory"] == 3 * GIB


def test_a_running_job_outlives_its_old_limit_and_is_ended_at_its_new_one():
    (job_id,) = submit("--time=3s", lines=[f"echo >started; sleep 3.5; {LINE}"])
    until(lambda: lines_of("started"))
    update(job_id, "--time=1h")
    until(lambda: lines_of("pids"))
    assert time_limit() == 3600
    assert "ended now" in cli("update", job_id, "--time=1s").stderr
    cli("wait")
    assert (jobs()[0]["error"], lines_of("checkpoint")) == ("its time was up", ["saved"])


def test_a_paused_job_can_be_given_more_time():
    (job_id,) = submit("--time=1h", lines=[gate("go")])
    until(lambda: lines_of("started"))
    output(cli("pause", job_id))
    update(job_id, "--time=9h")
    output(cli("resume", job_id))
    assert time_limit() >= 9 * 3600


def test_more_time_is_refused_if_a_waiter_was_promised_the_gpu():
    running, queued = submit("--time=1h", lines=[gate("go")] * 2)
    until(lambda: status()["waiting"] and lines_of("started"))
    # Its own sweep's jobs are no obstacle.
    update(running, "--time=2h")
    update(queued, "--hold")
    promised = waiter("--label=promised")
    assert "starts by" in promised.notice
    result = cli("update", running, queued, "--time=3h", "--priority=4")
    assert (result.returncode, "promised" in result.stderr) == (75, True)
    assert (time_limit(), stored()[queued].priority()) == (7200, 0)
    update(running, "--time=90m")
    assert time_limit() == 5400


def test_a_bad_change_changes_nothing():
    site('time = "2h"')
    ids = submit("--time=1h", lines=[gate("go")] * 2)
    until(lambda: lines_of("started"))
    for flag, code, says in [
        ("--time=3h", 69, "more than the limit"),
        ("--memory=99G", 69, "can give"),
        ("--memory=lots", 2, "--memory"),
        ("--time=0", 2, "--time"),
        ("--priority=high", 2, "--priority"),
        ("--jobs=0", 2, "--jobs"),
        ("--label=x", 2, "either IDs or --label"),
    ]:
        result = cli("update", *ids, "--hold", flag)
        assert (result.returncode, says in result.stderr) == (code, True), flag
        assert (time_limit(), jobs()[1]["held"]) == (3600, False), flag


def test_cancel_queued_leaves_what_has_started():
    submit(lines=[gate("go")] * 3)
    until(lambda: lines_of("started"))
    other = waiter()
    assert "cancelled 3 requests" in cli("cancel", "--queued", "--all").stderr
    assert other.finish().returncode == 69
    Path("go").touch()
    output(cli("wait"))
    assert states() == ["done", "cancelled", "cancelled"]


def test_the_earlier_line_in_the_journal_wins_a_race():
    (job_id,) = submit(lines=[gate("go")])
    until(lambda: lines_of("started"))
    # This is what `cancel --queued` writes if it read the journal just before the start.
    JobsFolder(jobs_path(os.environ)).open(job_id).record("withdraw", jobs=[job_id])
    assert not stored()[job_id].is_being_cancelled
    Path("go").touch()
    output(cli("wait"))


def test_cancel_queued_in_a_fast_sweep_lets_every_started_job_finish():
    submit("--memory=1G", lines=["echo >>started; sleep 0.05; echo >>ended"] * 2000)
    until(lambda: len(lines_of("ended")) > 10)
    output(cli("cancel", "--queued"))
    output(cli("wait"))
    assert len(lines_of("started")) == len(lines_of("ended")) == states().count("done") < 2000


def test_an_update_that_cannot_be_written_changes_no_job(monkeypatch):
    (running,) = submit("--time=1h", lines=[gate("go")])
    (queued,) = submit("--time=1h", "--after", running, lines=["true"])
    until(lambda: lines_of("started"))
    record = Submission.record

    def fill_up(submission, event, **fields):
        if submission.id == queued:
            raise OSError(errno.ENOSPC, "the disk is full")
        record(submission, event, **fields)

    monkeypatch.setattr(Submission, "record", fill_up)
    folder = JobsFolder(jobs_path(os.environ))
    with pytest.raises(OSError, match="full"):
        updating.update(folder, find_jobs(folder, [running, queued]), {"time": "2h"}, True, 1, str)
    assert [(job.words["time"], job.is_held) for job in stored().values()] == [("1h", False)] * 2
    (claim,) = status()["claims"]
    assert round(claim["ends_by"] - claim["started"]) == 3600


def test_a_job_on_a_borrowed_gpu_gets_no_more_than_an_hour(machine):
    machine("polaris")
    holder()
    waiter("-g4")
    (job_id,) = submit("--time=10m", "--", "sleep", 600)
    until(lambda: states() == ["running"])
    refused = cli("update", job_id, "--time=2h")
    assert (refused.returncode, "ends within 1h from now" in refused.stderr) == (75, True)
    output(cli("update", job_id, "--time=1h"))
