"""Runs the code blocks of docs/recipes.md as they stand."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import Job, holder, output, run, status

pytestmark = pytest.mark.recipe

_PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
BLOCKS = {
    section.partition("\n")[0]: re.findall(r"^```\w+\n(.*?)^```", section, re.M | re.S)
    for section in _PAGE.split("\n## ")[1:]
}


def saved(code, name="recipe.py"):
    Path(name).write_text(code)
    return name


def offline(*command):
    """For programs that listen on every address or call home: a network with only 127.0.0.1."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    prefix = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if run(*prefix, "true").returncode:
        pytest.skip("needs `unshare --net` and iproute2")
    return [*prefix, *command]


def test_no_block_goes_untried():
    assert {heading: len(blocks) for heading, blocks in BLOCKS.items() if blocks} == {
        **dict.fromkeys(["Pools", "Other pools", "Dask", "Ray", "joblib", "Optuna"], 1),
        "torchrun": 2,
        "Slurm": 2,
        "pytest-xdist": 1,
        "A job list": 1,
    }


@pytest.mark.parametrize("heading", ["Pools", "Other pools", "joblib", "Optuna"])
def test_script(observe, heading):
    used = observe(sys.executable, saved(BLOCKS[heading][0]))
    assert (len(used), set(used)) == (4, {2, 3})


def test_dask(observe):
    used = observe(*offline(sys.executable, saved(BLOCKS["Dask"][0])))
    assert (len(used), set(used)) == (4, {2, 3})


def test_ray(observe, project, monkeypatch):
    # Even with its statistics off, Ray asks clouds' metadata servers where it runs, unless it
    # finds this file.
    saved("max_workers: 0", "ray_bootstrap_config.yaml")
    monkeypatch.setenv("HOME", str(project))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # This keeps it on 127.0.0.1, on Linux too.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    # The paths of its sockets would be too long in the test's own folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:
        monkeypatch.setenv("RAY_TMPDIR", short)
        used = observe(*offline(sys.executable, saved(BLOCKS["Ray"][0])))
    assert (len(used), set(used)) == (4, {2, 3})


@pytest.mark.parametrize("claim_in_script", [False, True])
def test_torchrun(observe, monkeypatch, claim_in_script):
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    command, script = BLOCKS["torchrun"]
    if claim_in_script:
        command = command.partition(" -- ")[2]
        saved(script, "train.py")
    assert sorted(observe(*offline("sh", "-c", command))) == [2, 3]


def test_xdist(observe):
    saved(BLOCKS["pytest-xdist"][0], "conftest.py")
    test = "def test_{}(gpu):\n    train(gpu.torch_device)\n"
    saved("from mycode import train\n" + "".join(map(test.format, range(4))), "test_it.py")
    used = observe("pytest", "-n", "2")
    assert (len(used), set(used)) == (4, {2, 3})


def test_job_list(observe):
    saved("".join(f"--seed {seed}\n" for seed in range(6)), "jobs.txt")
    used = observe("sh", "-c", BLOCKS["A job list"][0])
    assert (len(used), set(used)) == (6, {2, 3})


def test_slurm_bind(observe, slurm):
    slurm()
    assert sorted(observe("sh", "-c", BLOCKS["Slurm"][0], taken="")) == [0, 1]


def test_slurm_prolog(observe, slurm):
    slurm()
    assert sorted(observe("sh", "-c", BLOCKS["Slurm"][1])) == [2, 3]


def test_slurm_prolog_fails_the_task(slurm):
    slurm()
    holder("--only=0")
    prolog = f"--task-prolog={shutil.which('gpuselect-slurm-prolog')}"
    result = run("srun", prolog, "echo", "ran", GPUSELECT_REQUEST="--only 0 --timeout 0")
    assert (result.returncode, "held by" in result.stdout) == (75, True)
    assert "ran" not in result.stdout.split()


def test_slurm_site_prolog_pins_steps_but_not_the_scripts_around_them(slurm):
    slurm(f"TaskProlog={shutil.which('gpuselect-slurm-prolog')}")
    show = 'sh -c "echo \\$CUDA_VISIBLE_DEVICES"'
    saved(f"#!/bin/sh\n{show}\nsrun {show} | sort\nsrun --gpus-per-task=1 {show} | sort", "job.sh")
    os.mkfifo("out")
    reader = Job("cat", "out")
    output(run("sbatch", "-n2", "--gres=gpu:2", "--output=out", "--open-mode=append", "job.sh"))
    assert output(reader.finish()).split() == ["0,1", "0", "1", "0", "1"]
    assert status()["claims"] == []
