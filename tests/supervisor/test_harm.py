"""Jobs that take another claim's GPU, or memory out of its budget."""

import json
import signal
import sys
from pathlib import Path

import pytest

from gpuselect._base import proc
from tests.standin import Card
from tests.supervisor.helpers import Held, site
from tests.support import GIB, MIB, Job, cli, holder, output, python_job, until, wait_for_exit
from tests.sweeps.helpers import jobs, lines_of, states

WAYS = [
    *("python", "run", "hook", "submit"),
    *(pytest.param(way, marks=pytest.mark.exhaustive) for way in ("pool", "inner")),
]
PROJECT = str(Path(__file__).parents[2])
TAKE = f"sys.path.insert(0, {PROJECT!r}); from tests.pausing.program import take"


@pytest.fixture
def gpus(driver, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield driver([Card(), Card()], live=True)
    cli("cancel", "--all")


def use(gpus, index, *processes):
    gpus.cards[index].processes = list(processes)
    gpus.save()


def has_been_sampled(claims_dir, gpus, index, pid, size, *others):
    """Change the job's use of its own GPU, and wait until its sampler has gone round since."""
    use(gpus, index, (pid, size), *others)
    notes = lambda: (json.loads(path.read_text()) for path in claims_dir.glob("*.activity"))  # noqa: E731
    until(lambda: any(note["memory_peak"] == size for note in notes()))


@pytest.mark.parametrize("way", WAYS)
def test_a_job_that_takes_another_claims_gpu_is_ended_and_may_save(gpus, way):
    victim = holder("--only=1")
    job = Held(way)
    use(gpus, 1, (job.pid, 40 * GIB))
    job.says(f"process {job.pid} took 40.0 GiB on GPU 1, which is claimed by")
    wait_for_exit(job.pid)
    assert (until(lambda: lines_of("checkpoint")), victim.process.poll()) == (["saved"], None)
    if way == "submit":
        until(lambda: states() == ["failed"])
        assert jobs()[0]["error"] == "it used another claim's GPU"


def test_a_script_that_sets_its_own_mask_fails(gpus):
    holder("--only=0")
    code = f"import os, sys; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; {TAKE}; take(40); input()"
    job = Job("gpuselect", "run", "--", sys.executable, "-c", code)
    job.says("leave CUDA_VISIBLE_DEVICES as gpuselect set it")
    assert job.process.wait() == -signal.SIGTERM
    ended = lambda: json.loads(output(cli("history", "--json")))["claims"]  # noqa: E731
    assert until(ended)[0]["end_reason"] == "used another claim's GPU"


def test_a_threads_claim_is_ended_for_using_device_0(gpus):
    holder("--only=0")
    job = python_job(f"""
        import sys, threading, gpuselect; {TAKE}
        def work():
            with gpuselect.claim_best_gpu(): take(40); input()
        threading.Thread(target=work).start()
    """)
    job.says("took 40.0 GiB on GPU 0")
    assert job.process.wait() == -signal.SIGTERM


def test_a_rank_that_mpi_spawns_is_ended_with_its_launch(gpus, mpi):
    holder("--only=0")
    Path("worker.py").write_text(
        f"import sys, time; from mpi4py import MPI; {TAKE}; take(40); time.sleep(600)"
    )
    parent = "import sys, time; from mpi4py import MPI; "
    parent += "MPI.COMM_SELF.Spawn(sys.executable, ['worker.py']); time.sleep(600)"
    job = mpi.start("-n", 1, sys.executable, "-c", parent)
    spawned = int(job.says("took 40.0 GiB on GPU 0").partition("process ")[2].split()[0])
    wait_for_exit(spawned)
    assert job.finish().returncode != 0


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-ic", "import gpuselect; gpuselect.claim_best_gpu().acquire(); print()"],
        ["gpuselect", "run", "--", "sh", "-c", 'exec python "$0"', "ipykernel_launcher"],
        ["bash", "--norc", "-ic", 'eval "$(gpuselect env)"; echo; read _'],
    ],
    ids=["prompt", "kernel", "shell"],
)
def test_a_notebook_or_a_prompt_is_only_told(gpus, command):
    Path("ipykernel_launcher").write_text("print(flush=True); input()")
    holder("--only=1")
    job = Job(*command, PYTHONUNBUFFERED=1)
    job.line()
    use(gpus, 1, (job.pid, 40 * GIB))
    assert "being ended" not in job.says("took 40.0 GiB on GPU 1")
    assert job.process.poll() is None


def test_a_context_and_memory_from_before_the_other_claim_end_nothing(gpus, claims_dir):
    job = holder("--only=0")
    use(gpus, 1, (job.pid, 20 * GIB))
    for size in (2, 3):
        has_been_sampled(claims_dir, gpus, 0, job.pid, size * GIB)
    holder("--only=1", "--min-free=1G")
    use(gpus, 1, (job.pid, 20 * GIB + 900 * MIB))
    for size in (4, 5):
        has_been_sampled(claims_dir, gpus, 0, job.pid, size * GIB)
    assert job.process.poll() is None
    use(gpus, 1, (job.pid, 22 * GIB))
    job.says("took 22.0 GiB on GPU 1")


@pytest.mark.parametrize("way", WAYS[:2])
def test_a_job_over_its_budget_is_told_until_it_takes_from_another(gpus, way):
    neighbour = holder("--only=0", "--memory=40G")
    job = Held(way, only=0, memory="10G")
    use(gpus, 0, (neighbour.pid, 5 * GIB), (job.pid, 39 * GIB))
    job.says("over its budget of 10.0 GiB, so others")
    assert proc.find(job.pid)
    use(gpus, 0, (neighbour.pid, 5 * GIB), (job.pid, 41 * GIB))
    job.says("being ended, because its use of 41.0 GiB on GPU 0")
    wait_for_exit(job.pid)
    assert neighbour.process.poll() is None


def test_a_site_can_have_it_only_told(gpus, claims_dir):
    site('over_budget = "warn"')
    holder("--only=0", "--memory=40G")
    job = holder("--only=0", "--memory=10G")
    for size in (50, 51, 52):
        has_been_sampled(claims_dir, gpus, 0, job.pid, size * GIB)
    assert job.process.poll() is None


def test_every_budget_makes_tensorflow_grow_on_demand(gpus):
    show = ["--", "sh", "-c", "echo ${TF_FORCE_GPU_ALLOW_GROWTH-unset}"]
    requests = ([], ["--memory=1G"], ["--memory=1G", "--no-enforce"])
    assert [output(cli("run", *each, *show)) for each in requests] == ["unset", "true", "true"]
