"""Each way of holding a claim, against each event."""

import os
import signal

import pytest

from gpuselect._base import proc
from tests.pausing.helpers import is_stopped
from tests.supervisor.helpers import WAYS, Held, use
from tests.support import GIB, cli, mask_for, output, status, supervisors, wait_for_exit
from tests.sweeps.helpers import dispatchers, kill, lines_of, until

pytestmark = [pytest.mark.exhaustive, pytest.mark.parametrize("way", WAYS)]
COMMANDS = ("run", "submit", "launch", "inner")


def test_cancel(way):
    job = Held(way)
    output(cli("cancel", job.claim()["id"]))
    assert (lines_of("checkpoint"), proc.find(job.pid)) == (["saved"], None)


def test_time_limit(way):
    job = Held(way, time="2s")
    if way == "submit":
        kill(*dispatchers())
    if way in COMMANDS:
        # A rank that starts late has only what is left of its launch's time.
        job.says("time limit of" if way == "launch" else "time limit of 2s")
        assert until(lambda: lines_of("checkpoint")) == ["saved"]
        wait_for_exit(job.pid)
    else:
        until(lambda: job.claim()["overdue"])
        assert (lines_of("checkpoint"), bool(proc.find(job.pid))) == ([], True)


def test_over_budget_through_an_orphan_with_no_environment(gpus, way):
    orphan = "env -i setsid -f sh -c 'echo $$ >pids; exec sleep 600' >/dev/null 2>&1; sleep 600"
    job = Held(way, orphan, memory="2G")
    use(gpus, job.pid, 10 * GIB)
    job.says("uses 10.0 GiB on GPU 0, which is over its budget of 2.0 GiB")
    assert (job.claim()["memory_used"], status()["unclaimed"]) == (10 * GIB, [])
    output(cli("cancel", "--all"))
    assert not proc.find(job.pid)


def test_pause(way):
    job = Held(way)
    claim_id = job.claim()["id"]
    paused = cli("pause", claim_id)
    if way in ("hook", "launch", "pool"):
        assert ("cannot be paused" in paused.stderr, is_stopped(job.pid)) == (True, False)
        return
    assert (paused.returncode, is_stopped(job.pid)) == (0, True)
    os.kill(job.pid, signal.SIGCONT)
    until(lambda: is_stopped(job.pid))
    output(cli("cancel", claim_id))
    assert lines_of("checkpoint") == ["saved"]


def test_helpers_killed(claims_dir, way):
    job = Held(way)
    claim_id = job.claim()["id"]
    helpers = [int(each.name) for each in supervisors(claims_dir)]
    assert bool(helpers) == (way not in ("python", "pool"))
    kill(*dispatchers(), *helpers)
    assert (mask_for(), bool(proc.find(job.pid))) == (75, True)
    output(cli("cancel", claim_id))
    assert lines_of("checkpoint") == ["saved"]
    output(cli("cancel", "--all"))
    assert mask_for() == "0"
