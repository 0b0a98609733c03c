import functools
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from gpuselect import UsageError, claim_gpus, current_gpu, pin_worker
from tests.support import GIB, cli, mask_for, output, python, status
from tests.workers import tasks

SPAWN = multiprocessing.get_context("spawn")


def test_multiprocessing_workers_hold_their_gpus_until_they_end():
    with SPAWN.Pool(2, tasks.pin_and_share, (SPAWN.Barrier(2), {"only": "1,3"})) as pool:
        seen = pool.map(tasks.meet, range(2), chunksize=1)
        assert sorted((each.index, each.mask) for each in seen) == [(1, "1"), (3, "3")]
        assert mask_for("--only=1,3") == 75
    assert status()["claims"] == []


def test_forked_workers_draw_on_their_parents_claim_and_hand_over():
    code = """
        import multiprocessing, gpuselect
        from tests.workers import tasks

        fork = multiprocessing.get_context("fork")
        with gpuselect.claim_gpus(2, only="2,3"):
            arguments = (fork.Barrier(2), {})
            with fork.Pool(2, tasks.pin_and_share, arguments, maxtasksperchild=1) as pool:
                seen = pool.map(tasks.meet, range(4), chunksize=1)
        print(sorted(each.mask for each in seen), len({each.pid for each in seen}))
    """
    assert output(python(code)) == "['2', '2', '3', '3'] 4"


def test_executor_workers_share_a_gpu_by_budget():
    arguments = (SPAWN.Barrier(2), {"only": 2, "memory": "10G"})
    with ProcessPoolExecutor(2, SPAWN, tasks.pin_and_share, arguments) as pool:
        seen = list(pool.map(tasks.meet, range(2)))
    assert [(each.mask, each.budget) for each in seen] == [("2", 10 * GIB)] * 2
    assert status()["claims"] == []


def test_a_threads_gpu_is_released_as_it_ends():
    with ThreadPoolExecutor(2, "", tasks.pin_and_share, (threading.Barrier(2), {})) as pool:
        assert len({each.index for each in pool.map(tasks.meet, range(2))}) == 2
        assert (current_gpu(), os.environ.get("CUDA_VISIBLE_DEVICES")) == (None, None)
    assert status()["claims"] == []


def test_threads_leave_no_trace_and_survive_a_fork_and_an_exit():
    code = """
        import os, threading, gpuselect
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:
            pool.submit(gpuselect.pin_worker).result()
            if os.fork() == 0:
                os._exit(0)
            os.wait()
        for thread in threading.enumerate()[1:]:
            thread.join()
        never_closed = ThreadPoolExecutor(1)
        print(never_closed.submit(gpuselect.pin_worker, only=0, timeout=0).result().index)
    """
    assert output(python(code)) == "0"


def test_more_threads_than_gpus_still_finish():
    with claim_gpus(1, only=3), ThreadPoolExecutor(3, initializer=pin_worker) as pool:
        futures = [pool.submit(tasks.look) for _ in range(6)]
    assert {future.result().index for future in futures} == {3}


def test_calling_it_again_gives_the_same_gpu_but_still_checks_the_request():
    with ThreadPoolExecutor(1, initializer=functools.partial(pin_worker, only=2)) as pool:
        assert pool.submit(pin_worker).result().index == 2
        assert len(status()["claims"]) == 1
        with pytest.raises(UsageError, match="did you mean 'memory'"):
            pool.submit(pin_worker, memroy="1G").result()


def test_a_request_in_initargs_is_told_where_to_go():
    with pytest.raises(UsageError, match=r"functools\.partial"):
        pin_worker({"memory": "1G"})


def test_optional_gives_the_cpu():
    code = "import gpuselect; print(gpuselect.pin_worker(optional=True).torch_device)"
    assert output(python(code, CUDA_VISIBLE_DEVICES="")) == "cpu"


def test_current_gpu_under_run():
    code = "from tests.workers.tasks import look; print(*look()[:4])"
    said = output(cli("run", "--only=2", "--memory=1G", "--", sys.executable, "-c", code))
    assert said == f"2 2 0 {GIB}"
