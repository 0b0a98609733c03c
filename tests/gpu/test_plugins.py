"""The pytest plugin and the Hydra launcher, with real frameworks."""

import json
import re
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import cli, output, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("single_gpu")]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def failures(code, *arguments):
    """The names of the tests that fail, and how many pass."""
    Path("test_it.py").write_text(f"import pytest\n{textwrap.dedent(code)}")
    result = run(sys.executable, "-m", "pytest", "-v", *arguments)
    print(result.stdout[-6000:], result.stderr[-1000:])
    failed = set(re.findall(r"(?m)^(?:FAILED|ERROR) test_it.py::(\w+)", result.stdout))
    return failed, int(re.search(r"(\d+) passed", result.stdout.splitlines()[-1])[1])


@pytest.mark.parametrize("workers", ["-n0", "-n3"])
def test_pytorch_and_cupy(workers):
    code = """
        import cupy, torch
        def fill(gibibytes):
            return torch.ones(int(gibibytes * 2**30), dtype=torch.uint8, device="cuda")
        def whole():
            return torch.cuda.mem_get_info()[1] / 2**30
        @pytest.mark.parametrize("n", range(3))
        @pytest.mark.gpuselect(memory="60%")
        def test_large(n):
            cycle = [fill(0.55 * whole())]
            cycle.append(cycle)
        @pytest.mark.gpuselect(memory="60%")
        def test_large_and_wrong():
            tensor = fill(0.55 * whole())
            assert tensor[0] == 2
        def test_greedy(): fill(5)
        def test_greedy_cupy(): cupy.ones(5 * 2**30, dtype="uint8")
        @pytest.mark.parametrize("n", range(6))
        def test_small(n): assert fill(2)[0] == cupy.ones(2**20)[0].item()
        @pytest.mark.gpuselect(memory="99%")
        def test_nearly_all(): fill(0.99 * whole() - 1)
        @pytest.mark.gpuselect(exclusive=True)
        def test_alone(): fill(0.8 * whole())
    """
    failed = {"test_greedy", "test_greedy_cupy", "test_large_and_wrong"}
    assert failures(code, "--gpuselect-request=--memory 4G", workers) == (failed, 11)


def test_one_bad_kernel_is_one_failure():
    code = """
        import torch
        def test_unnoticed_fault():
            torch.zeros(1, device="cuda")[torch.tensor([9], device="cuda")]
        @pytest.mark.parametrize("n", range(20))
        def test_later(n): assert torch.ones(1, device="cuda").item() == 1
    """
    assert failures(code, "--gpuselect", "-n2") == ({"test_unnoticed_fault"}, 20)


def test_jax():
    code = """
        import jax.numpy as jnp
        def fill(gibibytes):
            return [jnp.ones(2**28, dtype="uint8").block_until_ready() for _ in range(4 * gibibytes)]
        @pytest.mark.parametrize("n", range(4))
        def test_small(n): fill(1)
        def test_greedy(): fill(5)
        @pytest.mark.gpuselect(memory="20G")
        def test_large(): fill(10)
    """  # noqa: E501
    assert failures(code, "--gpuselect-request=--memory 4G", "-n2") == ({"test_greedy"}, 5)


def test_arrays_that_hydras_jobs_return_do_not_start_cuda_in_the_launcher():
    pytest.importorskip("hydra")
    script = """
        import hydra
        @hydra.main(version_base=None)
        def main(config):
            module = __import__(config.module, fromlist=["ones"])
            if config.module == "torch":
                return 2 * module.ones(2, device="cuda", requires_grad=True)
            return {"loss": module.ones(2)}
        if __name__ == "__main__":
            main()
            from gpuselect._devices.nvidia.cuda import has_started
            print(has_started())
    """
    Path("train.py").write_text(textwrap.dedent(script))
    keys = ["hydra/launcher=gpuselect", "hydra.launcher.memory=2G", "+module=torch,cupy,jax.numpy"]
    assert output(run(sys.executable, "train.py", "--multirun", *keys)).endswith("\nFalse")


def test_a_hydra_sweep_measures_its_budget():
    pytest.importorskip("hydra")
    script = """
        import hydra, torch
        @hydra.main(version_base=None)
        def main(config):
            return torch.ones(config.size * 2**30, dtype=torch.uint8, device="cuda").max().item()
        if __name__ == "__main__":
            main()
    """
    Path("train.py").write_text(textwrap.dedent(script))
    keys = ["hydra/launcher=gpuselect", "hydra.launcher.memory=auto"]
    output(run(sys.executable, "train.py", "--multirun", *keys, "+size=2,2,4"))
    jobs = json.loads(output(cli("jobs", "--json")))["jobs"]
    print([(job["memory"], job["memory_peak"], job["attempts"]) for job in jobs])
    assert [(job["state"], job["attempts"]) for job in jobs] == [("done", n) for n in (1, 1, 2)]
