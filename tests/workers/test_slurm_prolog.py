"""The prolog under Slurm's variables. tests/recipes runs it under Slurm itself."""

import shutil
import sysconfig
from pathlib import Path

import pytest

from tests.support import HOLD, Job, holder, output, run, status

PROLOG = Path(__file__).parents[2] / "launchers" / "gpuselect-slurm-prolog"


def prolog(task, rank=0, path=PROLOG, **changes):
    variables = {
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_TASKS_PER_NODE": 2,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank,
        "SLURM_TASK_PID": task.pid,
    }
    return run(path, **variables | changes)


def mask(result):
    exports = dict(
        line.removeprefix("export ").split("=", 1) for line in output(result).split("\n")
    )
    return exports["CUDA_VISIBLE_DEVICES"]


def test_each_task_is_pinned_within_slurms_gpus_for_as_long_as_it_lives():
    holder("--only=2")
    tasks = [Job(*HOLD), Job(*HOLD)]
    masks = [mask(prolog(tasks[rank], rank, CUDA_VISIBLE_DEVICES="1,2,3")) for rank in (1, 0)]
    assert masks == ["3", "1"]
    assert {task.pid for task in tasks} <= {claim["pid"] for claim in status()["claims"]}
    for task in tasks:
        task.finish()
    assert len(status()["claims"]) == 1


def test_the_request_is_split_into_words_and_never_run():
    request = "--only 2-3 --label '$(false) * x'"
    assert mask(prolog(Job(*HOLD), GPUSELECT_REQUEST=request)) == "2"
    assert {claim["label"] for claim in status()["claims"]} == {"$(false) * x"}


def test_it_finds_gpuselect_beside_itself(tmp_path):
    (tmp_path / "gpuselect").symlink_to(Path(sysconfig.get_path("scripts"), "gpuselect"))
    assert mask(prolog(Job(*HOLD), path=shutil.copy(PROLOG, tmp_path), PATH=None)) == "0"


@pytest.mark.parametrize("step", [None, 4294967290, 4294967291, -5])
def test_batch_scripts_and_shells_are_left_alone(step):
    assert output(prolog(Job(*HOLD), SLURM_STEP_ID=step)) == ""
    assert status()["claims"] == []


@pytest.mark.parametrize(
    ("changes", "code", "words"),
    [
        ({"GPUSELECT_REQUEST": "--only 0 --timeout 0"}, 75, "held by"),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, 69, "no GPU is visible"),
        ({"GPUSELECT_REQUEST": "--label 'open"}, 2, "not closed"),
        ({"GPUSELECT_REQUEST": "--memory lots"}, 2, "--memory"),
        ({"SLURM_TASK_PID": None}, None, "only Slurm runs this"),
    ],
)
def test_a_failure_fails_the_task_and_says_why(changes, code, words):
    holder("--only=0")
    result = prolog(Job(*HOLD), **changes)
    assert result.returncode == code if code else result.returncode
    lines = result.stdout.splitlines()
    assert any(line.startswith("print ") and words in line for line in lines)
    assert not any(line.startswith("export") for line in lines)
