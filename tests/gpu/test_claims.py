"""Claims, ranks and workers with PyTorch on a real GPU."""

import json
import sys
import textwrap

import pytest

from gpuselect import list_gpus
from tests.support import Job, cli, holder, mask_for, output, python_job, run, waiter

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("single_gpu")]

PRELUDE = """
import os, sys, torch
from gpuselect import *

def work(_=None):
    "The GPU that was claimed, and the one on which a tensor really lands."
    gpu = current_gpu()
    device = torch.ones(8, device=gpu.torch_device).device
    return gpu.uuid, f"GPU-{torch.cuda.get_device_properties(device).uuid}"

def show(uuids):
    os.write(1, ("on " + " ".join(uuids) + "\\n").encode())
"""


@pytest.fixture
def script(tmp_path):
    def write(code):
        path = tmp_path / "script.py"
        body = textwrap.indent(textwrap.dedent(code), "    ")
        path.write_text(f"{PRELUDE}\nif __name__ == '__main__':\n{body}")
        return path

    return write


@pytest.fixture
def times_on_the_gpu(single_gpu):
    def count(result):
        lines = [line for line in output(result).splitlines() if line.startswith("on ")]
        assert set(lines) == {f"on {single_gpu.uuid} {single_gpu.uuid}"}
        return len(lines)

    return count


def test_claiming_makes_no_context(single_gpu):
    job = python_job("""
        import gpuselect
        from cuda.bindings import driver
        with gpuselect.claim_best_gpu():
            print(driver.cuDeviceGetCount()[0].name); input()
    """)
    assert job.line() == "CUDA_ERROR_NOT_INITIALIZED"
    assert job.pid not in [process.pid for process in list_gpus()[0].processes]


def test_reading_the_machine_does_not_fix_the_mask():
    job = python_job("""
        import os, gpuselect
        from cuda.bindings import driver
        gpuselect.list_gpus(), gpuselect.rank_gpus(), gpuselect.query_gpus()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(driver.cuInit(0)[0].name)
    """)
    assert job.line() == "CUDA_ERROR_NO_DEVICE"


def test_a_claim_after_cuda_has_started(script, times_on_the_gpu):
    code = """
        torch.cuda.init()
        for _ in range(2):
            with claim_best_gpu() as gpu:
                assert get_device() == gpu.ordinal == torch.cuda.current_device()
                show(work())
    """
    assert times_on_the_gpu(run(sys.executable, script(code))) == 2


@pytest.mark.parametrize("pool", ["GpuProcessPool", "GpuThreadPool"])
def test_pools(script, times_on_the_gpu, pool):
    code = f"""
        with {pool}(gpus=1, workers_per_gpu=2, memory="4GiB") as pool:
            for uuids in pool.map(work, range(6)): show(uuids)
    """
    assert times_on_the_gpu(run(sys.executable, script(code))) == 6


@pytest.mark.parametrize("under", [(), ("gpuselect", "run", "--")])
def test_ranks_of_torchrun_share_it(script, times_on_the_gpu, under):
    code = """
        with claim_best_gpu():
            torch.distributed.init_process_group("gloo")
            total = torch.ones(1, device=current_gpu().torch_device)
            torch.distributed.all_reduce(total)
            assert total.item() == 2
            show(work())
            torch.distributed.destroy_process_group()
    """
    torchrun = ("torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port=29617")
    assert times_on_the_gpu(run(*under, *torchrun, script(code))) == 2


def test_lightnings_ranks_share_the_claim_of_each_run(script, times_on_the_gpu, tmp_path):
    pytest.importorskip("lightning")
    code = """
        import lightning
        from lightning.pytorch.plugins.environments import LightningEnvironment

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)
            def training_step(self, batch):
                return self.layer(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
            def on_train_end(self):
                assert self.device.type == "cuda"
                show(work())

        @claim_gpus(1, timeout=0)
        def fit():
            # NCCL refuses two ranks on one GPU.
            strategy = lightning.pytorch.strategies.DDPStrategy(
                parallel_devices=[torch.device("cuda:0")] * 2,
                cluster_environment=LightningEnvironment(),
                process_group_backend="gloo",
            )
            trainer = lightning.Trainer(strategy=strategy, max_epochs=1, barebones=True)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=4))

        fit(), fit()
    """
    assert times_on_the_gpu(run(sys.executable, script(code), cwd=tmp_path)) == 4


def test_a_waiter_finds_a_killed_jobs_memory_free(single_gpu):
    code = f"""
        import gpuselect, torch
        with gpuselect.claim_best_gpu():
            held = torch.empty({single_gpu.memory_free * 3 // 4}, dtype=torch.uint8, device="cuda")
            input("full\\n")
    """
    first = python_job(code)
    first.line()
    second = python_job(code)
    second.says("waiting for")
    first.kill()
    assert second.line() == "full"


def test_a_strangers_memory_is_awaited(single_gpu):
    size = single_gpu.memory_free * 3 // 4
    stranger = python_job(f"""
        import torch
        held = torch.empty({size}, dtype=torch.uint8, device="cuda")
        input("full\\n")
    """)
    stranger.line()
    print(output(cli("status")))
    job = waiter()
    assert "others use" in job.notice
    stranger.kill()
    assert job.line()


def test_opencl_and_cuda_exclude_each_other(single_gpu):
    pytest.importorskip("pyopencl")
    through_opencl = ("--backend=opencl", f"--only={single_gpu.uuid}")
    job = holder()
    assert mask_for(*through_opencl) == 75
    job.finish()
    name = "import pyopencl; print(pyopencl.create_some_context(False).devices[0].name); input()"
    job = Job("gpuselect", "run", *through_opencl, "--", sys.executable, "-uc", name)
    assert (job.line(), mask_for()) == (single_gpu.name, 75)


def test_the_doctor_finds_no_fault():
    print(output(cli("doctor")))
    assert json.loads(output(cli("pick", "--verify", "--json")))["chosen"]
