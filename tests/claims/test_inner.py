"""Claims inside claims."""

import pytest

from tests.standin import Card
from tests.support import GIB, Job, cli, holder, mask_for, output, python, run, waiter

SCRIPT = """
import gpuselect, os
with gpuselect.claim_best_gpu(timeout=0) as gpu:
    print(gpu.index, gpu.torch_device, os.environ["CUDA_VISIBLE_DEVICES"], gpu.memory_budget)
"""
WORKER = "gpuselect run --timeout 0 -- sh -c 'echo $CUDA_VISIBLE_DEVICES; read _ <&3'"


@pytest.fixture(autouse=True)
def _dgx(machine):
    machine("dgx-a100")


@pytest.mark.parametrize(
    "shell",
    [
        'gpuselect run --only 5 -- python -c "$1"',
        'eval "$(gpuselect env --only 5)"; python -c "$1"',
        'gpuselect run --only 5 -- env -u GPUSELECT_CLAIM -u CUDA_VISIBLE_DEVICES python -c "$1"',
    ],
)
def test_a_script_runs_unchanged_inside_a_claim(shell):
    assert output(run("bash", "-c", shell, "bash", SCRIPT)) == "5 cuda:0 5 None"


def test_four_workers_take_one_gpu_each_and_a_fifth_waits():
    workers = f"exec 3<&0; for i in 1 2 3 4 5; do ({WORKER} || echo busy) & done; wait"
    job = Job("gpuselect", "run", "-g4", "--only=4-7", "--", "sh", "-c", workers)
    assert sorted(job.line() for _ in range(5)) == ["4", "5", "6", "7", "busy"]


def test_an_inner_claim_does_not_queue_behind_those_who_wait_for_the_outer():
    job = Job("gpuselect", "run", "-g8", "--", "sh", "-c", 'echo; read _; python -c "$0"', SCRIPT)
    job.line()
    waiter()
    job.tell()
    assert job.line().startswith("0 cuda:0")


def test_an_inner_claim_stays_within_the_outer():
    def inner(*request):
        return cli(
            "run", "--memory=10G", "--", "gpuselect", "run", *request, "--", "true"
        ).returncode

    assert [inner("-g2"), inner("--memory=11G"), inner("--memory=10G")] == [69, 69, 0]
    assert output(cli("run", "--memory=10G", "--", "python", "-c", SCRIPT)).endswith(str(10 * GIB))


def test_inner_shares_divide_the_outer_budget_and_count_once(one_gpu):
    share = WORKER.replace("run", "run --memory 4G")
    workers = f"exec 3<&0; for i in 1 2 3; do ({share} || echo busy) & done; wait"
    job = Job("gpuselect", "run", "--memory=10G", "--", "sh", "-c", workers)
    assert sorted(job.line() for _ in range(3)) == ["0", "0", "busy"]
    assert mask_for("--memory=14G") == "0"


def test_the_outer_jobs_memory_does_not_block_its_inner_claim(driver, monkeypatch):
    monkeypatch.delenv("GPUSELECT_MACHINE")
    standin = driver([Card()])
    job = Job("gpuselect", "run", "--", "sh", "-c", 'echo; read _; python -c "$0"; true', SCRIPT)
    job.line()
    standin.cards[0].processes = [(job.pid, 70 * GIB)]
    standin.save()
    job.tell()
    assert job.line().startswith("0 cuda:0")


def test_an_inner_claim_keeps_its_gpu_when_the_outer_ends():
    code = """
import gpuselect, subprocess, sys
with gpuselect.claim_gpus(8):
    subprocess.Popen(["gpuselect", "run", "--only=3", "--", "sh", "-c", "echo; read _"]).wait()
"""
    job = Job("python", "-c", code)
    job.line()
    job.kill()
    assert (mask_for("--only=3"), mask_for("-g7")) == (75, "0,1,2,4,5,6,7")


def test_nested_blocks_are_one_gpu():
    holder()
    code = """
        from gpuselect import claim_best_gpu
        with claim_best_gpu() as outer, claim_best_gpu() as inner: print(outer.index, inner.index)
    """
    assert output(python(code)) == "1 1"


def test_a_threads_child_is_inside_that_threads_claim():
    code = """
        import gpuselect, subprocess, threading
        both = threading.Barrier(2)
        def work():
            with gpuselect.claim_best_gpu() as gpu:
                both.wait()
                child = ["gpuselect", "run", "--", "printenv", "CUDA_VISIBLE_DEVICES"]
                same.append(int(subprocess.check_output(child)) == gpu.index)
                both.wait()
        same, threads = [], [threading.Thread(target=work) for _ in range(2)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        print(same)
    """
    assert output(python(code)) == "[True, True]"
