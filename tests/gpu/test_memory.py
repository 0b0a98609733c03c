"""Budgets, readings and pools on a real GPU. Each framework's tests skip where it is missing."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

pytestmark = pytest.mark.gpu

MIB = 2**20
BUDGET, LIMIT, CHUNK = 2048 * MIB, 1280 * MIB, 64 * MIB
ROOT = Path(__file__).parents[2]
PYTHON = [sys.executable, "-c"]
RUN = [sys.executable, "-m", "gpuselect", "run", "--memory", "2GiB", "--", *PYTHON]

PRELUDE = f"""
import json, os, sys
import gpuselect
from gpuselect import claim_best_gpu
MIB, BUDGET, CHUNK = {MIB}, {BUDGET}, {CHUNK}

def report(**facts):
    print("REPORT", json.dumps(facts), flush=True)

def fill():
    "Allocate until refused. Returns the chunks, and the error or None."
    chunks = []
    try:
        while len(chunks) * CHUNK < 2 * BUDGET:
            chunks.append(allocate(CHUNK))
    except Exception as error:
        return chunks, error
    return chunks, None

def own_use():
    processes = [process for gpu in gpuselect.list_gpus() for process in gpu.processes or ()]
    return next((process.memory for process in processes if process.pid == os.getpid()), None)

def overspend():
    compute()
    chunks, error = fill()
    report(held=len(chunks) * CHUNK, error=repr(error), nvml=own_use())
    return error
"""
# `compute` loads kernels, so that the context has a realistic size.
FRAMEWORKS = {
    "torch": """
import torch
allocate = lambda size: torch.ones(size, dtype=torch.uint8, device="cuda")
compute = lambda: (torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")).cpu()
""",
    "jax": """
import jax.numpy as jnp
allocate = lambda size: jnp.ones(size, jnp.uint8).block_until_ready()
compute = lambda: (jnp.ones((64, 64)) @ jnp.ones((64, 64))).block_until_ready()
""",
    "cupy": """
import cupy
allocate = lambda size: cupy.zeros(size, cupy.uint8)
compute = lambda: cupy.ones(64).sum().get()
""",
}
REFUSALS = {"torch": "OutOfMemoryError", "jax": "RESOURCE_EXHAUSTED", "cupy": "OutOfMemoryError"}

BLOCK = """
with claim_best_gpu(memory=BUDGET):
    exec({inside!r})
    overspend()
report(left=[name for name in os.environ if name.endswith(("_MEM_FRACTION", "_MEMORY_LIMIT"))])
"""
# JAX keeps the limit that it started with.
LIFTED = "report(after=len(fill()[0]) * CHUNK)"
NEIGHBOUR = """
kept = allocate(512 * MIB)
print("READY", flush=True)
sys.stdin.read()
more = allocate(512 * MIB)
report(sum=int(kept[:8].sum() + more[:8].sum()))
"""
CASES = [
    (name, way)
    for name in FRAMEWORKS
    for way in ("run", "imported before", "imported inside", "started before")
    if (name, way) != ("jax", "started before")
]


def start(launcher, code, **environment):
    return subprocess.Popen(
        [*launcher, PRELUDE + code],
        cwd=ROOT,
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(child):
    try:
        out, err = child.communicate(timeout=90)
    finally:
        child.kill()
    facts = {"status": child.returncode, "stderr": err[-3000:]}
    for line in out.splitlines():
        if line.startswith("REPORT "):
            facts |= json.loads(line.removeprefix("REPORT "))
    return facts


def job(name, way):
    load = FRAMEWORKS[name]
    if way == "run":
        return RUN, load + "raise overspend() or SystemExit(0)"
    before = {"imported before": load, "started before": load + "compute()"}.get(way, "")
    block = BLOCK.format(inside="" if before else load)
    return PYTHON, before + block + ("" if name == "jax" else LIFTED)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Run every job at once, each beside a neighbour that holds memory until they have ended."""
    folder = str(tmp_path_factory.mktemp("claims"))
    names = [name for name in FRAMEWORKS if find_spec(name)]
    children = {}
    try:
        for name in names:
            code = FRAMEWORKS[name] + NEIGHBOUR
            children[name, "neighbour"] = start(RUN, code, GPUSELECT_DIR=folder)
        for child in children.values():
            child.stdout.readline()
        jobs = [case for case in CASES if case[0] in names]
        for case in jobs:
            children[case] = start(*job(*case), GPUSELECT_DIR=folder)
        neighbours = [(name, "neighbour") for name in names]
        return {case: finish(children[case]) for case in jobs + neighbours}
    finally:
        for child in children.values():
            child.kill()


def require(name):
    if not find_spec(name):
        pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize(("name", "way"), CASES)
def test_a_job_over_its_budget_fails_while_its_neighbour_finishes(outcomes, name, way):
    require(name)
    spender, neighbour = outcomes[name, way], outcomes[name, "neighbour"]
    assert REFUSALS[name] in spender.get("error", ""), spender
    assert LIMIT - 3 * CHUNK <= spender["held"] <= LIMIT, spender
    assert spender["status"] == (1 if way == "run" else 0), spender
    assert neighbour["status"] == 0 and "sum" in neighbour, neighbour


@pytest.mark.parametrize(("name", "way"), CASES)
def test_a_full_job_stays_within_its_budget(outcomes, name, way):
    require(name)
    used = outcomes[name, way]["nvml"]
    if used is None:
        pytest.skip("NVML does not name this process")
    print(f"{name}, {way}: {used // MIB} MiB of {BUDGET // MIB}")
    assert used <= BUDGET


@pytest.mark.parametrize(("name", "way"), [case for case in CASES if case[1] != "run"])
def test_the_limit_is_lifted_after_the_block(outcomes, name, way):
    require(name)
    outcome = outcomes[name, way]
    assert outcome["left"] == []
    if name != "jax":
        assert outcome["after"] == 2 * BUDGET


def run(code):
    facts = finish(start(PYTHON, dedent(code)))
    assert facts["status"] == 0, facts["stderr"]
    return facts


def test_readings_agree_with_cuda():
    facts = run("""
        from gpuselect._devices.nvidia import cuda
        from gpuselect._memory.readings import read_memory
        with claim_best_gpu() as gpu:
            read_memory()
            assert not cuda.has_started()
            cuda.set_device(gpu.ordinal)
            cuda.call("cuMemAlloc", 1024 * MIB)
            reading = read_memory()
            report(ours=[reading.free, reading.total], cuda=cuda.call("cuMemGetInfo"))
    """)
    assert facts["ours"] == pytest.approx(facts["cuda"], abs=4 * MIB)


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_cached_memory_is_counted(name):
    require(name)
    code = """
from gpuselect._memory.readings import read_memory
with claim_best_gpu(memory=BUDGET):
    kept, dropped = allocate(256 * MIB), allocate(512 * MIB)
    del dropped
    reading = read_memory(count_cache=True)
    sizes = reading.cached, reading.largest_cached_block, reading.available, read_memory().available
    report(sizes=[size // MIB for size in sizes])
"""
    assert run(FRAMEWORKS[name] + code)["sizes"] == [512, 512, 1024, 512]


def test_the_pool_allocates_and_refuses_past_its_limit():
    facts = run("""
        from gpuselect._devices.nvidia import cuda
        from gpuselect._memory.pool import memory_pool
        with claim_best_gpu(memory=BUDGET) as gpu:
            cuda.set_device(gpu.ordinal)
            free = lambda: cuda.call("cuMemGetInfo")[0]
            before = free()
            pool = memory_pool(initial_size="256MiB")
            report(initial=before - free())
            allocate = lambda size: pool.allocate(size, tag="chunks")
            chunks, error = fill()
            copy = bytearray(8)
            cuda.call("cuMemsetD8", chunks[-1].pointer, 7, CHUNK)
            cuda.call("cuMemcpyDtoH", copy, chunks[-1].pointer + CHUNK - 8, 8)
            report(booked=pool.ledger.used(tag="chunks"), error=repr(error), copy=list(copy))
            report(taken=before - free())
        report(kept=before - free())
    """)
    assert facts["initial"] == pytest.approx(256 * MIB, abs=32 * MIB)
    assert "MemoryLimitError" in facts["error"]
    assert (facts["booked"], facts["copy"]) == (LIMIT, [7] * 8)
    assert facts["taken"] == pytest.approx(LIMIT, abs=32 * MIB)
    assert facts["kept"] <= 32 * MIB


@pytest.mark.parametrize(
    ("name", "view"),
    [("torch", "torch.as_tensor(buffer, device='cuda')"), ("cupy", "cupy.asarray(buffer)")],
)
def test_frameworks_view_a_pools_buffer(name, view):
    require(name)
    code = f"""
from gpuselect._memory.pool import memory_pool
with claim_best_gpu(memory=BUDGET):
    buffer = memory_pool().allocate(100)
    {view}[:] = 2
    report(sum=int({view}.sum()))
"""
    assert run(FRAMEWORKS[name] + code)["sum"] == 200
