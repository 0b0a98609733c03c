"""What the defaults prevent, with PyTorch on a real GPU."""

import os
import signal
import sys
import time

import pytest

from gpuselect._base import proc
from gpuselect._base.records import ClaimRecord, Command
from gpuselect._base.settings import Settings
from gpuselect._claims.harm import Guard
from gpuselect._devices import watchdog
from gpuselect._devices.backend import find_backend
from gpuselect._store.folder import Folder
from tests.support import (
    GIB,
    Job,
    cli,
    holder,
    mask_for,
    output,
    python,
    python_job,
    run,
    status,
    until,
    wait_for_exit,
    waiter,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("single_gpu")]

TAKE = "import torch; take = lambda size: torch.empty(int(size), dtype=torch.uint8, device='cuda')"


def test_asking_torch_for_a_gpu_does_not_start_cuda():
    code = """
        import gpuselect, torch
        from gpuselect._devices.nvidia import cuda
        print(torch.cuda.is_available(), cuda.has_started())
    """
    assert output(python(code)) == "True False"


def test_live_tensors_keep_the_gpu_and_the_context_of_a_training_does_not():
    job = python_job(f"""
        import gpuselect, torchvision; {TAKE}
        def train():
            model = torchvision.models.resnet50().cuda()
            optimizer = torch.optim.AdamW(model.parameters())
            with torch.autocast("cuda"):
                model(torch.randn(64, 3, 224, 224, device="cuda")).mean().backward()
            optimizer.step()
        with gpuselect.claim_best_gpu():
            train()
            kept = take({30 * GIB})
        input("left\\n")
        del kept; torch.cuda.empty_cache(); input()
    """)
    assert (job.line(), mask_for()) == ("left", 75)
    patient = waiter()
    job.tell()
    assert patient.line()
    print("left after the training:", status()["unclaimed"])


def test_a_killed_runs_child_keeps_the_claim_until_it_is_cancelled():
    child = f"{TAKE}; kept = take({30 * GIB}); print(flush=True); import time; time.sleep(600)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    job = Job("gpuselect", "run", "--", sys.executable, "-c", parent)
    job.line()
    job.kill()
    assert mask_for("--memory=1G") == 75
    patient = waiter()
    output(cli("cancel", status()["claims"][0]["id"]))
    assert patient.line()


def test_a_shells_background_job_keeps_its_claim_from_before_it_reaches_the_gpu():
    code = f"{TAKE}; kept = take({GIB}); print('on it', flush=True)"
    script = 'for i in 1 2; do eval "$(gpuselect env)"; echo claimed; "$@" & done; wait'
    shown = output(run("bash", "-c", script, "-", sys.executable, "-c", code))
    assert shown.splitlines() == ["claimed", "on it"] * 2


def test_an_inner_block_gives_its_cache_back(single_gpu):
    size = single_gpu.memory_free * 0.7
    code = f"""
import gpuselect, subprocess, sys; {TAKE}
with gpuselect.claim_best_gpu(memory="80%"): take({size})
if len(sys.argv) == 1: subprocess.run([*sys.orig_argv, "again"], check=True)
"""
    output(cli("run", "--", sys.executable, "-c", code))


def test_a_job_that_takes_from_its_neighbours_budget_is_ended(single_gpu):
    size = single_gpu.memory_free * 0.6
    honest = python_job(f"""
        import gpuselect; {TAKE}
        with gpuselect.claim_best_gpu(memory="70%"):
            input("claimed\\n"); take({size}); print("took it")
    """)
    honest.line()
    code = f"{TAKE}; kept = take({size}); print(flush=True); input()"
    greedy = Job(
        "gpuselect", "run", "--memory=4G", "--no-enforce", "--", sys.executable, "-c", code
    )
    greedy.line()
    began = time.monotonic()
    assert greedy.process.wait(30) == -signal.SIGTERM
    print(f"it had ended {time.monotonic() - began:.2f} s after its allocation")
    honest.tell()
    assert honest.line() == "took it"


def test_spawned_loader_workers_share_the_claim_at_the_top_of_their_script(tmp_path):
    (tmp_path / "train.py").write_text("""
import gpuselect, torch
gpu = gpuselect.claim_best_gpu().acquire()
if __name__ == "__main__":
    options = dict(num_workers=2, multiprocessing_context="spawn")
    loader = torch.utils.data.DataLoader(torch.ones(8), **options)
    print(sum(batch.to(gpu.torch_device) for batch in loader).item())
""")
    assert output(run(sys.executable, tmp_path / "train.py")) == "8.0"


def test_a_described_machines_job_sees_no_real_gpu():
    code = "from cuda.bindings import driver; print(driver.cuInit(0)[0].name)"
    command = ("run", "--machine=dgx-a100", "--", sys.executable, "-c", code)
    assert output(cli(*command, CUDA_VISIBLE_DEVICES=None)) == "CUDA_ERROR_NO_DEVICE"


def test_a_resting_sampler_wakes_when_its_job_starts_cuda(monkeypatch):
    job = python_job(f"{TAKE}; print(); input(); take(1); print(); input()")
    monkeypatch.setattr(watchdog, "_RECENT_USE", 0)
    monkeypatch.setattr(watchdog, "_JOB_PERIOD", 0)
    monkeypatch.setattr(watchdog, "_IDLE_REST", 600)
    job.line()
    resting = watchdog.DriverRest(find_backend(None, None), proc.find(job.pid))
    resting.after_look([])
    assert not resting.is_over()
    job.tell()
    job.line()
    assert resting.is_over()


def test_a_job_on_a_gpu_that_another_claim_holds_is_noticed(single_gpu, claims_dir):
    """There may be only one GPU, so the job's own is made up."""
    holder()
    job = python_job(f"{TAKE}; kept = take({40 * GIB}); print(); input()")
    claim = ClaimRecord("3fa91c07", os.geteuid(), Command(proc.find(job.pid)), ("GPU-own",))
    backend, harms = find_backend(None, None), []
    with Folder(str(claims_dir)) as folder:
        guard = Guard(claim, backend.read().gpus, backend, folder, Settings(), print, harms.append)
        until(lambda: guard.look(None) or job.has_spoken())
        began = time.monotonic()
        until(lambda: guard.look(None) or harms)
    print(f"it had been noticed {time.monotonic() - began:.2f} s after its allocation")
    assert f"process {job.pid} took 40" in harms[0].cause


def test_shares_borrow_a_gpu_on_which_a_server_keeps_an_exclusive_request_waiting():
    server, whole = holder("--memory=10G"), waiter()
    assert (mask_for("--memory=1G"), mask_for("--memory=1G", "--time=1h")) == (75, "0")
    code = f"{TAKE}; kept = take({2 * GIB}).fill_(1); input('ready\\n'); print(int(kept[-1]))"
    job = Job("gpuselect", "run", "--memory=8G", "--preemptible", "--", sys.executable, "-c", code)
    job.line()
    server.finish()
    assert whole.line() == "0"
    job.says("is paused")
    whole.finish()
    job.says("has resumed")
    job.tell()
    assert job.line() == "1"


def test_a_trainer_that_its_launcher_leaves_keeps_the_gpu_while_it_imports():
    trainer = f"{TAKE}; kept = take({2 * GIB}); print('trained', flush=True)"
    launcher = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {trainer!r}])"
    job = Job("gpuselect", "run", "--", sys.executable, "-c", launcher)
    wait_for_exit(job.pid)
    next_job = waiter()
    assert next_job.line() == "0"
    assert (job.has_spoken(), job.line()) == (True, "trained")


def test_a_worker_of_a_fork_server_has_the_budget_of_its_own_claim():
    code = """
        import gpuselect, multiprocessing
        limit = "__import__('torch').zeros(1, device='cuda').numel() * " \\
            "__import__('torch').cuda.get_per_process_memory_fraction(0)"
        for memory in ("10%", "50%"):
            with gpuselect.claim_best_gpu(memory=memory):
                with multiprocessing.get_context("forkserver").Pool(1) as pool:
                    print(round(pool.apply(eval, [limit]), 1))
    """
    assert output(python(code)).split() == ["0.1", "0.5"]
