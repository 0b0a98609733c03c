"""A fault that passes fails no queued job, and a job that can never start says why."""

import json
import os
import shutil
import sys
import uuid
from pathlib import Path

import pytest

import gpuselect
from gpuselect._base.config import jobs_path
from tests.standin import Card
from tests.support import Job, cli, holder, mask_for, output, run, status, waiter
from tests.sweeps.helpers import (
    UNTIL_GO,
    dispatchers,
    jobs,
    kill,
    lines_of,
    states,
    stored,
    submit,
    until,
)

pytestmark = pytest.mark.exhaustive


def site(text):
    Path(os.environ["GPUSELECT_CONFIG"]).write_text(text)


def set_fault(gpus, fault):
    site({"excluded": "exclude = 0", "limited": '[limits]\ntime = "1m"'}.get(fault, ""))
    gpus.cards[0].fault = fault if fault in ("lost", "forbidden") else None
    gpus.cards[0].compute_mode = 2 * (fault == "prohibited")
    gpus.init_error = {"unloaded": 9, "mismatched": 18}.get(fault, 0)
    gpus.save()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lost", "fallen off the bus"),
        ("forbidden", "may not open"),
        ("prohibited", "prohibited"),
        ("excluded", "never offered"),
        ("limited", "more than the limit"),
        ("unloaded", "no GPU was found"),
        ("mismatched", "differ in version"),
    ],
)
def test_accepted_requests_keep_their_places_and_say_why(driver, fault, words):
    gpus = driver([Card()])
    blocker = holder()
    submit("--time=1h", lines=[f"echo {number} >>order" for number in range(3)])
    later = waiter("--time=1h")
    set_fault(gpus, fault)
    blocker.finish()
    later.says(words)
    until(lambda: words in cli("jobs").stderr)
    assert (states(), mask_for("--time=1h")) == (["queued"] * 3, 69)
    set_fault(gpus, None)
    assert later.line() == "0"
    later.finish()
    output(cli("wait"))
    assert lines_of("order") == ["0", "1", "2"]


def test_a_request_that_cannot_be_met_for_now_holds_nothing_back_and_can_time_out(machine):
    machine("workstation")
    blocker = holder("--only=0")
    patient, hasty = waiter("--only=0,1", "-g2"), waiter("--only=0", "--timeout=3")
    site("exclude = 0")
    patient.says("cannot be met for now")
    blocker.finish()
    assert mask_for("--only=1") == "1"
    assert "back in service" in output(cli("status"))
    late = hasty.finish()
    assert (late.returncode, "never offered" in late.stderr.splitlines()[-1]) == (75, True)


@pytest.fixture
def installed(tmp_path):
    """A copy of the package that a test can take away, and the command that runs only that."""
    place = tmp_path / "site"
    shutil.copytree(Path(gpuselect.__file__).parent, place / "gpuselect")
    start = f"""import sys
sys.path[:] = [{str(place)!r}, *(p for p in sys.path if p != {str(Path(__file__).parents[2])!r})]
from gpuselect._cli.main import main
sys.exit(main())"""
    return place / "gpuselect", [sys.executable, "-P", "-c", start]


@pytest.mark.parametrize("kind", ["--preemptible", "--memory=100%"])
def test_an_upgrade_fails_no_job(driver, installed, kind):
    driver([Card(reserved=0)], live=True)
    package, command = installed
    blocker = holder()
    output(run(*command, "submit", kind, "-f", "-", input="echo a >>runs\necho b >>runs"))
    package.rename(package.with_name("away"))
    # Python would go on to find the package that the tests themselves use.
    package.with_suffix(".py").touch()
    blocker.finish()
    output(cli("wait"))
    assert (lines_of("runs"), [job["attempts"] for job in jobs()]) == (["a", "b"], [1, 1])
    assert not any("Traceback" in Path(job["log"]).read_text() for job in jobs())


@pytest.mark.parametrize(
    "flag", ["--time=1h", "--memory=100%", "--preemptible", "--mps", "--bind-cpu"]
)
def test_an_upgrade_fails_no_waiting_command(driver, installed, flag):
    driver([Card(reserved=0)], live=True)
    package, command = installed
    blocker = holder()
    waiting = Job(*command, "run", flag, "--", "echo", "ran")
    waiting.says("waiting for")
    package.rename(package.with_name("away"))
    package.with_suffix(".py").touch()
    blocker.finish()
    result = waiting.finish()
    assert (output(result), "Traceback" in result.stderr) == ("ran", False)


def test_jobs_that_wait_for_their_own_submissions_do_not_deadlock(one_gpu):
    blocker = holder()
    line = "gpuselect submit --wait -- touch inner"
    program = f"""from gpuselect._cli.main import main
for command in [{line.split()}, *[["true"]] * 17]: main(["submit", "--", *command])"""
    output(run(sys.executable, "-c", program, CUDA_VISIBLE_DEVICES="0"))
    blocker.finish()
    until(lambda: states() == ["done"] * 19)


def test_a_job_whose_shell_is_gone_fails_with_the_reason(one_gpu, tmp_path):
    blocker = holder()
    (shell := tmp_path / "bash").symlink_to(shutil.which("bash"))
    path = f"{tmp_path}:{os.environ['PATH']}"
    submit(lines=["true"], PATH=path, **{"BASH_FUNC_module%%": "() { :; }"})
    shell.unlink()
    blocker.finish()
    waited = cli("wait")
    assert (waited.returncode, f"{shell}: command not found" in waited.stderr) == (1, True)
    assert mask_for() == "0"


def submit_with_a_bug(target, when, lines):
    """The dispatcher is forked without an exec, so it has the bug too."""
    program = f"""import itertools, os, sys, threading
from gpuselect._sweeps import dispatcher, launching, queueing, supervisor
from gpuselect._cli.main import main
def refuse(*_):
    raise PermissionError
def buggy(*arguments, original={target}, calls=itertools.count(), **keywords):
    call = next(calls)
    if os.getpid() != submitter and {when}:
        raise RuntimeError("a bug")
    return original(*arguments, **keywords)
os.execve, {target}, submitter = refuse, buggy, os.getpid()
dispatcher._SECONDS_BETWEEN_READINGS = 0.1
sys.exit(main(["submit", "-f", "-"]))"""
    output(run(sys.executable, "-c", program, input="\n".join(lines)))


def test_a_bug_that_keeps_a_job_from_starting_fails_it_with_the_reason(one_gpu):
    submit_with_a_bug("launching.placement_of", "True", ["true"])
    waited = cli("wait")
    assert (waited.returncode, "a bug" in waited.stderr, mask_for()) == (1, True, "0")


@pytest.mark.parametrize(
    ("target", "when"),
    [
        ("supervisor.JobSupervisor.run", "True"),
        ("queueing.QueueEntry._ask", "call == 1"),
        ("dispatcher.choose_entries", "call == 0"),
        ("threading.Thread.start", "call in (0, 2)"),
    ],
)
def test_a_thread_that_dies_or_cannot_start_leaves_no_job_hanging(one_gpu, target, when):
    submit_with_a_bug(target, when, ["exit 3", "true"])
    until(lambda: states() == ["failed", "done"])
    assert [job.exit_status for job in stored().values()] == [3, 0]


@pytest.mark.parametrize("typo", ["polcy = 'pack'", "[limits\ntime = '1h'", "exclude = 'one'"])
def test_a_typo_in_the_site_file_stops_only_new_claims(one_gpu, tmp_path, monkeypatch, typo):
    monkeypatch.delenv("GPUSELECT_DIR")
    site(folder := f'dir = "{tmp_path}/site"\n')
    submit("--jobs=1", lines=[UNTIL_GO] * 2)
    patient = waiter()
    site(f"{typo}\n{folder}")
    for name in ("status", "history", "metrics"):
        shown = cli(name)
        assert (shown.returncode, os.environ["GPUSELECT_CONFIG"] in shown.stderr) == (0, True)
    assert (len(status()["claims"]), mask_for()) == (1, 2)
    output(cli("cancel", *stored()))
    assert (states(), patient.line()) == (["cancelled"] * 2, "0")


def test_with_a_read_only_home_cancel_ends_jobs_and_they_stay_cancelled(one_gpu, in_namespaces):
    script = """
        mkdir jobs; mount -t tmpfs jobs jobs
        printf '%s\\n' 'echo >>runs; sleep 600' 'echo >>runs' |
            gpuselect submit --retries 1 -f - >&2
        until [ -e runs ]; do sleep 0.05; done
        mount --bind jobs jobs; mount -o remount,bind,ro jobs
        gpuselect cancel --all || exit
        gpuselect run --timeout 30 -- true || exit
        mount -o remount,bind,rw jobs
        gpuselect wait
        gpuselect jobs --json
    """
    result = run(*in_namespaces, "bash", "-c", script)
    assert [job["state"] for job in json.loads(output(result))["jobs"]] == ["cancelled"] * 2
    assert ("Read-only" in result.stderr, lines_of("runs")) == (True, [""])


def test_cancel_finds_the_jobs_of_a_shell_with_another_state_folder(one_gpu, tmp_path):
    submit(lines=[UNTIL_GO] * 20)
    other_shell = {"GPUSELECT_JOBS_DIR": None, "XDG_STATE_HOME": tmp_path / "other"}
    assert f"GPUSELECT_JOBS_DIR={tmp_path}/jobs" in cli("jobs", **other_shell).stderr
    assert "cancelled 20 requests" in cli("cancel", "--all", **other_shell).stderr
    assert states() == ["cancelled"] * 20


def limited(limit, *command, **environment):
    return run("bash", "-c", f'ulimit {limit}; exec "$@"', "-", *command, **environment)


def test_a_soft_limit_on_file_sizes_binds_the_jobs_but_not_their_journal(one_gpu):
    lines = "true\n" * 5 + "head -c 3000 /dev/zero >large"
    limited("-S -f 2", "gpuselect", "submit", "--wait", "-f", "-", input=lines)
    assert [job["exit_status"] for job in jobs()] == [0] * 5 + [153]
    assert Path("large").stat().st_size == 2048


def test_a_hard_limit_on_file_sizes_is_named_and_another_shell_can_go_on(one_gpu):
    refused = limited("-f 16", "gpuselect", "submit", "-f", "-", input="true\n" * 100)
    assert (refused.returncode, "ulimit -f" in refused.stderr, states()) == (2, True, [])
    output(limited("-f 16", "gpuselect", "submit", "--retries=40", "--", "false"))
    until(lambda: not dispatchers())
    assert "ulimit -f" in limited("-f 16", "gpuselect", "jobs").stderr
    assert (states(), dispatchers()) == (["queued"], [])
    assert (cli("wait").returncode, jobs()[0]["attempts"]) == (1, 41)


@pytest.mark.parametrize("dispatcher_lives", [True, False])
def test_another_machine_of_the_same_name_leaves_the_jobs_alone(
    one_gpu, in_namespaces, dispatcher_lives
):
    submit(lines=[f"echo >>runs; {UNTIL_GO}"] * 2)
    until(lambda: lines_of("runs"))
    if not dispatcher_lives:
        kill(*dispatchers())
    # A file server shows a socket to every machine, but only its own machine can connect to it.
    (socket,) = Path(jobs_path(os.environ)).glob("*.socket")
    Path("boot").write_text(str(uuid.uuid4()))
    script = f"""mount --bind boot /proc/sys/kernel/random/boot_id; mount --bind boot {socket}
        GPUSELECT_DIR=its-own gpuselect status"""
    assert "another machine" in run(*in_namespaces, "bash", "-ec", script).stderr
    assert states() == ["running", "queued"]
    Path("go").touch()
    output(cli("wait"))
