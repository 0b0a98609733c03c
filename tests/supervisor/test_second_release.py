"""Jobs of release 0.2 that are running, paused or queued when this release is installed."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.pausing.helpers import is_stopped
from tests.releases import SECOND_RELEASE, extract
from tests.supervisor.helpers import LINE
from tests.support import Job, cli, holder, output, run, status
from tests.sweeps.helpers import UNTIL_GO, dispatchers, gate, kill, lines_of, states, submit, until

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="0.2 needs os.pidfd_open"),
]


@pytest.fixture
def earlier(tmp_path):
    if not extract(SECOND_RELEASE, tmp_path / "earlier"):
        pytest.skip("this checkout lacks that release")
    return ["env", f"PYTHONPATH={tmp_path}/earlier", sys.executable, "-Pm", "gpuselect"]


def start(command, *flags):
    Job(*command, "run", *flags, "--", "sh", "-c", LINE)
    return int(until(lambda: lines_of("pids"))[0]), status()["claims"][0]["id"]


@pytest.mark.parametrize("started_by", ["earlier", "this"])
def test_each_release_resumes_what_the_other_has_paused(earlier, started_by):
    pid, claim_id = start(earlier if started_by == "earlier" else ["gpuselect"])
    for pauses, resumes in ((earlier, ["gpuselect"]), (["gpuselect"], earlier)):
        output(run(*pauses, "pause", claim_id))
        os.kill(pid, signal.SIGCONT)
        until(lambda: is_stopped(pid))
        output(run(*resumes, "resume", claim_id))
        assert not is_stopped(pid)
    output(cli("cancel", claim_id))
    assert lines_of("checkpoint") == ["saved"]


def test_its_preemptible_job_gives_way_and_can_be_cancelled(earlier):
    pid, claim_id = start(earlier, "--preemptible")
    holder()
    assert is_stopped(pid)
    output(cli("cancel", claim_id))
    assert (lines_of("checkpoint"), len(status()["claims"])) == (["saved"], 1)


def test_this_releases_preemptible_job_gives_way_to_it(earlier):
    pid, _ = start(["gpuselect"], "--preemptible")
    output(run(*earlier, "run", "--", "true"))
    until(lambda: not is_stopped(pid))


@pytest.mark.parametrize("dispatcher_lives", [True, False])
def test_its_sweep_goes_on_and_can_be_cancelled(earlier, dispatcher_lives):
    lines = f"echo >>runs; {UNTIL_GO}; exit 3\n{LINE}\ntrue"
    ids = output(run(*earlier, "submit", "-f", "-", input=lines)).split()
    until(lambda: lines_of("runs"))
    if not dispatcher_lives:
        kill(*dispatchers())
    assert status()["claims"][0]["id"] == ids[0]
    Path("go").touch()
    until(lambda: lines_of("pids"))
    output(cli("cancel", ids[1]))
    cli("wait")
    assert (states(), lines_of("checkpoint")) == (["failed", "cancelled", "done"], ["saved"])


def test_it_never_starts_a_step(earlier):
    (first,) = submit("-g0", lines=[gate("go")])
    (step,) = submit("--after", first, lines=["true"])
    kill(*dispatchers())
    output(run(*earlier, "submit", "--wait", "--", "true"))
    assert run(*earlier, "retry", step).returncode == 2
    assert states() == ["running", "queued", "done"]
    Path("go").touch()
    output(cli("wait"))


def test_a_step_can_wait_for_its_job(earlier):
    first = output(run(*earlier, "submit", "-f", "-", input=gate("go")))
    submit("-g0", "--after", first, lines=["test -e go"])
    Path("go").touch()
    output(cli("wait"))


def test_its_sweep_can_be_updated_and_it_never_starts_a_held_job(earlier):
    lines = "\n".join(map(gate, ("go", "b", "c", "d")))
    first, held, _, last = output(run(*earlier, "submit", "-f", "-", input=lines)).split()
    until(lambda: lines_of("started"))
    output(cli("update", held, "--hold"))
    output(cli("update", first, last, "--priority=1", "--time=1h"))
    assert round(status()["claims"][0]["ends_by"] - status()["claims"][0]["started"]) == 3600
    Path("go").touch()
    until(lambda: lines_of("started") == ["go", "d"])
    kill(*dispatchers())
    for name in "bcd":
        Path(name).touch()
    # This starts a dispatcher of that release.
    run(*earlier, "wait")
    assert states() == ["done", "queued", "done", "done"]
    output(cli("update", held, "--no-hold"))
    output(cli("wait"))


def test_its_dispatcher_obeys_cancel_queued(earlier):
    output(run(*earlier, "submit", "-f", "-", input=f"{gate('go')}\n" * 3))
    until(lambda: lines_of("started"))
    output(cli("cancel", "--queued"))
    Path("go").touch()
    until(lambda: not dispatchers())
    assert (states(), lines_of("started")) == (["done", "cancelled", "cancelled"], ["go"])
