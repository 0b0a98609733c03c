"""Each command and each extra, once. `make test-conda` and `make test-lowest` run only these."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from gpuselect._cli.main import COMMANDS
from tests.accounts import needs_root
from tests.pausing.helpers import PROGRAM, works
from tests.standin import Card
from tests.support import Job, cli, holder, output, python, run, status, waiter

pytestmark = pytest.mark.afresh


@pytest.fixture(autouse=True)
def gpus(driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
    return driver([Card(), Card()], live=True)


def test_every_command_is_tried_here():
    source = Path(__file__).read_text()
    tried = [name for name in COMMANDS if f'"{name}"' in source or f"gpuselect {name}" in source]
    assert tried == list(COMMANDS)


def test_running_waiting_and_looking():
    first = holder("-g2", "--label=first")
    second = waiter("--memory=1G")
    for name in ("status", "metrics"):
        assert "first" in output(cli(name))
    first.finish()
    assert second.line() == "0"
    assert "chosen" in output(cli("pick"))
    assert "first" in output(cli("history"))
    assert "Stand-in A100" in output(cli("query"))
    assert "driver" in cli("doctor").stdout
    assert "submit" in output(cli("completion", "bash"))


def test_shells_and_reservations():
    script = """
        eval "$(gpuselect env)"; echo $CUDA_VISIBLE_DEVICES; eval "$(gpuselect release)"
        eval "$(gpuselect reserve --for 1h -g 2)"; echo $CUDA_VISIBLE_DEVICES
    """
    assert output(run("bash", "-ec", script)).split() == ["0", "0,1"]


@needs_root
def test_a_drain():
    drain_id = output(cli("drain", "--only=0"))
    assert holder().mask == "1"
    output(cli("release", drain_id))
    assert holder().mask == "0"


def test_python_claims_and_pools():
    code = """
        import gpuselect
        with gpuselect.claim_best_gpu(memory="2G") as gpu:
            print(gpu.torch_device, gpuselect.read_memory().total > 0)
        with gpuselect.GpuProcessPool(gpus=2) as pool:
            print(pool.submit(gpuselect.current_gpu).result().name)
    """
    assert output(python(code)).splitlines() == ["cuda:0 True", "Stand-in A100"]


def test_workers_of_a_fork_server():
    """It is the default from Python 3.14, and gpuselect relies on its private fields."""
    code = """
        import gpuselect, multiprocessing, os
        def pool(): return multiprocessing.get_context("forkserver").Pool(1)
        def mask_in(pool): return pool.apply(os.getenv, ["CUDA_VISIBLE_DEVICES"])
        with pool() as earlier:
            for only in "10":
                with gpuselect.claim_best_gpu(only=only), pool() as inside:
                    print(mask_in(inside))
            with pool() as after:
                print(mask_in(after), mask_in(earlier))
    """
    assert output(python(code)).splitlines() == ["1", "0", "None None"]


@pytest.mark.parametrize("kind", ["--memory=auto", "--preemptible"])
def test_a_sweep(kind):
    lines = "echo first | tee log\ntest -e mended"
    first, second = cli("submit", kind, "--wait", "-f", "-", input=lines).stdout.split()
    assert output(cli("logs", first)) == "first"
    Path("mended").touch()
    output(cli("update", second, "--priority=1"))
    assert output(cli("retry", "--failed")) == second
    output(cli("wait"))
    output(cli("cancel", output(cli("submit", kind, "--", "sleep", "600"))))
    states = [job["state"] for job in json.loads(output(cli("jobs", "--json")))["jobs"]]
    assert states == ["done", "done", "cancelled"]
    assert "deleted 3 jobs" in cli("clean", "--older-than=0").stderr


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_a_line_that_activates_an_environment(tmp_path):
    (tmp_path / "b" / "conda-meta").mkdir(parents=True)
    line = f"micromamba activate {tmp_path}/b; printenv CONDA_PREFIX CUDA_VISIBLE_DEVICES"
    job_id = output(cli("submit", "--wait", "-f", "-", input=line))
    assert output(cli("logs", job_id)).split() == [f"{tmp_path}/b", "0"]


def test_pausing():
    job = Job("gpuselect", "run", "--", *PROGRAM, 1)
    job.line()
    (claim,) = status()["claims"]
    output(cli("pause", claim["id"]))
    holder("-g2").finish()
    output(cli("resume", claim["id"]))
    assert works(job)


def test_a_launch_with_its_tables_and_its_plot():
    job = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES; echo to-stderr >&2"]
    launch = cli("mpirun", "--plot=ranks.png", "-n", 2, *job)
    assert sorted(output(launch).split()) == ["0", "1"]
    assert (launch.stderr.count("to-stderr"), "Peak" in launch.stderr) == (2, True)
    assert Path("ranks.png").read_bytes().startswith(b"\x89PNG")


def test_ranks_that_are_bound_to_cpus_or_use_mpi4py():
    pinned = ["taskset", "-c", min(os.sched_getaffinity(0))]
    shown = output(run("mpirun", "-n", 2, *pinned, "gpuselect", "bind", "--dry-run"))
    assert shown.count("local rank") == 2
    code = (
        "from mpi4py import MPI; import gpuselect\n"
        "with gpuselect.claim_rank_gpu(MPI.COMM_WORLD) as gpu: print(gpu.index)"
    )
    assert sorted(output(run("mpirun", "-n", 2, sys.executable, "-c", code)).split()) == ["0", "1"]


def test_the_dask_plugin():
    Path("cluster.py").write_text("""
import distributed, gpuselect
if __name__ == "__main__":
    with distributed.Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        client.register_plugin(gpuselect.GpuWorkerPlugin())
        print(client.submit(gpuselect.current_gpu).result().name)
""")
    assert output(run(sys.executable, "cluster.py")) == "Stand-in A100"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs an OpenCL driver")
def test_opencl():
    assert json.loads(output(cli("query", "--backend=opencl", "--json")))["gpus"]


def test_the_pytest_plugin():
    Path("test_it.py").write_text("""import pytest
def test_one(claimed_gpu): pass
@pytest.mark.gpuselect(gpus=2)
def test_two(): pass""")
    assert "2 passed" in output(run("pytest", "--gpuselect", "-p", "no:hypothesispytest"))


def test_the_hydra_launcher():
    Path("train.py").write_text("import hydra\nhydra.main(version_base=None)(lambda _: print(7))()")
    output(run(sys.executable, "train.py", "-m", "hydra/launcher=gpuselect", "hydra.sweep.dir=out"))
    assert Path("out/0/gpuselect.log").read_text().endswith("7\n")
