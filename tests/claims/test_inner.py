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


def test_a_share_cannot_give_an_idle_gpu():
    inner = ["--", "gpuselect", "run", "--idle", "--", "true"]
    refused = cli("run", "--memory=10G", *inner)
    assert (refused.returncode, "never sure to be idle" in refused.stderr) == (69, True)
    output(cli("run", *inner))


@pytest.mark.parametrize(("outer", "too_much"), [([], "60G"), (["--memory=50G"], "30G")])
def test_inner_budgets_allow_for_the_outer_jobs_memory(driver, monkeypatch, outer, too_much):
    monkeypatch.delenv("GPUSELECT_MACHINE")
    standin = driver([Card()])
    script = "sleep 600 & echo $!; read _; for size; do "
    script += "gpuselect run --timeout 0 --memory $size -- true; echo $?; done"
    job = Job("gpuselect", "run", *outer, "--", "sh", "-c", script, "-", too_much, "10G")
    standin.cards[0].processes = [(int(job.line()), 30 * GIB)]
    standin.save()
    job.tell()
    assert [job.line(), job.line()] == ["75", "0"]


@pytest.mark.parametrize("request_", ["", "memory='25%'"])
def test_spawned_workers_share_the_claim_at_the_top_of_their_script(tmp_path, request_):
    (tmp_path / "train.py").write_text(f"""
import multiprocessing, gpuselect
gpu = gpuselect.claim_best_gpu({request_}).acquire()
def load(together): together.wait(); print(gpu.index, flush=True)
if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    together = spawn.Barrier(3)
    for _ in range(2): spawn.Process(target=load, args=[together]).start()
    load(together)
""")
    assert output(run("python", tmp_path / "train.py")).replace("\n", "") == "000"


@pytest.mark.parametrize("is_late", ["parent", "child"])
def test_ranks_that_rerun_a_script_share_each_of_its_claims(tmp_path, is_late):
    """As Lightning's DDP does it: the first rank starts the second inside its first claim."""
    (tmp_path / "train.py").write_text(f"""
import os, subprocess, sys, gpuselect
is_parent, child = "LOCAL_RANK" not in os.environ, None
def say(text): print(text, file=child.stdin if child else sys.stdout, flush=True)
def hear(): return (child.stdout if child else sys.stdin).readline().strip()
for run in range(2):
    goes_second = run == 1 and is_parent == {is_late == "parent"}
    if goes_second: hear()
    with gpuselect.claim_gpus(2) as gpus:
        if is_parent and not child:
            os.environ.update(LOCAL_RANK="0", NODE_RANK="0", WORLD_SIZE="2")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            environment = os.environ | dict(LOCAL_RANK="1")
            child = subprocess.Popen([sys.executable, __file__], env=environment, **pipes)
        if run == 1 and not goes_second: say("go on")
        say(own := str([gpu.index for gpu in gpus]))
        assert hear() == own
    say("left"); hear()
""")
    holder()
    output(run("python", tmp_path / "train.py"))


def xdist(folder, conftest, workers):
    (folder / "conftest.py").write_text(f"import pytest\nfrom gpuselect import *\n{conftest}")
    (folder / "test_it.py").write_text(
        f"import pytest\n@pytest.mark.parametrize('_', range({workers}))\ndef test_it(_): pass"
    )
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_XDIST_TESTRUNUID": None}
    return run("pytest", "-p", "xdist.plugin", "-n", workers, cwd=folder, **plugins).stdout


def test_xdists_workers_share_a_pin_at_the_top_of_conftest(one_gpu, tmp_path):
    assert "2 passed" in xdist(tmp_path, "pin_worker(memory='25%')", 2)


def test_an_xdist_worker_that_can_never_fit_fails_at_once(one_gpu, tmp_path):
    fixture = "@pytest.fixture(scope='session', autouse=True)\ndef gpu(): pin_worker(memory='60%')"
    shown = xdist(tmp_path, fixture, 2)
    assert "1 passed, 1 error" in shown and "start fewer workers" in shown


def test_a_wait_for_ones_own_open_pool_is_an_error(one_gpu):
    code = """
        from gpuselect import *
        with GpuProcessPool() as pool:
            try: claim_best_gpu().acquire()
            except GpuBusyError as error: print("shut the pool down first" in str(error))
            pool.shutdown(wait=False)
            print(claim_best_gpu().acquire().index)
    """
    assert output(python(code)).split() == ["True", "0"]


def test_a_wait_for_the_memory_of_a_parent_that_waits_is_an_error(driver, monkeypatch):
    monkeypatch.delenv("GPUSELECT_MACHINE")
    driver([Card()], live=True)
    code = """
        import gpuselect, subprocess
        from tests.pausing.program import take
        with gpuselect.claim_best_gpu(): take(30)
        print(subprocess.run(["gpuselect", "run", "--", "true"]).returncode)
    """
    result = python(code)
    assert (output(result), "would wait for ever" in result.stderr) == ("75", True)
