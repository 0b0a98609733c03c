"""What both pools promise."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import Executor

import pytest

from gpuselect import (
    GpuBusyError,
    GpuProcessPool,
    GpuThreadPool,
    NoSuchGpuError,
    UsageError,
    claim_gpus,
    current_gpu,
)
from tests.support import GIB, Job, cli, holder, mask_for, output, run, status, waiter
from tests.workers import tasks

pytestmark = pytest.mark.parametrize("kind", [GpuThreadPool, GpuProcessPool])


def census(kind, workers, *arguments, **options):
    """What each of the pool's workers sees."""
    barrier = multiprocessing.get_context("spawn").Barrier(workers)
    with kind(*arguments, initializer=tasks.share, initargs=(barrier,), **options) as pool:
        assert isinstance(pool, Executor)
        return list(pool.map(tasks.meet, range(workers)))


def test_each_worker_has_its_own_free_gpu(kind):
    holder("--only=1")
    seen = census(kind, 3, gpus=3)
    assert sorted(each.index for each in seen) == [0, 2, 3]
    for each in seen:
        expected = (None, each.index) if kind is GpuThreadPool else (str(each.index), 0)
        assert (each.mask, each.ordinal) == expected
    assert len(status()["claims"]) == 1


def test_the_gpus_are_claimed_from_the_start_and_the_owner_is_not_pinned(kind):
    with kind(gpus=3, only="0-2"):
        assert (mask_for(), mask_for("-g2")) == ("3", 75)
        assert (current_gpu(), os.environ.get("CUDA_VISIBLE_DEVICES")) == (None, None)
    assert mask_for("-g4") == "0,1,2,3"


def test_workers_share_a_mapped_gpu_with_a_budget_each(kind):
    seen = census(kind, 4, map=[3, 1], workers_per_gpu=2, memory="10G")
    assert sorted(each.index for each in seen) == [1, 1, 3, 3]
    assert {each.budget for each in seen} == {10 * GIB}


def test_every_gpu_is_used_before_any_is_shared(kind):
    assert sorted(each.index for each in census(kind, 2, 2, 3)) == [0, 1]


def test_others_get_what_the_budgets_leave(kind):
    with kind(workers_per_gpu=2, memory="20G", only=0):
        assert (mask_for("--only=0", "--memory=4G"), mask_for("--only=0", "--memory=5G")) == (
            "0",
            75,
        )


def test_workers_divide_an_outer_budget(kind):
    with claim_gpus(1, memory="20G", only=2):
        seen = census(kind, 2, workers_per_gpu=2)
    assert [(each.index, each.budget) for each in seen] == [(2, 10 * GIB)] * 2


def test_a_task_claims_inside_its_worker(kind):
    with kind(only=2, memory="10G") as pool:
        assert pool.submit(tasks.claim_inside).result() == 2
        with pytest.raises(NoSuchGpuError, match="budget is 10"):
            pool.submit(tasks.claim_inside, memory="11G").result()


def test_pools_under_run_draw_on_its_gpus_and_compete(kind, machine):
    machine("dgx-a100")
    code = f"""
import gpuselect
from tests.workers.tasks import look
with gpuselect.{kind.__name__}(map="4-6") as first, gpuselect.{kind.__name__}() as second:
    seen = second.submit(look).result()
    print(seen.index, seen.mask, seen.ordinal)
    try:
        gpuselect.{kind.__name__}(timeout=0)
    except gpuselect.GpuBusyError:
        print("busy")
"""
    said = output(cli("run", "-g4", "--only=4-7", "--", sys.executable, "-c", code))
    assert said == ("7 4,5,6,7 3" if kind is GpuThreadPool else "7 7 0") + "\nbusy"


def test_a_uuid_that_starts_another_names_one_gpu(kind, machine, tmp_path):
    path = tmp_path / "machine.json"
    path.write_text('{"gpus": [{"uuid": "GPU-10"}, {"uuid": "GPU-1"}]}')
    machine(path)
    assert sorted(each.index for each in census(kind, 2, gpus=2)) == [0, 1]


def test_errors_reach_the_caller_whole_and_nothing_stays_claimed(kind):
    with kind(initializer=int, initargs=("start",)) as pool:
        for _ in range(2):
            with pytest.raises(ValueError, match="start"):
                pool.submit(tasks.look).result()
    with pytest.raises(ValueError, match="task"), kind() as pool:
        pool.submit(int, "task").result()
    assert status()["claims"] == []
    pool.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"gpus": 0}, UsageError, "gpus cannot be 0"),
        ({"gpus": [0, 1]}, UsageError, "whole number"),
        ({"workers_per_gpu": 0.5}, UsageError, "workers_per_gpu"),
        ({"gpus": 3, "map": [0, 1]}, UsageError, "the pool needs 3"),
        ({"map": []}, UsageError, "names 0 GPUs"),
        ({"memroy": "1G"}, UsageError, "did you mean 'memory'"),
        ({"max_workers": 2}, UsageError, "give gpus and workers_per_gpu"),
        ({"initializer": 3}, UsageError, "initializer"),
        ({"initializer": int, "initargs": 3}, TypeError, "iterable"),
        ({"gpus": 5}, NoSuchGpuError, "5 GPUs are needed"),
        ({"map": [9]}, NoSuchGpuError, "GPU 9"),
        ({"workers_per_gpu": 5, "memory": "10G"}, NoSuchGpuError, "50.0 GiB"),
    ],
)
def test_bad_input_claims_nothing(kind, claims_dir, options, error, words):
    with pytest.raises(error, match=words):
        kind(**options)
    assert list(claims_dir.rglob("*.claim")) == []


def test_a_pool_takes_all_its_gpus_or_none(kind):
    holder()
    with pytest.raises(GpuBusyError):
        kind(gpus=4, timeout=0)
    assert len(status()["claims"]) == 1


def test_without_waiting_the_gpu_is_kept_until_the_last_task_ends(kind):
    barrier = multiprocessing.get_context("spawn").Barrier(2)
    pool = kind(only=0, initializer=tasks.share, initargs=(barrier,))
    running, queued = pool.submit(tasks.meet), pool.submit(tasks.look)
    pool.shutdown(wait=False)
    next_job = waiter("--only=0")
    barrier.wait()
    assert next_job.line() == "0"
    assert (running.result(0).index, queued.result(0).index) == (0, 0)


def test_a_callback_may_shut_the_pool_down(kind):
    barrier, done = multiprocessing.get_context("spawn").Barrier(2), threading.Event()
    with kind(initializer=tasks.share, initargs=(barrier,)) as pool:
        pool.submit(tasks.meet).add_done_callback(lambda _: (pool.shutdown(), done.set()))
        barrier.wait()
        assert done.wait(tasks.PATIENCE)


@pytest.mark.parametrize("ending", ["pass", "atexit.register(pool.shutdown)"])
def test_a_script_that_ends_first_still_runs_its_tasks(kind, script, ending):
    command = script(f"""
        import atexit, gpuselect
        if __name__ == "__main__":
            pool = gpuselect.{kind.__name__}()
            {ending}
            for number in range(3):
                pool.submit(print, number)
    """)
    result = run(*command)
    assert (output(result), "Traceback" in result.stderr) == ("0\n1\n2", False)


def test_ctrl_c_drops_the_queued_tasks(kind, script):
    command = script(f"""
        import os, sys, gpuselect

        def block():
            print("running")
            os.read(terminal, 1)

        terminal = os.open(f"/proc/{{os.getsid(0)}}/fd/0", os.O_RDONLY)
        if __name__ == "__main__":
            with gpuselect.{kind.__name__}() as pool:
                first = pool.submit(block)
                pool.submit(print, "queued").add_done_callback(lambda f: print(f.cancelled()))
                print("running")
                first.result()
    """)
    job = Job(*command, PYTHONUNBUFFERED=1)
    job.line(), job.line()
    job.signal(signal.SIGINT)
    assert job.line() == "True"
    assert job.finish().stdout == ""


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")
def test_workers_divide_their_gpus_cpus(kind):
    allowed = os.sched_getaffinity(0)
    first, second = census(kind, 2, only=0, workers_per_gpu=2, bind_cpu=True)
    assert (first.cpus & second.cpus, first.cpus | second.cpus) == (set(), allowed & {*range(32)})
    assert os.sched_getaffinity(0) == allowed


def test_pause_idle_is_refused_since_a_pool_cannot_be_paused(kind):
    with pytest.raises(UsageError, match="cannot be paused"):
        kind(pause_idle="1m")
