"""submit, jobs, logs, wait and retry, as a user drives them."""

import json
import os
import pty
import resource
import shlex
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import GIB, Job, cli, holder, output, python, run, status, wait_for_exit, waiter
from tests.sweeps.helpers import UNTIL_GO, dispatchers, jobs, lines_of, states, submit, until


def test_a_sweep_from_start_to_end(machine, tmp_path, claims_dir):
    machine("pcie-server")
    lines = ["echo out; echo err >&2", "test -e mended || exit 3", "kill -SEGV $$", "no-such-tool"]
    ids = submit("--label=lr", "--retries=1", "--memory=2G", lines=lines)
    waited = cli("wait", "--label=lr")
    listed = jobs()
    assert [(job["id"], job["command"]) for job in listed] == list(zip(ids, lines, strict=True))
    assert [(job["state"], job["exit_status"], job["attempts"]) for job in listed] == [
        ("done", 0, 1),
        *(("failed", code, 2) for code in (3, 128 + signal.SIGSEGV, 127)),
    ]
    assert {(job["label"], job["memory"], len(job["gpus"])) for job in listed} == {
        ("lr", 2 * GIB, 1)
    }
    assert waited.returncode == 1
    assert [job["log"] in waited.stderr for job in listed] == [False, True, True, True]
    assert cli("logs", ids[0][:6]).stdout == "out\nerr\n"
    assert [line.split()[0] for line in output(cli("jobs", "--failed")).splitlines()[2:5]] == ids[
        1:
    ]
    assert {claim["id"] for claim in json.loads(output(cli("history", "--json")))["claims"]} == {
        *ids
    }

    Path("mended").touch()
    assert output(cli("retry", "--failed")).split() == ids[1:]
    assert cli("wait", *ids[:2]).returncode == 0
    until(lambda: not dispatchers())
    for path in (tmp_path / "jobs").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    shared = b"".join(path.read_bytes() for path in claims_dir.rglob("*") if path.is_file())
    assert b"mended" not in shared


def test_a_job_gets_what_it_was_submitted_with_whoever_started_the_dispatcher(one_gpu, tmp_path):
    blocker = holder()
    submit("--", "true", ONLY_FIRST="1")
    (folder := tmp_path / "it's a földer").mkdir()
    report = """
import json, os, resource, signal, sys
ignored = open("/proc/self/status").read().partition("SigIgn:")[2].split()[0]
print(json.dumps([sys.argv[1:], os.getcwd(), sys.stdin.read(), os.umask(0), dict(os.environ),
                  resource.getrlimit(resource.RLIMIT_NOFILE)[0], int(ignored, 16) & 3]))
"""
    arguments = ["", "a 'b' $c\n", "{d}"]
    odd = {"TEXT": "a'b\"\n$(c)\\", "BASH_FUNC_module%%": "() {  :\n}", "PS1": "x", "UID": "7"}
    script = 'umask 027; ulimit -Sn 200; exec env PS1=x gpuselect submit -- "$@"'
    command = [sys.executable, "-c", report, *arguments]
    submitted = run("bash", "-c", script, "bash", *command, cwd=folder, input="typed", **odd)
    assert len(dispatchers()) == 1
    blocker.finish()
    seen = json.loads(output(cli("logs", "-f", output(submitted))))
    environment = seen.pop(4)
    assert seen == [arguments, str(folder), "", 0o027, 200, 0]
    assert {name: environment.get(name) for name in odd} == odd
    assert (environment["CUDA_VISIBLE_DEVICES"], "ONLY_FIRST" in environment) == ("0", False)


@pytest.mark.parametrize(
    ("arguments", "exit_status", "cause"),
    [
        (["-g2", "--", "true"], 69, "can ever meet"),
        (["--", "no-such-tool"], 127, "not found"),
        (["-f", "-", "--", "true"], 2, "not both"),
        (["--retries=-1", "--", "true"], 2, "--retries"),
        (["--jobs=0", "--", "true"], 2, "--jobs"),
    ],
)
def test_a_refusal_queues_nothing(one_gpu, arguments, exit_status, cause):
    refused = cli("submit", *arguments, input="true")
    assert (refused.returncode, refused.stdout, cause in refused.stderr) == (exit_status, "", True)
    assert states() == []


def test_submitted_jobs_wait_in_the_one_queue(one_gpu, claims_dir):
    blocker = holder()
    submit("--label=sweep", lines=[f"echo {name} >>order" for name in "abc"])
    (ticket,) = (each.name.partition("-")[0] for each in claims_dir.glob("**/*.wait"))
    later = waiter("--label=run")
    # The next command starts another dispatcher, and the sweep must get its place back.
    os.kill(dispatcher := dispatchers()[0], signal.SIGKILL)
    wait_for_exit(dispatcher)
    submit("--label=urgent", "--priority=1", lines=["echo urgent >>order"])
    waiting = status()["waiting"]
    assert [each["label"] for each in waiting] == ["urgent", "run", "sweep"]
    assert list(claims_dir.glob(f"**/{ticket}-{waiting[2]['id']}.wait"))
    assert waiting[2]["sweep"] in output(cli("status"))
    blocker.finish()
    later.line()
    assert lines_of("order") == ["urgent"]
    later.finish()
    until(lambda: lines_of("order") == ["urgent", "a", "b", "c"])


def test_no_more_than_the_given_number_run_at_once(machine):
    machine("dgx-a100")
    submit("--jobs=2", lines=[UNTIL_GO] * 5)
    assert states() == ["running"] * 2 + ["queued"] * 3
    Path("go").touch()
    until(lambda: states() == ["done"] * 5)


def test_status_counts_only_the_jobs_that_are_still_queued(machine):
    machine("dgx-a100")
    ids = submit("--jobs=2", lines=[UNTIL_GO, "true", "true", UNTIL_GO.replace("go", "on"), *"ab"])
    until(lambda: states()[3] == "running")
    output(cli("cancel", ids[5]))
    assert "2 running, up to 1 queued" in output(cli("status", COLUMNS=200))
    output(cli("cancel", ids[4]))
    Path("on").touch()
    until(lambda: states()[3] == "done")
    assert "queued" not in output(cli("status", COLUMNS=200))


def test_a_job_that_does_not_start_within_its_timeout_fails(one_gpu):
    holder()
    assert cli("submit", "--wait", "--timeout=0.1", "--", "true").returncode == 1
    assert [(job["exit_status"], job["attempts"]) for job in jobs()] == [(75, 0)]


def test_ctrl_c_and_a_closed_terminal_stop_only_the_watching(one_gpu):
    screen, terminal = pty.openpty()
    Path("list").write_text(f"true\n{UNTIL_GO}\ntrue\n")
    watching = subprocess.Popen(
        shlex.split("gpuselect submit --wait -f list"),
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
    )
    shown = b""
    while b"1 done, 0 failed, 1 running, 1 queued" not in shown:
        shown += os.read(screen, 4096)
    os.killpg(watching.pid, signal.SIGINT)
    assert watching.wait() == 130
    for descriptor in (screen, terminal):
        os.close(descriptor)
    Path("go").touch()
    until(lambda: states() == ["done"] * 3)


def test_following_a_log_and_ids_of_another_kind(one_gpu):
    blocker = holder()
    (job_id,) = submit(lines=[f"echo early; {UNTIL_GO}; echo late"])
    refused = cli("logs", status()["claims"][0]["id"])
    assert (refused.returncode, "not a submitted job" in refused.stderr) == (2, True)
    assert "still queued" in cli("retry", job_id).stderr
    follower = Job("gpuselect", "logs", "-f", job_id)
    blocker.finish()
    assert follower.line() == "early"
    Path("go").touch()
    assert follower.finish().stdout == "late\n"


def test_many_separate_submissions_keep_their_order_with_few_waiters(one_gpu):
    blocker = holder()
    program = """
        from gpuselect._cli.main import main
        for number in range(20):
            main(["submit", "--", "sh", "-c", f"echo {number} >>order"])
    """
    output(python(program))
    assert len(status()["waiting"]) == 16
    blocker.finish()
    output(cli("wait"))
    assert lines_of("order") == [str(number) for number in range(20)]


def test_many_jobs_at_once(one_gpu):
    os.mkfifo("gate")
    gate = os.open("gate", os.O_RDWR)
    submit("--memory=2%", lines=["exec <gate; echo >>waiting; read _ || :"] * 30)
    until(lambda: len(lines_of("waiting")) == 30)
    os.close(gate)
    until(lambda: states() == ["done"] * 30)


def test_inside_a_job_wait_means_the_jobs_that_it_submitted(one_gpu):
    submit(lines=["gpuselect submit -- touch made && gpuselect wait && test -e made", "true"])
    until(lambda: "made" in os.listdir())
    assert len(dispatchers()) <= 1
    until(lambda: states() == ["done"] * 3)


def test_the_submitters_umask_and_limits_reach_neither_folders_nor_dispatcher(one_gpu, tmp_path):
    holder()
    os.environ["GPUSELECT_JOBS_DIR"] = str(tmp_path / "new" / "state" / "jobs")
    output(run("bash", "-c", "umask 0; ulimit -St 100; gpuselect submit -- true"))
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o700
    soft, hard = resource.prlimit(*dispatchers(), resource.RLIMIT_CPU)
    assert soft == hard


def test_a_job_whose_folder_was_deleted_fails_and_runs_nowhere_else(one_gpu):
    blocker = holder()
    os.mkdir("gone")
    submit(lines=["echo ran"], cwd="gone")
    os.rmdir("gone")
    blocker.finish()
    until(lambda: states() == ["failed"])
    (log,) = Path("jobs").glob("*/*/*.log")
    assert log.read_text().startswith("gpuselect: cannot enter")


@pytest.mark.parametrize("count", [1, 3])
def test_a_run_goes_ahead_of_its_owners_submitted_jobs(one_gpu, count):
    first = holder()
    submit(lines=["true"] * count)
    quick = waiter()
    first.finish()
    assert (quick.line(), states()) == ("0", ["queued"] * count)


def test_a_sweep_goes_on_when_its_reservation_has_ended(one_gpu):
    output(cli("reserve", "--for=1h"))
    reservation = status()["claims"][0]["id"]
    submit(f"--reservation={reservation}", lines=[UNTIL_GO, "true"])
    until(lambda: states() == ["running", "queued"])
    output(cli("release", reservation))
    Path("go").touch()
    assert (cli("wait").returncode, states()) == (0, ["done", "done"])
    assert cli("submit", f"--reservation={reservation}", "true").returncode == 69
