"""--mps on the stand-in driver. tests/gpu/test_mps.py has the shared checks meet a real server."""

import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import gpuselect
from gpuselect._base import proc
from gpuselect._mps import control, server
from gpuselect._mps.control import shows_shared_fault
from gpuselect._store.claim_files import end_claim
from gpuselect._store.folder import Folder
from gpuselect._store.scan import scan
from tests import mps_checks
from tests.accounts import needs_root
from tests.releases import LAST_RELEASE, extract
from tests.standin import Card, mps
from tests.supervisor.helpers import LINE
from tests.support import MIB, Job, cli, holder, output, python, run, status
from tests.sweeps.helpers import UNTIL_GO, jobs, kill, lines_of, submit, until

BUSY = [sys.executable, str(Path(__file__).parents[1] / "gpu/programs/busy.py")]
SHOW = ["sh", "-c", "echo ${CUDA_MPS_PIPE_DIRECTORY:-none}"]


@pytest.fixture(autouse=True)
def programs(claims_dir, tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    mps.install(folder)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    yield folder
    (tmp_path / "stop").touch()


@pytest.mark.parametrize("check", mps_checks.ALL, ids=lambda check: check.__name__)
def test_under_the_stand_in(check, driver):
    driver([Card()], live=True)
    check(BUSY)
    Path("stop").touch()
    mps_checks.wait_until_nothing_is_left()


def under_mps(*flags, **environment):
    return cli("run", "--mps", *flags, "--", *SHOW, **environment)


def test_each_gpu_of_a_sweep_or_a_launch_has_a_server_of_its_own(driver):
    cards = driver([Card(), Card()], live=True).cards
    line = f"echo $CUDA_VISIBLE_DEVICES $CUDA_MPS_PIPE_DIRECTORY >>seen; {UNTIL_GO}"
    submit("--mps", "--memory=50%", lines=[line] * 4)
    until(lambda: len(lines_of("seen")) == 4)
    Path("go").touch()
    output(cli("mpirun", "--mps", "-n", 4, "--oversubscribe", "sh", "-c", line))
    pairs = Counter(tuple(each.split()) for each in lines_of("seen"))
    assert (list(pairs.values()), len({pipes for _, pipes in pairs})) == ([2] * 4, 4)
    assert {mask for mask, _ in pairs} == {card.uuid for card in cards}


@pytest.mark.parametrize(
    "command", [["run", "-g2", "--"], ["mpirun", "--mask=job", "-n", 2, "--oversubscribe"]]
)
def test_a_process_that_sees_two_gpus_has_one_server_for_both(driver, command):
    cards = driver([Card(), Card()], live=True).cards
    job = Job("gpuselect", command[0], "--mps", "--memory=2G", *command[1:], *BUSY, "a")
    variables = proc.environment(mps_checks.pid_of("a"))
    (daemon,) = mps_checks.daemons()
    masks = (each["CUDA_VISIBLE_DEVICES"] for each in (variables, proc.environment(daemon)))
    assert [set(mask.split(",")) for mask in masks] == [{card.uuid for card in cards}] * 2
    assert status()["unclaimed"] == []
    Path("stop").touch()
    output(job.finish())


@pytest.mark.parametrize(
    ("card", "flags", "reason"),
    [
        (Card(slices=[Card()]), [], "GPU 0:0 is a MIG slice"),
        (Card(capability=(6, 1)), [], "older than compute capability 7.0"),
        (Card(), ["--machine=dgx-a100"], "only described"),
        (Card(), [], "is not on PATH"),
        (Card(), [], "it did not start (no licence)"),
    ],
)
def test_where_there_can_be_no_server_the_job_goes_on(driver, programs, card, flags, reason):
    driver([card])
    program = programs / "nvidia-cuda-mps-control"
    program.write_text("#!/bin/sh\necho no licence; exit 1")
    if "PATH" in reason:
        program.unlink()
        if shutil.which(program.name):
            pytest.skip("this machine has NVIDIA's program")
    ranks = cli("mpirun", "--mps", *flags, "--memory=1G", "-n", 2, "--oversubscribe", *SHOW)
    for result in (under_mps("--memory=1G", *flags), ranks):
        assert set(output(result).split()) == {"none"}
        assert (result.stderr.count("without a private MPS"), reason in result.stderr) == (1, True)


def test_a_sweep_says_once_that_there_can_be_no_server(driver):
    driver([Card(capability=(6, 1))])
    result = cli("submit", "--mps", "--wait", "-f", "-", input="true\ntrue")
    logs = [output(cli("logs", each)) for each in output(result).split()]
    assert (result.stderr.count("without a private MPS"), logs) == (1, ["", ""])


def test_the_sites_own_server_is_used_and_left_alone(driver):
    uuid = driver([Card()], live=True).cards[0].uuid
    with tempfile.TemporaryDirectory(dir="/tmp") as pipes:
        site = {"CUDA_MPS_PIPE_DIRECTORY": pipes}
        daemon = Job("nvidia-cuda-mps-control", "-f", CUDA_VISIBLE_DEVICES=uuid, **site)
        until(Path(pipes, "control").exists)
        result = under_mps(**site)
        assert (output(result), "is left alone" in result.stderr) == (pipes, True)
        assert mps_checks.daemons() == [daemon.pid]

        output(run("nvidia-cuda-mps-control", input="quit\n", **site))
        daemon.finish()
        result = under_mps(**site)
        assert os.listdir(pipes) == ["control"]
        assert ("gpuselect-mps" in output(result), result.stderr) == (True, "")


def test_a_folder_that_others_can_enter_is_not_used(monkeypatch, tmp_path):
    (tmp_path / "open").mkdir(mode=0o755)
    monkeypatch.setattr(server, "private_folders", lambda _: str(tmp_path / "open"))
    with pytest.raises(OSError, match="yours alone"):
        server._own_folders()


@pytest.mark.parametrize("command", ["run", "submit", "bind", "mpirun"])
def test_it_cannot_go_with_preemptible(command):
    result = cli(command, "--mps", "--preemptible", "--", "true")
    assert (result.returncode, "cannot pause a job under MPS" in result.stderr) == (2, True)


def test_the_keyword_is_refused_where_it_cannot_work(one_gpu):
    for attempt, words in (
        (lambda: gpuselect.GpuProcessPool(mps=True, preemptible=True), "cannot pause"),
        (lambda: gpuselect.submit("true", mps=True, gpus=0), "without GPUs"),
        (lambda: gpuselect.GpuThreadPool(mps=True), "no option 'mps'"),
    ):
        with pytest.raises(gpuselect.UsageError, match=words):
            attempt()
    assert status()["claims"] == []


def test_only_the_jobs_under_the_server_cannot_be_paused(driver):
    driver([Card()], live=True)
    Job("gpuselect", "run", "--mps", "--memory=2G", "--", *BUSY, "a")
    mps_checks.pid_of("a")
    assert holder("--memory=2G", "--preemptible").mask == "0"
    served, plain = status()["claims"]
    assert (plain["preemptible"], plain["pause_refusal"]) == (True, None)
    assert "under MPS" in cli("pause", served["id"]).stderr


@pytest.mark.exhaustive
def test_a_job_that_keeps_failing_with_a_cuda_error_ends_up_without_mps(driver):
    driver([Card()], live=True)
    faults = {"shared": "an illegal memory access", "own": "device-side assert triggered"}
    lines = [f"{SHOW[2]} >>{name}; echo CUDA error: {faults[name]}; exit 1" for name in faults]
    ids = submit("--mps", "--retries=1", lines=lines)
    assert cli("wait").returncode == 1
    without = [[each == "none" for each in lines_of(name)] for name in faults]
    assert without == [[False, False, True, True], [False, False]]
    assert "run again without MPS" in output(cli("logs", ids[0]))


@pytest.mark.exhaustive
def test_a_job_that_a_faulted_server_keeps_refusing_ends_up_without_it(driver):
    driver([Card()], live=True)
    mps_checks.sweep(BUSY, "abc")
    # The server accepts nobody while one of the clients that met the fault is still there.
    os.kill(lingering := mps_checks.pid_of("c"), signal.SIGSTOP)
    kill(mps_checks.pid_of("a"))
    again = mps_checks.pid_of("b", attempt=2)
    assert "CUDA_MPS_PIPE_DIRECTORY" not in proc.environment(again)
    os.kill(lingering, signal.SIGCONT)
    mps_checks.pid_of("c", attempt=2)
    assert mps_checks.finish() == [("failed", 1), ("done", 3), ("done", 2)]


def test_a_job_whose_claim_is_released_keeps_its_server(driver):
    driver([Card()], live=True)
    job = Job("gpuselect", "run", "--mps", "--", *BUSY, "a")
    pipes = proc.environment(mps_checks.pid_of("a"))["CUDA_MPS_PIPE_DIRECTORY"]
    with Folder(os.environ["GPUSELECT_DIR"]) as folder:
        end_claim(folder, scan(folder).claims[0])
    output(under_mps())
    assert list(control.clients(pipes)) == [job.pid]
    Path("stop").touch()
    output(job.finish())
    mps_checks.wait_until_nothing_is_left()


def test_a_server_that_has_lost_supervisor_and_deputy_is_stopped_too(driver):
    driver([Card()], live=True)
    job = Job("gpuselect", "run", "--mps", "--", *BUSY, "a")
    mps_checks.pid_of("a")
    kill(*mps_checks.processes("sh"), *mps_checks.processes("gpuselect-mps"))
    Path("stop").touch()
    output(job.finish())
    mps_checks.wait_until_nothing_is_left()


def test_an_ended_claim_leaves_no_server_in_its_environment(driver):
    driver([Card()], live=True)
    dump = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    left = json.loads(output(cli("run", "--mps", "--memory=1G", "--", *dump)))
    until(lambda: not status()["claims"])
    later = json.loads(output(cli("run", "--", *dump, **left)))
    names = [[name for name in each if "CUDA_MPS" in name] for each in (left, later)]
    assert list(map(len, names)) == [2, 0]


def test_the_last_release_honours_the_claims_of_such_a_sweep(driver, tmp_path):
    driver([Card()], live=True)
    earlier = {"PYTHONPATH": extract(LAST_RELEASE, tmp_path / "0.3") or pytest.skip("no history")}
    mps_checks.sweep(BUSY, "a")
    command = [sys.executable, "-P", "-m", "gpuselect"]
    assert run(*command, "run", "--timeout=0", "--", "true", **earlier).returncode == 75
    assert mps_checks.finish() == [("done", 1)]


def test_jobs_that_follow_each_other_take_no_server_for_a_stranger(driver):
    driver([Card()], live=True)
    Path("stop").touch()
    ids = submit("--mps", "--wait", lines=[shlex.join([*BUSY, "a"])] * 4)
    assert [output(cli("logs", each)) for each in ids] == [""] * 4


def test_measured_budgets_include_the_server_and_become_the_drivers_limits(driver):
    driver([Card(utilization=50)], live=True)
    line = f"echo ${{CUDA_MPS_PINNED_DEVICE_MEM_LIMIT#*=}} >>limits; {shlex.join(BUSY)} a"
    submit("--mps", "--memory=auto", lines=[line] * 2)
    mps_checks.pid_of("a", attempt=2)
    assert len(mps_checks.servers()) == 1
    first, second = jobs()
    assert first["memory_peak"] > mps.SERVER_MEMORY
    assert lines_of("limits") == ["", f"{second['memory'] // MIB}M"]
    assert mps_checks.finish() == [("done", 1)] * 2


@needs_root
def test_root_talks_to_a_users_daemon_as_that_user(public, monkeypatch):
    program = public / "nvidia-cuda-mps-control"
    program.write_text("#!/bin/sh\nid -u; echo 100.0")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(public), prepend=os.pathsep)
    os.chown(public / "claims", 60001, 60001)
    assert control.ask(str(public / "claims" / "pipes"), "ps") == ["60001"]


def test_a_worker_that_meets_a_shared_fault_is_replaced(driver):
    driver([Card()], live=True)
    code = """
        import os, gpuselect
        with gpuselect.GpuProcessPool(mps=True) as pool:
            for error in ("out of memory", "unspecified launch failure", "none"):
                print(pool.submit(os.getpid).result())
                assert pool.submit(exec, f"raise RuntimeError({error!r})").exception()
    """
    first, second, third = output(python(code)).split()
    assert first == second != third


def test_a_launch_or_a_pool_with_more_clients_than_a_server_takes_is_refused(monkeypatch):
    ranks = ["--local-size=49", "--ranks-per-gpu=49", "--dry-run"]
    assert "takes 48 clients, and not 49" in cli("bind", "--mps", *ranks).stderr
    assert cli("bind", *ranks).returncode == 0
    code = "import gpuselect; gpuselect.GpuProcessPool(workers_per_gpu=13, mps=True).submit(id, 0)"
    assert "takes 12 clients" in python(code, CUDA_DEVICE_MAX_CONNECTIONS=8).stderr


@pytest.mark.parametrize(
    ("text", "is_shared"),
    [
        ("RuntimeError: CUDA error: an illegal instruction was encountered", True),
        ("cuCtxSynchronize: CUDA_ERROR_ILLEGAL_INSTRUCTION", True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", True),
        ("CUDA error: the hardware resources required to support device connections have", True),
        ("CUDA error: hardware stack error", True),
        ("CUDA error: operation not supported on global/shared address space", True),
        ("cudaErrorInvalidPc: invalid program counter", True),
        ("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", True),
        ("CUDA_ERROR_CDP_NOT_SUPPORTED", True),
        ("line 1: 77 Illegal instruction (core dumped) ./app", False),
        ("Fatal Python error: Illegal instruction", False),
        ("RuntimeError: browser launch failed", False),
        ("runtime error: load of misaligned address 0x7f", False),
    ],
)
def test_a_servers_fault_is_told_from_the_processors(text, is_shared):
    assert shows_shared_fault(text) == is_shared


def test_a_hard_limit_on_file_locks_is_named_by_the_job_and_by_doctor():
    limited = ["bash", "-c", 'ulimit -x 100; exec gpuselect "$@"', "-"]
    assert "`ulimit -x`" in run(*limited, "run", "--mps", "--", "true").stderr
    assert "`ulimit -x`" in " ".join(run(*limited, "doctor").stdout.split())


@pytest.mark.exhaustive
def test_the_deputy_does_not_take_a_busy_daemon_for_one_without_clients(driver):
    driver([Card()], live=True)
    job = Job("gpuselect", "run", "--mps", "--", *BUSY, "a")
    pipes = Path(proc.environment(mps_checks.pid_of("a"))["CUDA_MPS_PIPE_DIRECTORY"])
    (pipes / "busy").touch()
    kill(*mps_checks.processes("gpuselect-mps"))
    until(lambda: len(lines_of(pipes / "busy")) > 1)
    (pipes / "busy").unlink()
    assert job.pid in control.clients(str(pipes))
    Path("stop").touch()
    assert job.finish().returncode == 0
    mps_checks.wait_until_nothing_is_left()


@pytest.mark.exhaustive
def test_a_hung_daemon_costs_other_jobs_nothing(driver):
    driver([Card()], live=True)
    mps_checks.sweep(BUSY, "abc")
    submit("--memory=2G", lines=[LINE])
    until(lambda: lines_of("pids"))
    (daemon,) = mps_checks.daemons()
    os.kill(daemon, signal.SIGSTOP)
    try:
        cancel = Job("gpuselect", "cancel", "--all")
        assert until(lambda: lines_of("checkpoint")) == ["saved"]
        # The daemon is still being waited for.
        assert proc.find(mps_checks.pid_of("a"))
    finally:
        os.kill(daemon, signal.SIGCONT)
    assert cancel.finish().returncode == 0
