import dataclasses
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from gpuselect._base.units import GIB, MIB
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._pinning.allocators import allocator_limit
from gpuselect._pinning.budgets import fraction_variable, limit_variables
from tests.standin import Card

TORCH, TORCH_CUDA = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
JAX, JAX_NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
TORCH_HIP = "PYTORCH_HIP_ALLOC_CONF"
CUPY = "CUPY_GPU_MEMORY_LIMIT"
FRAMEWORKS = Path(__file__).parents[1] / "memory" / "frameworks"


def leaving(limit, total=81 * GIB):
    """A GPU of which CUDA sees 80 GiB, with a budget that leaves this much after the context."""
    sizes = {"memory_total": total, "memory_reserved": GIB, "memory_budget": limit + 768 * MIB}
    return ClaimedGpu(index=0, uuid="GPU-0", name="card", ordinal=0, **sizes)


def executable(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def venv(folder, torch_version, base=None):
    (folder / f"lib/python3.12/site-packages/torch-{torch_version}.dist-info").mkdir(parents=True)
    (folder / "pyvenv.cfg").write_text("include-system-site-packages = false\n")
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(base or executable(folder.parent / "base/bin/python3.12"))
    return str(folder / "bin/python")


def variables(environment, limit=8 * GIB, command=()):
    return limit_variables([leaving(limit)], {"PATH": "", **environment}, command)


@pytest.mark.parametrize(
    ("budget", "limit"), [(10 * GIB, 9472 * MIB), (GIB, 256 * MIB), (400 * MIB, 100 * MIB)]
)
def test_the_limit_leaves_room_for_the_context(budget, limit):
    assert allocator_limit(budget) == limit


def test_an_exclusive_claim_sets_nothing():
    assert limit_variables([ClaimedGpu(index=0, uuid="", name="", ordinal=0)], {}) == {}


def test_each_framework_gets_the_limit(capsys):
    found = variables({})
    assert found[TORCH] == "per_process_memory_fraction:0.100000"
    assert (found[JAX], found[CUPY]) == ("0.100000", str(8 * GIB))
    assert not {TORCH_CUDA, JAX_NEW} & found.keys()
    assert capsys.readouterr().err == ""


def test_a_server_that_fills_its_fraction_is_within_the_limit():
    for limit in (8 * GIB, 3 * GIB + 1, 777 * MIB):
        filled = float(fraction_variable([leaving(limit)])["GPUSELECT_MEMORY_FRACTION"]) * 80 * GIB
        assert limit - MIB < filled <= limit


def test_unlike_gpus_get_the_tightest_value():
    found = limit_variables([leaving(8 * GIB), leaving(4 * GIB, 11 * GIB)], {"PATH": ""}, [])
    assert (found[JAX], found[CUPY]) == ("0.100000", str(4 * GIB))


def test_a_gpu_of_unknown_size_limits_cupy_alone(capsys):
    found = limit_variables([leaving(GIB, total=None)], {}, [])
    assert found.keys() & {TORCH, JAX, CUPY} == {CUPY}
    assert "cannot be passed to PyTorch or JAX" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value", "untouched"),
    [
        (TORCH, "per_process_memory_fraction:0.05", {TORCH, TORCH_CUDA}),
        (TORCH_CUDA, "backend:native, per_process_memory_fraction : 0.05", {TORCH, TORCH_CUDA}),
        (JAX, ".05", {JAX, JAX_NEW}),
        (JAX_NEW, ".05", {JAX, JAX_NEW}),
        (CUPY, "5%", {CUPY}),
        (CUPY, "1000", {CUPY}),
    ],
)
def test_a_smaller_limit_of_the_users_is_kept(name, value, untouched, capsys):
    found = variables({name: value})
    assert not untouched & found.keys()
    assert len(found.keys() & {TORCH, JAX, CUPY}) == 2
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "value", "lowered"),
    [
        (TORCH, "per_process_memory_fraction:0.8,a:b", "a:b,per_process_memory_fraction:0.100000"),
        (JAX, "0.8", "0.100000"),
        (JAX_NEW, ".8", "0.100000"),
        (CUPY, "50%", str(8 * GIB)),
        (CUPY, str(9 * GIB), str(8 * GIB)),
        (CUPY, "0", str(8 * GIB)),
    ],
)
def test_a_larger_limit_of_the_users_is_lowered_and_that_is_said(name, value, lowered, capsys):
    found = variables({name: value})
    assert (found[name], len(found.keys() & {JAX, JAX_NEW})) == (lowered, 1)
    assert name in capsys.readouterr().err


@pytest.mark.parametrize(("target", "name"), [("gfx90a", TORCH_HIP), (None, TORCH)])
def test_hips_variable_takes_the_limit_only_on_amd(target, name, tmp_path):
    gpu = dataclasses.replace(leaving(8 * GIB), gfx_target=target)
    found = limit_variables([gpu], {TORCH_HIP: "a:b"}, [venv(tmp_path / "env", "2.14.0")])
    assert found.keys() & {TORCH, TORCH_HIP} == {name}
    assert found[name].endswith("per_process_memory_fraction:0.100000")


@pytest.mark.parametrize("name", [TORCH, TORCH_CUDA])
def test_an_inner_claim_replaces_the_outer_limit_and_keeps_other_options(name, tmp_path):
    command = [venv(tmp_path / "env", "2.10.0")]
    options = "expandable_segments:True,roundup_power2_divisions:[64:8,>:1]"
    outer = variables({name: options}, command=command)
    inner = variables(outer, 4 * GIB, command)
    assert inner[name] == f"{options},per_process_memory_fraction:0.050000"
    assert (inner[JAX], inner[CUPY]) == ("0.050000", str(4 * GIB))


def test_limits_that_the_user_set_inside_a_claim_are_kept():
    inner = variables(variables({}) | {CUPY: "1000", JAX_NEW: "0.02"}, 4 * GIB)
    assert CUPY not in inner
    assert inner[JAX] == ""


@pytest.mark.parametrize(
    ("version", "limited"),
    [("2.9.1", False), ("2.10.0a0+b558c98", False), ("2.10.0+cu128", True), ("3.0.0", True)],
)
def test_an_old_pytorch_is_not_given_an_option_that_it_fails_on(version, limited, tmp_path, capsys):
    python = venv(tmp_path / "env", version)
    assert (TORCH_CUDA in variables({TORCH_CUDA: ""}, command=[python, "train.py"])) == limited
    assert capsys.readouterr().err == ""
    for _ in range(2):
        in_shell = variables({TORCH_CUDA: "", "PATH": str(Path(python).parent)})
        assert (TORCH_CUDA in in_shell) == limited
    assert capsys.readouterr().err.count(f"will not limit PyTorch {version}") == (not limited)


def test_an_outer_limit_is_taken_away_from_an_old_pytorch(tmp_path):
    outer = variables({TORCH_CUDA: "backend:native"}, command=[venv(tmp_path / "new", "2.11.0")])
    inner = variables(outer, command=[venv(tmp_path / "old", "2.8.0")])
    assert inner[TORCH_CUDA] == "backend:native"


def test_an_unknown_pytorch_is_not_put_at_risk(capsys):
    assert not {TORCH, TORCH_CUDA} & variables({TORCH_CUDA: "backend:native"}).keys()
    assert f"move your options to {TORCH}" in capsys.readouterr().err


def test_the_version_is_that_of_the_python_that_will_run(tmp_path):
    old = venv(tmp_path / "old", "2.8.0")
    venv(tmp_path / "new", "2.11.0")
    environment = {"PATH": str(tmp_path / "new/bin"), TORCH_CUDA: ""}

    def is_limited(*command, **more):
        return TORCH_CUDA in variables(environment | more, command=command)

    assert is_limited()
    assert is_limited("python", "train.py")
    assert is_limited(executable(tmp_path / "job.sh", "#!/bin/sh\n"))
    assert is_limited(executable(tmp_path / "job.py", "#!/usr/bin/env python\n"))
    assert not is_limited(old)
    assert not is_limited(executable(tmp_path / "torchrun", f"#!{old}\n"))
    assert not is_limited("python", PYTHONPATH=str(tmp_path / "old/lib/python3.12/site-packages"))


def test_this_interpreter_is_searched_by_its_own_path(tmp_path, monkeypatch):
    (tmp_path / "torch-2.4.1.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert TORCH not in variables({}, command=None)


PRELUDE = f"""
import contextlib, os, sys
sys.path.insert(0, {str(FRAMEWORKS)!r})
from gpuselect._devices.nvidia import cuda
from gpuselect._devices.gpu import ClaimedGpu
from gpuselect._pinning.allocators import apply_limits
from gpuselect._pinning.budgets import limit_variables
GIB = 2**30

@contextlib.contextmanager
def budget(ordinal, gib):
    sizes = dict(memory_total=80 * GIB, memory_budget=gib * GIB + 768 * 2**20)
    gpus = [ClaimedGpu(index=ordinal, uuid="", name="", ordinal=ordinal, **sizes)]
    before = dict(os.environ)
    os.environ.update(limit_variables(gpus, os.environ))
    apply_limits(gpus)
    yield
    os.environ.clear()
    os.environ.update(before)
    apply_limits([])
"""


@pytest.fixture
def cards(driver):
    return driver([Card(), Card(), Card()])


@pytest.fixture
def check(cards, python):
    def run(code, **environment):
        child = python(PRELUDE + dedent(code), **cards.environment, **environment)
        assert child.returncode == 0, child.stderr
        return child.stderr

    return run


def test_no_framework_is_imported(check):
    said = check("""
        with budget(0, 8):
            assert not {"torch", "cupy", "jax", "cuda.bindings", "numpy"} & sys.modules.keys()
    """)
    assert said == ""


def test_imported_frameworks_are_limited_without_starting_cuda(check):
    said = check("""
        import cupy, torch
        pool = cupy.get_default_memory_pool()
        with budget(1, 4):
            pass
        with budget(0, 8):
            assert not cuda.has_started()
            assert len(torch.cuda.queued) == 1
            torch.cuda.init()
            assert torch.cuda.fractions == [0.1, 1, 1]
            assert pool.get_limit() == 8 * GIB
        assert torch.cuda.fractions == [1, 1, 1]
        assert pool.get_limit() == 0
    """)
    assert said == ""


@pytest.mark.parametrize("inside", ["pass", "torch.cuda.init()"])
def test_a_limit_taken_from_the_variable_is_lifted(check, cards, inside):
    check(f"""
        with budget(0, 8):
            import torch
            {inside}
        torch.cuda.init()
        assert torch.cuda.fractions == [1, 1, 1]
    """)
    assert "cuDevicePrimaryCtxRetain" not in cards.calls()


def test_running_frameworks_are_limited_on_the_claimed_gpu_alone(check, cards):
    check("""
        import cupy, torch
        pool = cupy.get_default_memory_pool()
        torch.cuda.init(), pool.get_limit()
        with budget(2, 8):
            assert torch.cuda.fractions == [1, 1, 0.1]
            assert pool.limits == [0, 0, 8 * GIB]
            assert cuda.get_device() is None
        assert (torch.cuda.fractions, pool.limits) == ([1, 1, 1], [0, 0, 0])
    """)
    assert cards.calls().count("cuDevicePrimaryCtxRetain") == 1


def test_a_limit_set_by_the_users_call_is_kept(check):
    said = check("""
        import cupy, torch
        pool = cupy.get_default_memory_pool()
        torch.cuda.set_per_process_memory_fraction(0.5, 0)
        with budget(0, 8):
            assert torch.cuda.fractions[0] == 0.5
            pool.set_limit(1000)
        assert (torch.cuda.fractions[0], pool.get_limit()) == (0.5, 1000)
    """)
    assert said == ""


def test_an_exported_limit_yields_to_the_budget_in_a_running_framework_and_comes_back(check):
    code = """
        import cupy, torch
        pool = cupy.get_default_memory_pool()
        torch.cuda.init(), pool.get_limit()
        for _ in range(2):
            with budget(0, 8):
                assert (torch.cuda.fractions[0], pool.get_limit()) == (0.1, 8 * GIB)
            assert (torch.cuda.fractions[0], pool.get_limit()) == (0.8, 60 * GIB)
    """
    assert "lowered" in check(code, **{CUPY: 60 * GIB, TORCH: "per_process_memory_fraction:0.8"})


def test_an_ancestors_limit_returns_after_an_inner_claim(check):
    code = """
        import cupy, torch
        pool = cupy.get_default_memory_pool()
        torch.cuda.init(), pool.get_limit()
        with budget(0, 4):
            assert (torch.cuda.fractions[0], pool.get_limit()) == (0.05, 4 * GIB)
        assert (torch.cuda.fractions[0], pool.get_limit()) == (0.1, 8 * GIB)
    """
    assert check(code, **variables({})) == ""


def test_an_old_pytorch_is_limited_by_call_and_visits_no_other_gpu(check):
    code = """
        import torch
        with budget(1, 8):
            assert "PYTORCH_ALLOC_CONF" not in os.environ
            torch.cuda.init()
            assert torch.cuda.fractions == [1, 0.1, 1]
        assert (torch.cuda.fractions, torch.cuda.visited) == ([1, 1, 1], {1})
    """
    assert check(code, TORCH_VERSION="2.8.0") == ""


@pytest.mark.parametrize("options", ["expandable_segments:True", "backend:cudaMallocAsync"])
@pytest.mark.parametrize("imported_before", [False, True])
def test_a_block_is_limited_whatever_options_its_script_sets(check, options, imported_before):
    said = check(f"""
        os.environ[{TORCH_CUDA!r}] = {options!r}
        if {imported_before}:
            import torch
        with budget(1, 8):
            os.environ[{TORCH_CUDA!r}] = {options!r}
            import torch
            torch.cuda.init()
            assert torch.cuda.fractions[1] == 0.1
        assert torch.cuda.fractions[1] == 1
    """)
    assert said == ""


def test_what_cannot_be_limited_is_said_once_and_breaks_nothing(check):
    said = check("""
        import torch, types
        def refuse(device):
            raise RuntimeError("this allocator has no limits")
        torch.cuda.get_per_process_memory_fraction = refuse
        torch.cuda.init()
        sys.modules["jax._src.xla_bridge"] = types.SimpleNamespace(_backends={"cuda": None})
        for _ in range(2):
            with budget(0, 8):
                pass
    """)
    assert said.count("cannot limit PyTorch (this allocator has no limits)") == 1
    assert said.count("JAX has already started") == 1
