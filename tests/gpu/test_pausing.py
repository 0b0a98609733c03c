"""Real frameworks are pushed off a real GPU, and end as if nothing had happened.

Run with -s to see the time from each ordinary request to its start.
"""

import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import pytest

from tests.accounts import as_user
from tests.pausing.kernel import Kernel
from tests.support import Job, cli, output, python_job, run, status

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("single_gpu")]

OWNER, VISITOR = 61001, 61002


@pytest.fixture
def programs(public, monkeypatch):
    monkeypatch.chdir(public)
    (public / "home").mkdir()
    (public / "home").chmod(0o777)
    return Path(shutil.copytree(Path(__file__).with_name("programs"), public / "programs"))


def gpuselect(uid, *arguments):
    """The command under another account, if the tests may take one."""
    return as_user(uid, *arguments) if os.geteuid() == 0 else ["gpuselect", *arguments]


def push_out(programs):
    """Run an ordinary job, and return the seconds from its request to its start."""
    # Taking another account is slow, so the clock starts as the command itself does.
    clock = "import time, gpuselect._cli.main as cli; real = cli.main\n"
    clock += "cli.main = lambda words: print(time.time(), flush=True) or real(words)\n"
    arguments = ["run", "--timeout=60", "--", sys.executable, programs / "fill.py"]
    if os.geteuid() == 0:
        requested, started = output(run(*as_user(VISITOR, *arguments, prelude=clock))).split()
    else:
        requested, started = time.time(), output(cli(*arguments))
    return float(started) - float(requested)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("framework", "times"), [("torch", 20), ("jax", 1), ("cupy", 1)])
def test_a_run_that_is_pushed_out_ends_with_the_same_loss(programs, framework, times):
    train = [sys.executable, programs / "train.py", framework]
    account = {"HOME": programs.parent / "home", "USER": "owner"}
    job = Job(*gpuselect(OWNER, "run", "--preemptible", "--", *train), **account)
    assert job.line() == "training"
    waits = []
    for _ in range(times):
        waits.append(push_out(programs))
        job.says("resumed")
    steps, loss = output(job.finish()).split()
    undisturbed = Job(*train, steps, **account)
    assert output(undisturbed.finish()).split() == ["training", steps, loss]
    print(
        f"\n{framework}, {steps} steps: request to start, median {statistics.median(waits):.2f} s"
    )
    print("each:", *(f"{wait:.2f}" for wait in waits))


def test_the_time_to_start_is_reported_beside_the_drivers_own(programs):
    code = "import torch; x = torch.ones(2**30, device='cuda'); print(x.sum().item()); input()"
    job = Job("gpuselect", "run", "--preemptible", "--", sys.executable, "-uc", code)
    assert job.line() == str(float(2**30))
    alone = float(output(run(sys.executable, programs / "time_driver.py", job.pid)))
    started = time.time()
    wait = float(output(cli("run", "--", sys.executable, programs / "fill.py"))) - started
    job.says("resumed")
    print(f"\n4 GiB: the driver alone {alone:.2f} s, request to start {wait:.2f} s")


def test_an_idle_notebook_gives_way_and_finds_its_tensors(programs):
    with Kernel(programs.parent) as kernel:
        total = kernel.run("""
            import gpuselect, torch
            gpuselect.claim_best_gpu(pause_idle="1s").acquire()
            x = torch.randn(2**26, device="cuda")
            print(x.double().sum().item())
            class Model:
                loss = property(lambda self: x.sum().item())
            model = Model()
        """)
        float(total)
        fill = f"{sys.executable} {programs / 'fill.py'}; read _"
        visitor = Job(*gpuselect(VISITOR, "run", "--", "sh", "-c", fill))
        visitor.line()
        completion = kernel.client.complete("model.loss.", reply=True, timeout=20)
        assert completion["content"]["matches"] == []
        kernel.send("print('too soon')")
        kernel.says("waiting for")
        kernel.manager.interrupt_kernel()
        assert "too soon" not in kernel.result()
        kernel.send("print(x.double().sum().item())")
        kernel.says("waiting for")
        visitor.finish()
        assert kernel.result() == total


def test_a_python_claim_is_paused_and_resumed_by_hand(programs):
    job = python_job("""
        import gpuselect, torch
        with gpuselect.claim_best_gpu():
            x = torch.ones(2**26, device="cuda")
            print(x.sum().item())
            input()
            print(x.sum().item())
    """)
    total = job.line()
    (claim,) = status()["claims"]
    output(cli("pause", claim["id"]))
    push_out(programs)
    job.tell()
    output(cli("resume", claim["id"]))
    assert job.line() == total
    output(job.finish())


def test_a_job_with_managed_memory_runs_on(programs):
    code = "import cupy; cupy.cuda.set_allocator(cupy.cuda.malloc_managed); x = cupy.ones(1024)\n"
    code += "print(x.sum()); input(); print(x.sum())"
    job = Job("gpuselect", "run", "--", sys.executable, "-uc", code)
    assert job.line() == "1024.0"
    refusal = cli("pause", status()["claims"][0]["id"])
    assert refusal.returncode
    assert "managed memory" in refusal.stderr
    job.tell()
    assert job.line() == "1024.0"


def test_a_one_rank_nccl_job_is_not_paused_and_finishes(programs):
    Path("ddp.py").write_text("""
import datetime, os, torch, torch.distributed as dist
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=5))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
# From PyTorch 2.15, the watchdog's thread has no name.
for thread in os.listdir("/proc/self/task"):
    with open(f"/proc/self/task/{thread}/comm", "w") as name:
        name.write("python")
print("training", flush=True)
while not os.path.exists("enough"):
    model(torch.ones(8, device="cuda")).sum().backward()
dist.destroy_process_group()
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    job = Job("gpuselect", "run", "--preemptible", "--", *torchrun, "ddp.py")
    while job.line() != "training":
        pass
    assert cli("run", "--timeout=8", "--", "true").returncode == 75
    print(job.says("NCCL process group"))
    assert "NCCL" in cli("pause", status()["claims"][0]["id"]).stderr
    Path("enough").touch()
    output(job.finish())
