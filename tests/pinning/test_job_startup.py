"""The limit that a job's own Python sets, through the file that gpuselect puts on its path."""

import ast
import json
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from gpuselect._pinning.startup import sitecustomize
from tests.standin import Card
from tests.support import cli, output, python

FRAMEWORKS = Path(__file__).parents[1] / "memory" / "frameworks"
# 8 GiB beyond the context, which is a tenth of these cards.
BUDGET = "--memory=8960MiB"


@pytest.fixture(autouse=True)
def cards(driver):
    return driver([Card(reserved=0), Card(reserved=0)])


def job(code, *request, path=(), **environment):
    command = [sys.executable, "-c", dedent(code)]
    search_path = ":".join(map(str, [*path, FRAMEWORKS]))
    return cli("run", BUDGET, *request, "--", *command, PYTHONPATH=search_path, **environment)


def script(options):
    return f"""
        import importlib.util, os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = {options!r}
        assert importlib.util.find_spec("torch")
        import torch
        assert not torch.cuda.is_initialized()
        torch.cuda.init()
        print(torch.cuda.fractions, torch.cuda.visited or "")
    """


@pytest.mark.parametrize(
    ("options", "version", "fraction"),
    [
        ("expandable_segments:True", "2.11.0", 0.1),
        ("backend:cudaMallocAsync", "2.11.0", 0.1),
        ("", "2.8.0", 0.1),
        ("per_process_memory_fraction:0.05", "2.11.0", 0.05),
    ],
)
def test_a_script_that_sets_allocator_options_is_limited(options, version, fraction):
    result = job(script(options), TORCH_VERSION=version)
    assert (output(result), result.stderr) == (f"[{fraction}]", "")


def test_several_gpus_are_limited_only_where_that_makes_no_context():
    assert output(job(script(""), "-g2")) == "[0.1, 0.1]"
    result = job(script(""), "-g2", TORCH_VERSION="2.8.0")
    assert output(result) == "[1.0, 1.0]"
    assert "cannot limit PyTorch" in result.stderr


def test_the_job_keeps_its_own_sitecustomize_and_search_path(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    code = "import sitecustomize, sys; print(sitecustomize.__file__, sys.path[1])"
    # The first line is from gpuselect's own Python.
    lines = output(job(code, path=[tmp_path])).splitlines()
    assert lines[-2:] == ["mine", f"{tmp_path}/sitecustomize.py {tmp_path}"]


def test_a_job_that_opts_out_keeps_its_path_and_is_still_told_its_fraction():
    code = "import os; print(*map(os.getenv, ['PYTHONPATH', 'GPUSELECT_MEMORY_FRACTION']))"
    assert output(job(code, "--no-enforce")) == f"{FRAMEWORKS} 0.100000"


def test_the_file_that_every_python_runs_has_no_syntax_that_python_2_lacks():
    nodes = ast.walk(ast.parse(Path(sitecustomize.__file__).read_text(), feature_version=(3, 4)))
    assert not any(isinstance(node, ast.FunctionDef | ast.JoinedStr) for node in nodes)


def test_a_block_keeps_what_it_added_to_the_search_path():
    code = """
        import os, gpuselect
        with gpuselect.claim_best_gpu(memory="4G"): pass
        print(os.getenv("PYTHONPATH"))
        with gpuselect.claim_best_gpu(memory="4G"): os.environ["PYTHONPATH"] += ":mine"
        print(os.getenv("PYTHONPATH"))
    """
    assert output(python(code, PYTHONPATH=None)).split() == ["None", "mine"]


def test_an_ended_budget_is_dropped_even_if_the_mask_was_changed_since():
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    left_over = json.loads(output(job(dump))) | {"CUDA_VISIBLE_DEVICES": "1"}
    later = json.loads(output(cli("run", "--", sys.executable, "-c", dump, **left_over)))
    assert (later["CUDA_VISIBLE_DEVICES"], later["PYTHONPATH"]) == ("1", str(FRAMEWORKS))
    assert not {"GPUSELECT_MEMORY_FRACTION", "PYTORCH_ALLOC_CONF"} & later.keys()
