"""A claim lasts as long as its work, and its limits do too."""

import os
import signal

import pytest

from gpuselect._base import proc
from gpuselect._store.folder import Folder
from gpuselect._store.scan import scan
from tests import releases
from tests.accounts import as_user, needs_root
from tests.standin import Card, Driver
from tests.supervisor.helpers import use
from tests.support import (
    GIB,
    MIB,
    Job,
    cli,
    mask_for,
    output,
    run,
    status,
    supervisors,
    until,
    wait_for_exit,
    waiter,
)
from tests.sweeps.helpers import kill

# subprocess closes the claim's files in the child, so nothing but its memory shows that it works.
PARENT = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid, flush=True); input()"
BUSY = "'sh', '-c', 'while :; do :; done'"


def killed_parent(gpus, *request, size=30 * GIB):
    job = Job("gpuselect", "run", *request, "--", "python", "-c", PARENT)
    job.child = int(job.line())
    use(gpus, job.child, size)
    job.kill()
    return job


def supervisor_of(claims_dir):
    until(lambda: list(claims_dir.glob("*.watch")))
    (pid,) = (int(each.name) for each in supervisors(claims_dir))
    return pid


def test_a_killed_commands_child_keeps_its_claim_and_can_be_cancelled(gpus):
    job = killed_parent(gpus)
    assert (mask_for(), mask_for("--memory=1G")) == (75, 75)
    (claim,) = status()["claims"]
    assert (claim["pid"], claim["memory_used"]) == (job.child, 30 * GIB)
    patient = waiter()
    output(cli("cancel", claim["id"]))
    use(gpus, job.child, 0)
    assert (proc.find(job.child), patient.line()) == (None, "0")


def test_the_time_limit_reaches_what_a_command_has_left(gpus):
    job = killed_parent(gpus, "--time=3s")
    job.says("time limit of 3s")
    wait_for_exit(job.child)


def test_a_child_that_is_still_starting_up_keeps_the_claim(gpus):
    job = Job("gpuselect", "run", "--", "python", "-c", PARENT.replace("'sleep', '600'", BUSY))
    child = int(job.line())
    job.kill()
    patient = waiter()
    assert status()["claims"][0]["pid"] == child
    kill(child)
    assert patient.line() == "0"


def test_a_child_with_only_a_context_keeps_nothing(gpus):
    job = killed_parent(gpus)
    patient = waiter()
    use(gpus, job.child, 600 * MIB)
    assert (patient.line(), bool(proc.find(job.child))) == ("0", True)


def test_a_child_that_reaches_the_gpu_only_later_keeps_it_too(gpus, claims_dir):
    job = killed_parent(gpus, size=0)
    until(lambda: not list(claims_dir.glob("*.claim")))
    use(gpus, job.child, 30 * GIB)
    assert mask_for() == 75
    output(cli("cancel", "--all"))
    assert proc.find(job.child) is None


def test_a_killed_python_claims_child_keeps_the_claim_without_a_supervisor(gpus):
    job = Job("python", "-c", f"import gpuselect; gpuselect.claim_best_gpu().acquire(); {PARENT}")
    child = int(job.line())
    use(gpus, child, 30 * GIB)
    job.kill()
    assert mask_for("--memory=1G") == 75
    output(cli("cancel", "--all"))
    assert proc.find(child) is None


@needs_root
def test_an_expired_reservation_tells_its_shell_and_its_program_keeps_the_gpu(
    standin_libraries, public, monkeypatch
):
    gpus = Driver(standin_libraries, public / "driver.state", [Card()])
    monkeypatch.setenv("STANDIN_STATE", gpus.environment["STANDIN_STATE"])
    job = Job("bash", "-c", 'eval "$(gpuselect reserve --for 1h)"; sleep 600 & echo $!; read _')
    program = int(job.line())
    use(gpus, program, 30 * GIB)
    output(cli("reserve", "--extend", status()["claims"][0]["id"], "--for=0.1s"))
    job.says("has expired")
    request = as_user(61001, "run", "--timeout=0", "--min-free=1G", "--", "true")
    assert (run(*request).returncode, mask_for(), mask_for("--memory=40G")) == (75, 75, "0")
    os.kill(program, signal.SIGKILL)
    use(gpus, program, 0)
    assert mask_for() == "0"


def test_a_released_claims_memory_is_given_to_nobody(gpus):
    job = Job("gpuselect", "run", "--", "sh", "-c", "echo; read _")
    job.line()
    use(gpus, job.pid, 30 * GIB)
    output(cli("release", status()["claims"][0]["id"]))
    assert (status()["claims"], mask_for(), mask_for("--memory=40G")) == ([], 75, "0")


@pytest.mark.parametrize("kills_deputy", [False, True])
def test_a_job_whose_supervisor_was_killed_gets_its_time_limit_back(claims_dir, kills_deputy):
    job = Job("gpuselect", "run", "--time=3s", "--", "sh", "-c", "echo; read _")
    job.line()
    first = supervisor_of(claims_dir)
    deputies = until(lambda: proc.children(first))
    kill(*deputies * kills_deputy, first)
    if kills_deputy:
        status()
    job.says("time limit of 3s")
    assert job.process.wait() == -signal.SIGTERM


@pytest.mark.exhaustive
def test_release_0_3_honours_a_claim_that_is_kept_for_leftovers(gpus, claims_dir, tmp_path):
    if (earlier := releases.extract(releases.LAST_RELEASE, tmp_path / "0.3")) is None:
        pytest.skip("this checkout lacks that release")
    killed_parent(gpus)
    with Folder(str(claims_dir)) as folder:
        until(lambda: scan(folder).claims)
    assert mask_for(PYTHONPATH=earlier) == 75
