"""A list's jobs have true states, whatever happens to a host, a disk or a connection."""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

import gpuselect
from gpuselect._base.config import jobs_path
from gpuselect._hosts import dispatcher
from gpuselect._sweeps.folder import JobsFolder
from tests.supervisor.helpers import LINE
from tests.support import Job, cli, holder, output, status
from tests.sweeps.helpers import (
    UNTIL_GO,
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

pytestmark = pytest.mark.exhaustive


def lose(host, job_id):
    """Cut the host off, and record at once what the dispatcher would record 20 s later."""
    until(lambda: stored()[job_id].attempt.has_begun)
    kill(*dispatchers()), host.cut_off()
    (submission,) = JobsFolder(jobs_path(os.environ)).submissions_for([job_id])
    dispatcher.lose(submission, job := submission.jobs[job_id], job.attempt)


def fill(disk):
    with contextlib.suppress(OSError), open(disk / "ballast", "ab", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))


def test_jobs_outlive_the_submitter_and_leave_no_gpu_held(lab):
    a = lab.add("a")
    first, _ = submit("--hosts=a", lines=[f"echo before; {gate('one')}; echo after", gate("two")])
    until(lambda: cli("logs", first).stdout and status(**a.environment)["waiting"])
    kill(*dispatchers())
    Path("one").touch()
    until(lambda: not list(a.processes()))
    noticed_after = time.time()
    assert (lines_of("started"), status(**a.environment)["claims"]) == (["one"], [])
    Path("two").touch()
    output(cli("wait"))
    assert (output(cli("logs", first)), lines_of("started")) == ("before\nafter", ["one", "two"])
    assert jobs(first)[0]["ended"] < noticed_after


def test_a_host_that_dies_or_is_cut_off_costs_only_its_jobs_and_none_runs_twice(lab):
    hosts = {name: lab.add(name) for name in ("dies", "cut", "stays")}
    lines = [f"echo $LAB_HOST >>started; {UNTIL_GO}"] * 3
    submit("--hosts=dies,cut,stays", "--retries=2", lines=[*lines, "true"])
    until(lambda: len(lines_of("started")) == 3)
    until(
        lambda: sum(bool(job.attempt and job.attempt.has_begun) for job in stored().values()) == 3
    )
    on = {job["host"]: job["id"] for job in jobs()}
    hosts["dies"].crash(), hosts["cut"].cut_off()
    until(lambda: states().count("lost") == 2)
    assert "waits until cut says" in cli("retry", "--failed").stderr
    hosts["dies"].start()
    until(lambda: len(lines_of("started")) == 4)
    assert (lines_of("started")[-1], stored()[on["cut"]].state) == ("dies", "queued")
    hosts["cut"].start()
    until(lambda: stored()[on["cut"]].state == "running")
    Path("go").touch()
    output(cli("wait"))
    assert [stored()[on[name]].attempts for name in hosts] == [2, 1, 1]


def test_a_job_goes_on_when_its_agent_and_its_supervisor_are_killed(lab):
    a = lab.add("a")
    submit("--hosts=a", lines=[gate("one"), "true"])
    until(lambda: lines_of("started"))
    a.kill_agents()
    until(lambda: a.signal(signal.SIGKILL, b"gpuselect-watch"))
    Path("one").touch()
    output(cli("wait"))
    assert [job["attempts"] for job in jobs()] == [1, 1]


@pytest.mark.not_in_ci
def test_the_owner_can_say_that_a_job_on_a_silent_host_has_ended(lab):
    a, b = lab.add("a"), lab.add("b")
    rival = holder(**b.environment)
    (job_id,) = submit("--hosts=a,b", lines=[f"test $LAB_HOST = b || {{ {gate('one')}; }}"])
    until(lambda: lines_of("started"))
    lose(a, job_id), rival.finish()
    assert "--assume-ended" in cli("retry", job_id).stderr
    output(cli("retry", "--assume-ended", job_id))
    output(cli("wait"))
    assert [(job["host"], job["attempts"]) for job in jobs()] == [("b", 2)]


def test_a_lost_job_holds_its_step_back_until_its_host_says_how_it_ended(lab):
    a = lab.add("a")
    (job_id,) = submit("--hosts=a", lines=[gate("one")])
    (after,) = submit("-g0", f"--after={job_id}", "--", "true")
    (after_any,) = submit("-g0", f"--after-any={job_id}", "--", "true")
    until(lambda: lines_of("started"))
    lose(a, job_id)
    waiting = Job("gpuselect", "wait", job_id, after, after_any)
    waiting.says("waits until a says")
    submit("-g0", "--wait", "--", "true")
    assert states() == ["lost", "queued", "queued", "done"]
    Path("one").touch(), a.start()
    output(waiting.finish())
    assert (states(), lines_of("started")) == (["done"] * 4, ["one"])


@pytest.mark.parametrize("comes_back", [True, False])
def test_cancel_ends_a_lost_job_when_its_host_answers(lab, comes_back):
    a = lab.add("a")
    (job_id,) = submit("--hosts=a", "--retries=1", lines=[LINE])
    until(lambda: lines_of("pids"))
    lose(a, job_id)
    assert "may still be running on a" in cli("cancel", job_id).stderr
    a.start() if comes_back else output(cli("cancel", "--assume-ended", job_id))
    cli("wait", job_id)
    assert (states(), lines_of("checkpoint")) == (["cancelled"], ["saved"] * comes_back)
    assert bool(status(**a.environment)["claims"]) != comes_back


def test_a_lost_job_whose_list_release_0_3_stored_as_finished_is_taken_up_again(lab):
    a = lab.add("a")
    (job_id,) = submit("--hosts=a", lines=[gate("one")])
    until(lambda: lines_of("started"))
    lose(a, job_id)
    ((name, context),) = (folder := JobsFolder(jobs_path(os.environ))).unfinished().items()
    folder.mark_finished(context, name)
    Path("one").touch(), a.start()
    output(cli("wait", job_id))
    assert (states(), lines_of("started")) == (["done"], ["one"])


@pytest.mark.not_in_ci
def test_a_job_that_is_cancelled_on_its_host_is_cancelled_here_though_it_exits_with_0(lab):
    a = lab.add("a")
    submit("--hosts=a", "--retries=1", lines=[LINE])
    until(lambda: lines_of("pids"))
    (claim,) = status(**a.environment)["claims"]
    output(cli("cancel", claim["id"], "--reason=mine now", **a.environment))
    assert cli("wait").returncode == 1
    assert [(job["state"], job["attempts"]) for job in jobs()] == [("cancelled", 1)]


@pytest.mark.not_in_ci
def test_cancel_reaches_a_job_while_the_disk_here_is_full(lab, small_disk, monkeypatch):
    a = lab.add("a")
    monkeypatch.setenv("GPUSELECT_JOBS_DIR", str(small_disk / "jobs"))
    first, _ = submit("--hosts=a", lines=[LINE, gate("two")])
    until(lambda: lines_of("pids") and stored()[first].attempt.has_begun)
    (submission,) = JobsFolder(jobs_path(os.environ)).submissions()
    with open(submission.journal, "ab") as journal:
        journal.write(b"\n" * (-journal.tell() % 4096))
    fill(small_disk)
    output(cli("cancel", "--all"))
    until(lambda: lines_of("checkpoint") and not status(**a.environment)["claims"])
    # The host has offered its GPU to the second job, and the journal could not take that.
    until(lambda: not status(**a.environment)["waiting"])
    (small_disk / "ballast").unlink()
    cli("wait", first)
    assert (states(), lines_of("started")) == (["cancelled"] * 2, [])


@pytest.mark.not_in_ci
def test_a_host_whose_disk_is_full_is_named_and_takes_no_job(lab, small_disk):
    lab.add("a").start_with(GPUSELECT_JOBS_DIR=small_disk / "jobs")
    fill(small_disk)
    submit("--hosts=a", "--", "true")
    waiting = Job("gpuselect", "wait")
    assert "free some space" in waiting.says("a is not used for now")
    assert [(job["state"], job["attempts"]) for job in jobs()] == [("queued", 0)]
    (small_disk / "ballast").unlink()
    output(waiting.finish())


@pytest.mark.not_in_ci
def test_a_running_job_is_followed_again_although_its_hosts_disk_is_full(lab, small_disk):
    (a := lab.add("a")).start_with(GPUSELECT_JOBS_DIR=small_disk / "jobs")
    first, _ = submit("--hosts=a", lines=[gate("one"), "true"])
    until(lambda: lines_of("started") and stored()[first].attempt.has_begun)
    fill(small_disk)
    a.kill_agents()
    Job("gpuselect", "wait").says("free some space")
    Path("one").touch()
    until(lambda: states() == ["done", "queued"])


@pytest.mark.parametrize("spoil", [lambda log: log.write_text(""), Path.unlink])
@pytest.mark.not_in_ci
def test_a_job_goes_on_when_its_log_here_is_emptied_or_deleted(lab, spoil):
    a = lab.add("a")
    line = f"test $GPUSELECT_ATTEMPT = 2 || {{ seq 1000; exit 1; }}; {gate('one')}; echo end"
    (job_id,) = submit("--hosts=a", "--retries=1", lines=[line])
    until(lambda: lines_of("started"))
    spoil(log := Path(jobs(job_id)[0]["log"]))
    a.kill_agents()
    Path("one").touch()
    output(cli("wait"))
    assert lines_of(log) == ["end"]


@pytest.mark.not_in_ci
def test_a_host_where_jobs_fail_at_once_is_set_aside_and_named(lab):
    lab.add("good"), lab.add("bad", 4)
    line = f"echo $LAB_HOST >>started; test $LAB_HOST = good; {UNTIL_GO}"
    rival = holder("-g4", **lab.hosts[1].environment)
    submit("--hosts=good,bad", "--retries=1", lines=[line] * 24)
    until(lambda: lines_of("started"))
    rival.finish()
    waiting = Job("gpuselect", "wait")
    waiting.says("gpuselect: bad is set aside")
    Path("go").touch()
    output(waiting.finish())
    assert (states(), lines_of("started").count("bad") < 20) == (["done"] * 24, True)


@pytest.mark.parametrize("variable", ["VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH", "PATH"])
@pytest.mark.not_in_ci
def test_a_host_that_lacks_the_active_environment_is_left_out(lab, tmp_path, as_root, variable):
    (programs := tmp_path / "shared/env/bin").mkdir(parents=True)
    (programs / "python3").symlink_to(sys.executable)
    lab.add("a"), lab.add("b", 2).start_hiding(tmp_path / "shared")
    value = f"{programs}:{os.environ['PATH']}" if variable == "PATH" else programs.parent
    rival = holder(**lab.hosts[0].environment)
    submitted = cli("submit", "--hosts=a,b", "--", "true", **{variable: value})
    assert f"b is not used for now: {programs.parent}" in submitted.stderr
    waiting = Job("gpuselect", "wait")
    waiting.says("another Python")
    rival.finish(), output(waiting.finish())
    assert jobs()[0]["host"] == "a"


@pytest.mark.parametrize("lingers", [False, True])
@pytest.mark.not_in_ci
def test_a_host_that_kills_processes_at_logout_is_left_out_unless_it_lingers(
    lab, tmp_path, as_root, lingers
):
    a = lab.add("a")
    scripts = {
        "busctl": "echo b true",
        "systemd-run": f'shift 4; echo "$@" >>{tmp_path}/scopes; exec "$@"',
        "login": f"""
            mount --bind {tmp_path}/cgroup /proc/$$/cgroup
            mount -t tmpfs none /var/lib; mkdir -p /var/lib/systemd/linger
            {"touch /var/lib/systemd/linger/nobody" * lingers}
            export PATH={a.home}:$PATH
            exec unshare --map-user=nobody sh -c "exec $SSH_ORIGINAL_COMMAND"
        """,
    }
    for name, script in scripts.items():
        (a.home / name).write_text(f"#!/bin/sh\n{script}\n")
        (a.home / name).chmod(0o755)
    Path("cgroup").write_text("0::/user.slice/user-65534.slice/session-3.scope\n")
    a.start(f"ForceCommand unshare --mount {a.home}/login")
    submitted = cli("submit", "--hosts=a", "--wait", "--", "true")
    assert ("enable-linger" in submitted.stderr, states()) == (not lingers, ["done"] * lingers)
    assert any("_agent" in each for each in lines_of("scopes")) == lingers


@pytest.mark.not_in_ci
def test_a_list_goes_on_by_itself_when_all_machines_are_upgraded(lab, tmp_path):
    installed = shutil.copytree(Path(gpuselect.__file__).parent, tmp_path / "site/gpuselect")
    (a := lab.add("a")).start_with(PYTHONPATH=installed.parent)
    submit("--hosts=a", lines=[gate("one"), "true"], PYTHONPATH=installed.parent)
    until(lambda: lines_of("started"))
    source = installed / "__init__.py"
    source.write_text(source.read_text().replace(gpuselect.__version__, "99.0"))
    a.kill_agents()
    Path("one").touch()
    until(lambda: states() == ["done"] * 2)
    assert lines_of("started") == ["one"]
