"""Runs the manual's code blocks that are marked `needs: recipe`, as they stand."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.recipes.docker import stand_in_daemon
from tests.samples import PAGES, ROOT
from tests.standin.amd import AmdMachine
from tests.support import GIB, Job, cli, holder, output, run, status, until
from tests.sweeps.helpers import lines_of

pytestmark = pytest.mark.recipe

BLOCKS = {
    section.partition("\n")[0]: blocks
    for page in PAGES
    for section in page.read_text().split("\n## ")
    if (blocks := re.findall(r"(?s)<!-- needs: recipe -->\n```\w+\n(.*?)```", section))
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
    assert {heading: len(blocks) for heading, blocks in BLOCKS.items()} == {
        **dict.fromkeys(["Pools", "Other pools", "Dask", "Ray", "joblib", "Optuna"], 1),
        "torchrun": 2,
        "Slurm": 2,
        **dict.fromkeys(["# gpuselect", "What a test needs", "# Test suites"], 1),
        **dict.fromkeys(["Snakemake", "A self-hosted CI runner", "Coding agents"], 1),
        "A job list": 1,
        **dict.fromkeys(["accelerate", "DeepSpeed", "vLLM under a budget", "Docker", "tmux"], 1),
        "Hydra": 1,
        "Jupyter": 3,
        "One install for all users": 1,
    }


@pytest.mark.parametrize("heading", ["Pools", "Other pools", "joblib", "Optuna"])
def test_script(observe, heading):
    used = observe(sys.executable, saved(BLOCKS[heading][0]))
    assert (len(used), set(used)) == (4, {2, 3})


def test_dask(observe):
    used = observe(*offline(sys.executable, saved(BLOCKS["Dask"][0])))
    assert (len(used), set(used)) == (4, {2, 3})


@pytest.fixture
def ray_recipe(project, monkeypatch):
    """The command that runs it."""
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
        yield offline(sys.executable, saved(BLOCKS["Ray"][0] + "    print(losses)"))


def test_ray(observe, ray_recipe):
    used = observe(*ray_recipe)
    assert (len(used), set(used)) == (4, {2, 3})


# Ray counts AMD's GPUs through this package.
AMDSMI = """
from unittest.mock import Mock
AmdSmiInitFlags = AmdSmiMemoryType = amdsmi_init = amdsmi_shut_down = Mock()
AmdSmiLibraryException = Exception
amdsmi_get_processor_handles = lambda: [0, 1, 2, 3]
"""
MASKS = """
import os
train = lambda *_: [os.environ.get(f"{each}_VISIBLE_DEVICES") for each in ("HIP", "CUDA")]
"""


def test_a_ray_worker_on_amd_has_only_hips_mask(ray_recipe, project, sysroot, monkeypatch):
    amd = AmdMachine(sysroot)
    for bus in range(1, 5):
        amd.add_card(bus)
    monkeypatch.delenv("GPUSELECT_MACHINE")
    holder("--only=0,1", "-g2")
    saved(AMDSMI, "amdsmi.py")
    saved(MASKS, "mycode.py")
    masks = ast.literal_eval(output(run(*ray_recipe, PYTHONPATH=project)).splitlines()[-1])
    assert len(masks) == 4
    assert set(map(tuple, masks)) <= {("2", None), ("3", None)}


@pytest.mark.parametrize("claim_in_script", [False, True])
def test_torchrun(observe, monkeypatch, claim_in_script):
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    command, script = BLOCKS["torchrun"]
    if claim_in_script:
        command = command.partition(" -- ")[2]
        saved(script, "train.py")
    assert sorted(observe(*offline("sh", "-c", command))) == [2, 3]


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def test_accelerate_ignores_the_gpus_that_its_configuration_names(observe, project, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(project))
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    (project / "accelerate").mkdir()
    configuration = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\ngpu_ids: 0,1"
    saved(configuration, "accelerate/default_config.yaml")
    assert sorted(observe(*offline("sh", "-c", BLOCKS["accelerate"][0]))) == [2, 3]


def test_accelerate_twice_in_one_sweep(observe, monkeypatch):
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    saved(BLOCKS["accelerate"][0].partition(" -- ")[2] * 2, "jobs.txt")
    sweep = ["gpuselect", "submit", "-g2", "--wait", "-f", "jobs.txt"]
    assert sorted(observe(*offline(*sweep), taken="")) == [0, 1, 2, 3]


def test_deepspeed(observe, monkeypatch):
    # In CPU mode it reads the same mask, and takes the number of devices from LOCAL_SIZE.
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    command = BLOCKS["DeepSpeed"][0].replace("-- deepspeed", "-- env LOCAL_SIZE=4 deepspeed")
    assert sorted(observe(*offline("sh", "-c", command))) == [2, 3]


@pytest.fixture
def hydra_script():
    script = """import hydra, mycode
@hydra.main(".", "config", version_base=None)
def main(config):
    mycode.train("cuda:0")
    return (config.lr - 0.03) ** 2
if __name__ == "__main__":
    main()"""
    saved("lr: 0", "config.yaml")
    return saved(script, "train.py")


def test_hydra(observe, hydra_script):
    used = observe("sh", "-c", BLOCKS["Hydra"][0])
    assert (len(used), set(used)) == (3, {2, 3})


def test_hydras_optuna_sweeper_finds_the_best_value(observe, hydra_script, tmp_path, monkeypatch):
    # It needs an older Optuna than the other recipe has.
    packages = ["hydra-optuna-sweeper<1.4", "hydra-core<1.4"]
    output(run(sys.executable, "-m", "pip", "install", "--target", tmp_path / "old", *packages))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "old"))
    keys = "hydra/launcher=gpuselect hydra/sweeper=optuna hydra.sweeper.sampler.seed=1"
    keys += " hydra.sweeper.n_trials=4 hydra.sweep.dir=out lr=interval(0,1)"
    assert set(observe(sys.executable, hydra_script, "-m", *keys.split())) == {2, 3}
    tried = [
        float(path.read_text().split()[1]) for path in Path("out").glob("*/.hydra/config.yaml")
    ]
    best = min((rate - 0.03) ** 2 for rate in tried)
    assert f"best_value: {best}" in Path("out/optimization_results.yaml").read_text()


def test_snakemake(observe, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    saved(BLOCKS["Snakemake"][0], "Snakefile")
    used = observe(*offline("snakemake", "--cores", "8"))
    assert (len(used), set(used), len(os.listdir("results"))) == (4, {2, 3}, 4)


@pytest.fixture
def quiet_project():
    """Its programs only note their masks."""
    saved("import os\ndef test_it(): os.system('./app')", "test_it.py")
    saved("#!/bin/sh\necho $CUDA_VISIBLE_DEVICES | tee -a masks", "app")
    holder("-g3", "--only=0-2")


def test_the_steps_of_a_ci_runner(quiet_project):
    steps = [
        line.removeprefix("- run: ") for line in BLOCKS["A self-hosted CI runner"][0].split("\n")
    ]
    for step in (*steps, BLOCKS["# gpuselect"][0]):
        output(run("bash", "-ec", step))
    assert lines_of("masks") == ["3"] * 3
    holder()
    assert run("bash", "-ec", steps[1].replace("1h", "0")).returncode == 75


def test_the_commands_for_coding_agents(quiet_project):
    commands = re.findall("`(.*?)`", BLOCKS["Coding agents"][0].replace("COMMAND", "./app"))
    *_, submitted = (output(run(*each.split())) for each in commands[:3])
    sweep = json.loads(submitted)["sweep"]
    waited, log, _ = (run(*each.replace("ID", sweep).split()) for each in commands[3:])
    assert (json.loads(output(waited))["jobs"][0]["state"], output(log)) == ("done", "3")
    assert lines_of("masks") == ["3"] * 3


def test_vllm_is_given_a_fraction_that_fits_the_budget(project, monkeypatch):
    Path(saved('#!/bin/sh\necho "$4"', "vllm")).chmod(0o755)
    monkeypatch.setenv("PATH", str(project), prepend=os.pathsep)
    fraction = float(output(run("sh", "-c", BLOCKS["vLLM under a budget"][0])))
    assert 19 * GIB < fraction * status()["gpus"][0]["memory_total"] < 20 * GIB


def test_dockers_client_passes_the_claimed_gpus_in(project):
    needs("docker")
    holder("--only=0")
    with stand_in_daemon(project / "docker.socket") as containers:
        environment = {"DOCKER_HOST": f"unix://{project}/docker.socket", "DOCKER_CONTEXT": None}
        run("sh", "-c", BLOCKS["Docker"][0], DOCKER_CONFIG=project, **environment)
    (asked,) = containers[0]["HostConfig"]["DeviceRequests"]
    assert asked["Count"] == -1  # all
    mask = ",".join(gpu["uuid"] for gpu in status()["gpus"][2:])
    assert f"CUDA_VISIBLE_DEVICES={mask}" in containers[0]["Env"]
    assert containers[0]["HostConfig"]["Init"] is True


def test_tmux(observe, project, monkeypatch):
    needs("tmux")
    monkeypatch.delenv("TMUX", raising=False)
    monkeypatch.setenv("TMUX_TMPDIR", str(project))
    monkeypatch.setenv("SHELL", "/bin/sh")
    until_they_end = "while tmux has-session; do sleep 0.1; done"
    assert sorted(observe("sh", "-c", BLOCKS["tmux"][0] + until_they_end)) == [2, 3]


def test_jupyter(observe, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    make, use, release = BLOCKS["Jupyter"]
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [blank | {"source": source} for source in (make, use, use, release)]
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}
    saved(json.dumps(notebook), "it.ipynb")
    twice = "jupyter execute it.ipynb & jupyter execute it.ipynb && wait $!"
    assert sorted(observe(*offline("sh", "-c", twice))) == [2, 2, 3, 3]


def test_one_install_for_all_users(public):
    needs("micromamba")
    (public / "bin").mkdir()
    script = BLOCKS["One install for all users"][0].replace("/opt/", f"{public}/")
    output(run("sh", "-ec", script.replace("/usr/local/", f"{public}/"), cwd=ROOT))
    another_user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    show = "echo $CUDA_VISIBLE_DEVICES"
    session = f"GPUSELECT_REQUEST=--only=3; . gpuselect-hook.sh && gpuselect run -- sh -c '{show}'"
    command = [*([] if os.geteuid() else another_user), "bash", "-c", session]
    assert output(run(*command, cwd=public, PATH=f"{public}/bin:/usr/bin:/bin")) == "3"


def test_the_pytest_plugin():
    holder("-g2", "--only=0,1")
    saved(
        "import os\ndef train(device): os.system('echo $CUDA_VISIBLE_DEVICES >>masks')", "mycode.py"
    )
    saved(BLOCKS["What a test needs"][0], "test_it.py")
    assert output(run("sh", "-ec", BLOCKS["# Test suites"][0])).count("3 passed") == 2
    assert (lines_of("masks").count("2,3"), set(lines_of("masks")) <= {"2", "3", "2,3"}) == (
        2,
        True,
    )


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


def test_slurm_pty_shell_is_no_launch_but_its_steps_are(slurm):
    slurm()
    show = "sh -c 'echo $0=$CUDA_VISIBLE_DEVICES'"
    lines = [
        f"gpuselect bind --mask=job -- {show} shell",
        f"srun --overlap -n2 gpuselect bind --mask=job -- {show} step",
        "exit",
    ]
    terminal, theirs = os.openpty()
    command = ["srun", "-n8", "--gres=gpu:4", "--pty", "sh"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs):
        os.write(terminal, ("; ".join(lines) + "\n").encode())
    shown = re.findall(r"(?:shell|step)=[\d,]+", os.read(terminal, 4096).decode())
    os.close(terminal)
    os.close(theirs)
    assert shown == ["shell=2", "step=0,1", "step=0,1"]


@pytest.mark.parametrize("flags", ["-n2", "-n2 --export=NONE"])
def test_the_tasks_of_srun_get_to_save(slurm, flags):
    slurm()
    # Without the job's variables, the tasks are as far out of reach as those of another node.
    task = "trap 'sleep 1; echo saved; exit' TERM; echo $$ >>pids; while :; do sleep 0.1; done"
    job = Job("gpuselect", "run", "--", "srun", *flags.split(), "/bin/sh", "-c", task)
    until(lambda: len(lines_of("pids")) == 2)
    output(cli("cancel", "--all"))
    assert job.finish().stdout.split() == ["saved"] * 2
