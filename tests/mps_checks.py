"""What --mps must do, with a real server and with the stand-in alike.

Each check runs in an empty folder with one GPU, and gets a command like gpu/programs/busy.py.
"""

import os
import shlex
import signal
import sys
from pathlib import Path

import pytest

from gpuselect._base import proc
from gpuselect._mps import control
from tests.support import GIB, Job, cli, output, run, status
from tests.sweeps.helpers import jobs, kill, lines_of, states, submit, until

ALL = []
# The pipe folders that jobs have been seen to use.
_folders = set()
ALLOCATE = """
import sys
from cuda.bindings import driver as cuda
def allocate(gibibytes):
    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
    return cuda.cuMemAlloc(gibibytes * 2**30)[0].name
"""


def check(function):
    ALL.append(function)
    return function


def fault_check(function):
    ALL.append(pytest.param(function, marks=pytest.mark.exhaustive))
    return function


def processes(name):
    """The PIDs of those with this name that this test has started."""
    here = os.environ["PYTEST_CURRENT_TEST"].partition(" ")[0]
    return [
        pid
        for pid in proc.all_pids()
        if proc.program_name(pid) == name
        and proc.environment(pid).get("PYTEST_CURRENT_TEST", "").startswith(f"{here} ")
        and proc.find(pid)
    ]


def of_mps(argument):
    named = processes("nvidia-cuda-mps")
    return [pid for pid in named if argument in proc.read(pid, "cmdline")]


def servers():
    return of_mps("mps-server")


def daemons():
    return of_mps("\0-f\0")


def wait_until_nothing_is_left():
    until(lambda: not (servers() or daemons() or processes("gpuselect-mps")))
    until(lambda: not any(map(os.path.exists, _folders)))
    _folders.clear()


def pid_of(name, attempt=1):
    pid = int(until(lambda: lines_of(name)[attempt - 1 :])[0])
    _folders.update(filter(None, [proc.environment(pid).get("CUDA_MPS_PIPE_DIRECTORY")]))
    return pid


def sweep(busy, names):
    """Returns the jobs' IDs once they all compute. A name can begin with variables."""
    lines = [f"{' '.join(n.split()[:-1])} {shlex.join(busy)} {n.split()[-1]}" for n in names]
    ids = submit("--mps", "--memory=2G", lines=lines)
    for name in names:
        pid_of(name.split()[-1])
    return ids


def finish():
    """Let the sweep end. Returns each job's state and its number of attempts."""
    Path("stop").touch()
    cli("wait")
    return [(job["state"], job["attempts"]) for job in jobs()]


@check
def the_driver_refuses_memory_past_the_budget(_):
    code = f"{ALLOCATE}print(allocate(1), allocate(4))"
    result = cli("run", "--mps", "--memory=4G", "--", sys.executable, "-c", code)
    assert (output(result), result.stderr) == ("CUDA_SUCCESS CUDA_ERROR_OUT_OF_MEMORY", "")
    result = cli("run", "--mps", "--memory=4G", "--no-enforce", "--", sys.executable, "-c", code)
    assert output(result) == "CUDA_SUCCESS CUDA_SUCCESS"


@check
def a_sweep_shares_a_server_that_other_jobs_do_not(busy):
    sweep(busy, "ab")
    other = Job("gpuselect", "run", "--mps", "--memory=2G", "--", *busy, "c")
    plain = Job("gpuselect", "run", "--memory=2G", "--", *busy, "d")
    pid_of("c"), pid_of("d")
    assert len(servers()) == 2
    seen = status()
    assert sorted(claim["mps"] for claim in seen["claims"]) == [False, True, True, True]
    assert seen["unclaimed"] == []
    used = {claim["pid"]: claim["memory_used"] for claim in seen["claims"]}
    own = {each["pid"]: each["memory"] for each in seen["gpus"][0]["processes"]}
    assert (own[other.pid] < used[other.pid] < GIB, used[plain.pid]) == (True, own[plain.pid])
    assert output(cli("status")).count("MPS") == 2
    assert "2 private MPS servers" in " ".join(cli("doctor").stdout.split())
    assert finish() == [("done", 1)] * 2
    assert (other.finish().stderr, plain.finish().stderr) == ("", "")


@check
def the_jobs_that_we_end_leave_their_neighbours_unharmed(busy):
    stubborn = "IGNORES=1 stubborn"
    ids = sweep(busy, ["plain", "SAVES=saved saver", "stopped", stubborn, "timed", "neighbour"])
    os.kill(pid_of("stopped"), signal.SIGSTOP)
    output(cli("cancel", *ids[:4]))
    output(cli("update", ids[4], "--time=1s"))
    until(lambda: states()[4] == "failed")
    assert lines_of("saved") == ["saved 7"]
    assert finish() == [("cancelled", 1)] * 4 + [("failed", 1), ("done", 1)]


@fault_check
def a_job_that_is_ended_while_the_daemon_is_busy_harms_no_neighbour(busy):
    ids = sweep(busy, "abcdef")
    cancels = [Job("gpuselect", "cancel", each) for each in ids[:5]]
    assert [each.finish().returncode for each in cancels] == [0] * 5
    assert finish() == [("cancelled", 1)] * 5 + [("done", 1)]


@fault_check
def a_sweep_starts_no_more_jobs_than_its_server_takes(busy):
    lines = [f"{shlex.join(busy)} pids"] * 5
    submit("--mps", "--memory=2G", lines=lines, CUDA_DEVICE_MAX_CONNECTIONS=32)
    pid_of("pids", attempt=3)
    until(lambda: status()["waiting"])
    assert states() == ["running"] * 3 + ["queued"] * 2
    assert finish() == [("done", 1)] * 5


@check
def the_server_has_every_cpu_and_its_log_is_kept(busy):
    one_cpu = ["taskset", "-c", min(os.sched_getaffinity(0))]
    job = Job(*one_cpu, "gpuselect", "run", "--mps", "--", *busy, "a")
    pipes = Path(proc.environment(pid_of("a"))["CUDA_MPS_PIPE_DIRECTORY"])
    for pid in (*daemons(), *servers()):
        assert os.sched_getaffinity(pid) >= os.sched_getaffinity(0)
    Path("stop").touch()
    job.finish()
    wait_until_nothing_is_left()
    log = pipes.with_name(f"{pipes.name.partition('-')[0]}.log")
    assert "Starting control daemon" in log.read_text()


@fault_check
def the_neighbours_of_a_killed_job_run_again(busy):
    ids = sweep(busy, "abc")
    kill(pid_of("a"))
    # Under NVIDIA's own server, about one kill in twenty harms nobody.
    if "STANDIN_STATE" in os.environ:
        pid_of("b", attempt=2), pid_of("c", attempt=2)
    until(lambda: states()[0] == "failed")
    results = finish()
    assert [state for state, _ in results] == ["failed", "done", "done"]
    assert ("MPS server" in output(cli("logs", ids[1]))) == (results[1][1] == 2)


@fault_check
def the_neighbour_of_a_job_that_exits_with_kernels_in_flight_runs_again(busy):
    sweep(busy, ["LEAVES=leave a", "b"])
    Path("leave").touch()
    pid_of("b", attempt=2)
    assert finish() == [("done", 1), ("done", 2)]


@fault_check
def a_stopped_client_loses_its_context_like_any_other(busy):
    sweep(busy, "ab")
    stopped = proc.find(pid_of("a"))
    pipes = proc.environment(stopped.pid)["CUDA_MPS_PIPE_DIRECTORY"]
    os.kill(stopped.pid, signal.SIGSTOP)
    until(lambda: proc.state(stopped) == "T")
    control.end_contexts([stopped], [pipes], set())
    until(lambda: not proc.find(stopped.pid))
    assert pid_of("b") in control.clients(pipes)
    assert finish()[1] == ("done", 1)


@fault_check
def the_jobs_of_a_killed_server_run_again(busy):
    sweep(busy, "ab")
    kill(*servers())
    pid_of("a", attempt=2), pid_of("b", attempt=2)
    assert [state for state, _ in finish()] == ["done", "done"]


@fault_check
def a_killed_daemon_is_replaced_and_its_jobs_run_again(busy):
    sweep(busy, "ab")
    kill(*(killed := daemons()))
    until(lambda: daemons() not in ([], killed))
    pid_of("a", attempt=2), pid_of("b", attempt=2)
    assert [state for state, _ in finish()] == ["done", "done"]


@fault_check
def nothing_is_left_when_all_of_gpuselect_is_killed(busy):
    job = Job("gpuselect", "run", "--mps", "--", *busy, "a")
    pid_of("a")
    kill(*processes("gpuselect-mps"), *processes("gpuselect-watch"))
    Path("stop").touch()
    assert job.finish().returncode == 0


@fault_check
def a_client_that_misses_its_server_is_noticed(busy):
    job = Job("gpuselect", "run", "--mps", "--", "env", "CUDA_MPS_PIPE_DIRECTORY=.", *busy, "a")
    assert f"process {job.pid} " in job.says("without its MPS server")


@check
def the_ranks_of_a_launch_share_a_server(busy):
    launch = Job(
        "gpuselect", "mpirun", "--mps", "--memory=2G", "-n", 3, "--oversubscribe", *busy, "a"
    )
    ranks = {pid_of("a", attempt) for attempt in (1, 2, 3)}
    seen = status()
    assert (len(servers()), seen["unclaimed"]) == (1, [])
    assert {claim["pid"] for claim in seen["claims"] if claim["mps"]} == ranks
    Path("stop").touch()
    result = launch.finish()
    assert (result.returncode, "MPS" in result.stderr) == (0, False)


@check
def the_workers_of_a_pool_have_their_budgets_enforced(_):
    Path("pool.py").write_text(f"""{ALLOCATE}
from gpuselect import GpuProcessPool
if __name__ == "__main__":
    with GpuProcessPool(workers_per_gpu=2, memory="4G", mps=True) as pool:
        print(*pool.map(allocate, [5, 1, 5]))
""")
    result = run(sys.executable, "pool.py")
    refused = "CUDA_ERROR_OUT_OF_MEMORY"
    assert (output(result).split(), result.stderr) == ([refused, "CUDA_SUCCESS", refused], "")


@check
def a_claim_inside_the_job_uses_its_server(busy):
    code = f"{ALLOCATE}import gpuselect\nwith gpuselect.claim_best_gpu(): print(allocate(5))"
    result = cli("run", "--mps", "--memory=4G", "--", sys.executable, "-c", code)
    assert (output(result), result.stderr) == ("CUDA_ERROR_OUT_OF_MEMORY", "")
