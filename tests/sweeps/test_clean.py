"""Only `clean` deletes logs."""

import os
import time
from pathlib import Path

import pytest

from gpuselect._sweeps.folder import RECENT_DAYS
from tests.support import cli, output
from tests.sweeps.helpers import UNTIL_GO, dispatchers, jobs, states, submit, until

pytestmark = pytest.mark.usefixtures("one_gpu")


def test_an_old_job_keeps_its_log_but_not_its_environment():
    _, old = submit("--wait", lines=["true", "echo result"], TOKEN="secret")
    journal = Path(jobs()[0]["log"]).with_name("journal.jsonl")
    until(lambda: not dispatchers())
    os.utime(journal, (time.time() - (RECENT_DAYS + 1) * 86400,) * 2)
    (new,) = submit("--wait", "--", "true")
    assert (output(cli("logs", old[:6])), "secret" in journal.read_text()) == ("result", False)
    assert ([job["id"] for job in jobs()], len(jobs("--all"))) == ([new], 3)
    assert "1 submission older than 30 days" in output(cli("jobs"))
    assert "submit it again" in cli("retry", old).stderr
    assert "deleted 3 jobs" in cli("clean", "--older-than=0").stderr
    assert not journal.parent.exists()


def test_it_deletes_whole_submissions_that_have_ended_and_says_what_that_freed():
    first, _ = submit("--wait", "--label=a", lines=["head -c 3M /dev/zero"] * 2)
    (running,) = submit("--label=a", lines=[UNTIL_GO])
    assert "deleted 0 jobs" in cli("clean", "--older-than=1h").stderr
    for wrong in ([], [first], [running, "--label=a"], ["--older-than=soon"]):
        assert cli("clean", *wrong).returncode == 2
    said = cli("clean", "--label=a").stderr
    assert ("2 jobs, which freed 6 MiB" in said, f"{running} is left" in said) == (True, True)
    assert states() == ["running"]
