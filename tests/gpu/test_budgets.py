"""Budgets against the ways in which real jobs got past them. All the jobs run at once."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import GIB, MIB, cli, output, run

pytestmark = pytest.mark.gpu

FILL = """
import torch
def fill():
    chunks = []
    try:
        while len(chunks) < 64:
            chunks.append(torch.empty(2**26, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
    return len(chunks) * 64
"""
SETS = "import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = {!r}\n".format
ASYNC, EXPANDABLE = "backend:cudaMallocAsync", "expandable_segments:True"
IN_BLOCK = """
from gpuselect import claim_best_gpu
with claim_best_gpu(memory="2G"):
    exec({!r})
    print(fill())
print(fill())
""".format
DRIVER = """
import time
from gpuselect._devices.nvidia import cuda
def hold(size, seconds):
    cuda.set_device(0)
    pointer = cuda.call("cuMemAlloc", size)
    time.sleep(seconds)
    cuda.call("cuMemFree", pointer)
"""
LEAVE = """
import os, gpuselect
with gpuselect.claim_best_gpu(memory="6G"):
    {}
print(next(p.memory for g in gpuselect.list_gpus() for p in g.processes if p.pid == os.getpid()))
""".format
TENSOR = "import torch; kept = torch.empty(2**32, dtype=torch.uint8, device='cuda')"
CUPY_LIMIT = "import cupy; print(cupy.get_default_memory_pool().get_limit() // 2**20)"

RUN = ["gpuselect", "run", "--memory=2G", "--"]
JOBS = {
    "async": (["env", f"PYTORCH_CUDA_ALLOC_CONF={ASYNC}", *RUN], FILL + "print(fill())"),
    "script sets async": (RUN, SETS(ASYNC) + FILL + "print(fill())"),
    "script sets options": (RUN, SETS(EXPANDABLE) + FILL + "print(fill())"),
    "block, async": ([], SETS(ASYNC) + FILL + IN_BLOCK("")),
    "block sets options": ([], IN_BLOCK(SETS(EXPANDABLE) + FILL)),
    "cuMemAlloc": (RUN, DRIVER + "hold(2**32, 3)"),
    "block, cuMemAlloc": (
        [],
        DRIVER + "import gpuselect\nwith gpuselect.claim_best_gpu(memory='2G'): hold(2**32, 3)",
    ),
    "server": (
        RUN,
        "import os, torch; fraction = float(os.environ['GPUSELECT_MEMORY_FRACTION'])\n"
        "size = int(torch.cuda.mem_get_info()[1] * fraction) // 2**21 * 2**21\n"
        "print(len(torch.empty(size, dtype=torch.uint8, device='cuda')))",
    ),
    "spike": (
        ["gpuselect", "run", "--memory=4G", "--label=spike", "--"],
        DRIVER + "hold(1, 1); hold(3 * 2**30, 0.1); hold(1, 1)",
    ),
    "torch's cache": ([], LEAVE(TENSOR + "; del kept")),
    "async's cache": ([], SETS(ASYNC) + LEAVE(TENSOR + "; del kept")),
    "cupy's cache": ([], LEAVE("import cupy; cupy.empty(2**32, cupy.uint8)")),
    "exported for torch": (
        ["env", "PYTORCH_ALLOC_CONF=per_process_memory_fraction:0.8", *RUN],
        FILL + "print(fill())",
    ),
    "exported for jax": (
        ["env", "XLA_PYTHON_CLIENT_MEM_FRACTION=0.8", *RUN],
        "import jax; print(jax.devices()[0].memory_stats()['bytes_limit'] // 2**20)",
    ),
    "exported for cupy": (["env", "CUPY_GPU_MEMORY_LIMIT=80%", *RUN], CUPY_LIMIT),
    "exported for a running cupy": (
        ["env", "CUPY_GPU_MEMORY_LIMIT=80%"],
        "import cupy, gpuselect; cupy.ones(1); gpuselect.claim_best_gpu(memory='2G').acquire()\n"
        + CUPY_LIMIT,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("claims")


@pytest.fixture(scope="module")
def results(folder):
    pytest.importorskip("torch")
    pytest.importorskip("cupy")

    def finish(job):
        return run(*job[0], sys.executable, "-c", job[1], GPUSELECT_DIR=folder)

    with ThreadPoolExecutor(len(JOBS)) as threads:
        return dict(zip(JOBS, threads.map(finish, JOBS.values()), strict=True))


@pytest.mark.parametrize("job", ["async", "script sets async", "script sets options"])
def test_pytorch_is_refused_at_the_limit(results, job):
    assert 1152 <= int(output(results[job])) <= 1280
    assert "gpuselect" not in results[job].stderr


@pytest.mark.parametrize("job", ["block, async", "block sets options"])
def test_pytorch_is_limited_in_a_block_and_not_after_it(results, job):
    inside, after = map(int, output(results[job]).split())
    assert (1152 <= inside <= 1280, after) == (True, 4096)


@pytest.mark.parametrize("job", ["cuMemAlloc", "block, cuMemAlloc"])
def test_a_job_that_cannot_be_limited_is_told(results, job):
    output(results[job])
    assert results[job].stderr.count("over its budget of 2.0 GiB") == 1


def test_a_server_can_fill_its_fraction(results):
    assert int(output(results["server"])) == pytest.approx(1280 * MIB, abs=4 * MIB)


def test_a_peak_of_100_ms_reaches_history(results, folder):
    output(results["spike"])
    claims = json.loads(output(cli("history", "--json", GPUSELECT_DIR=folder)))["claims"]
    (peak,) = [claim["memory_peak"] for claim in claims if claim["label"] == "spike"]
    assert 3 * GIB < peak < 4 * GIB


@pytest.mark.parametrize("job", ["torch's cache", "async's cache", "cupy's cache"])
def test_leaving_a_block_returns_the_cache(results, job):
    assert int(output(results[job])) < GIB


@pytest.mark.parametrize("job", [name for name in JOBS if name.startswith("exported")])
def test_a_larger_exported_limit_yields_to_the_budget(results, job):
    assert 1152 <= int(output(results[job])) <= 1282
    assert "lowered" in results[job].stderr
