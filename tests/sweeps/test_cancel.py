"""cancel, on every kind of request."""

import shlex
import shutil
import signal
from pathlib import Path

import pytest

from gpuselect._base import proc
from tests.accounts import as_user, needs_root
from tests.support import Job, cli, holder, mask_for, output, python_job, run, status, waiter
from tests.sweeps.helpers import UNTIL_GO, jobs, lines_of, states, stored, submit, until

DAEMON = "env -i setsid -f sh -c 'echo $$ >>daemons; exec sleep 600' >/dev/null 2>&1"


def daemons(count):
    until(lambda: len(lines_of("daemons")) == count)
    return [int(line) for line in lines_of("daemons")]


def test_submitted_jobs_by_id_and_by_label(one_gpu):
    ids = submit("--label=a", "--retries=3", lines=[f"{DAEMON}; {UNTIL_GO}"] * 4)
    submit("--label=b", lines=["true"])
    (daemon,) = daemons(1)
    output(cli("cancel", ids[1][:7]))
    assert states() == ["running", "cancelled", "queued", "queued", "queued"]
    assert status()["waiting"][0]["id"] == ids[2]
    output(cli("cancel", "--label=a"))
    assert (states()[:4], proc.find(daemon)) == (["cancelled"] * 4, None)
    until(lambda: states()[4] == "done")
    assert [job.attempts for job in stored().values()] == [1, 0, 0, 0, 1]


def test_run_python_and_waiters(machine):
    machine("pcie-server")
    job = Job("gpuselect", "run", "--only=0", "--", "sh", "-c", f"{DAEMON}; read _")
    (daemon,) = daemons(1)
    script = python_job("import gpuselect\nwith gpuselect.claim_best_gpu(only=1): input('in\\n')")
    script.line()
    waiting, bystander = waiter("--only=0"), holder("--only=2")
    now = status()
    output(cli("cancel", *(each["id"] for each in (*now["claims"][:2], *now["waiting"]))))
    assert [each.finish().returncode for each in (job, script)] == [-signal.SIGTERM] * 2
    assert (waiting.finish().stdout, proc.find(daemon)) == ("", None)
    assert (mask_for("--only=0"), bystander.finish().returncode) == ("0", 0)


def test_an_unknown_id_cancels_nothing(one_gpu):
    (job_id,) = submit(lines=[UNTIL_GO])
    refused = cli("cancel", job_id, "zz")
    assert (refused.returncode, states()) == (2, ["running"])


def test_a_script_is_ended_but_not_the_shell_that_cancels(machine):
    machine("pcie-server")
    script = Job("bash", "-c", 'eval "$(gpuselect env)"; echo; sleep 600; echo next step')
    script.line()
    output(cli("reserve", "--for=1h"))
    own = 'eval "$(gpuselect env)"; gpuselect cancel --all && echo alive'
    assert (output(run("bash", "-c", own)), script.finish().stdout) == ("alive", "")
    assert status()["claims"] == []


@needs_root
def test_only_root_cancels_the_jobs_of_others(public, machine, monkeypatch):
    machine("pcie-server")
    (home := public / "home").mkdir()
    home.chmod(0o777)
    monkeypatch.chdir(home)
    theirs = {"GPUSELECT_JOBS_DIR": home / "jobs", "PATH": "/usr/bin:/bin"}
    arguments = ["submit", "--only=0", "--retries=2", "-f", "-"]
    lines = f"{DAEMON}; {UNTIL_GO}\ntouch second\n"
    ids = output(run(*as_user(1001, *arguments), input=lines, **theirs)).split()
    (daemon,) = daemons(1)
    refused = run(*as_user(1002, "cancel", ids[0]))
    assert (refused.returncode, "root" in refused.stderr) == (2, True)
    output(cli("cancel", "--all"))
    assert proc.find(daemon)
    output(cli("cancel", *ids))
    listed = output(run(*as_user(1001, "jobs"), **theirs))
    assert ("2 cancelled" in listed, proc.find(daemon)) == (True, None)
    assert not Path("second").exists()
    assert {path.stat().st_uid for path in (home / "jobs").rglob("*")} == {1001}


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
@pytest.mark.parametrize("ended_by", ["cancel", "time"])
def test_later_sessions_of_a_tmux_server_that_the_job_started_go_on(one_gpu, ended_by):
    tmux, pane = ["tmux", "-f", "/dev/null", "-S", "socket"], "echo $$ >>daemons; exec sleep 600"
    try:
        Path("job.sh").write_text(shlex.join([*tmux, "new", "-d", pane]))
        output(cli("run", *["--time=1s"] * (ended_by == "time"), "--", "sh", "job.sh"))
        daemons(1)
        output(run(*tmux, "new", "-d", pane))
        jobs_pane, later_pane = daemons(2)
        if ended_by == "cancel":
            output(cli("cancel", "--all"))
        output(cli("run", "--timeout=30s", "--", "true"))
        assert (proc.find(jobs_pane), bool(proc.find(later_pane))) == (None, True)
    finally:
        run(*tmux, "kill-server")


def test_a_job_can_cancel_itself(one_gpu):
    submit(lines=["gpuselect cancel $GPUSELECT_CLAIM; touch went-on"])
    until(lambda: states() == ["cancelled"])
    log = Path(jobs()[0]["log"])
    until(lambda: "cancelled 1 request" in log.read_text())
    assert not Path("went-on").exists()
