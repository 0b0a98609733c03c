import multiprocessing
import os
import signal
import threading
from concurrent.futures.process import BrokenProcessPool

import pytest

from gpuselect import GpuProcessPool, UsageError, claim_best_gpu
from tests.pausing.helpers import is_stopped
from tests.standin import Card
from tests.support import Job, mask_for, output, run, status, wait_for_exit, waiter
from tests.sweeps.helpers import until
from tests.workers import tasks


def test_a_dead_worker_fails_one_task_and_its_gpu_goes_to_its_replacement():
    with GpuProcessPool(only=2) as pool:
        first = pool.submit(tasks.look).result()
        rival = waiter("--only=2")
        fatal = pool.submit(os.kill, first.pid, signal.SIGKILL)
        second = pool.submit(tasks.look).result()
        with pytest.raises(BrokenProcessPool, match="on GPU 2 was killed by signal 9"):
            fatal.result()

        os.kill(second.pid, signal.SIGKILL)
        wait_for_exit(second.pid)
        third = pool.submit(tasks.look).result()
        assert not rival.has_spoken()
    assert (second.mask, third.mask, len({first.pid, second.pid, third.pid})) == ("2", "2", 3)
    assert rival.line() == "2"


def test_a_death_leaves_the_other_workers_running():
    barrier = multiprocessing.get_context("spawn").Barrier(2)
    with GpuProcessPool(2, initializer=tasks.share, initargs=(barrier,)) as pool:
        waiting = pool.submit(tasks.meet)
        assert "exited with 7" in str(pool.submit(os._exit, 7).exception())
        assert {pool.submit(tasks.meet).result().index, waiting.result().index} == {0, 1}


def test_a_death_shows_though_the_workers_child_lives(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with GpuProcessPool() as pool:
        error = pool.submit(tasks.die_leaving_a_child, fifo).exception()
        fifo.write_text("")
    assert "exited with 3" in str(error)


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_workers_are_renewed_and_keep_their_gpu_whatever_the_owner_claims_later(method, script):
    command = script(f"""
        import multiprocessing, os, gpuselect
        from tests.workers.tasks import look

        if __name__ == "__main__":
            context = multiprocessing.get_context("{method}")
            pool = gpuselect.GpuProcessPool(only=3, max_tasks_per_child=2, mp_context=context)
            with pool, gpuselect.claim_best_gpu(memory="1G"):
                first, second, third = (pool.submit(look).result() for _ in range(3))
                print(first.mask, third.mask, first.pid == second.pid != third.pid)
                print(pool.submit(os.getenv, "CUPY_GPU_MEMORY_LIMIT").result())
    """)
    assert output(run(*command)) == "3 3 True\nNone"


def test_a_worker_gets_its_own_budget_as_its_limit():
    with claim_best_gpu(memory="10G"):
        expected = os.environ["CUPY_GPU_MEMORY_LIMIT"]
    with GpuProcessPool(workers_per_gpu=2, memory="10G") as pool:
        assert pool.submit(os.getenv, "CUPY_GPU_MEMORY_LIMIT").result() == expected
    with GpuProcessPool(memory="10G", enforce=False) as pool:
        assert pool.submit(os.getenv, "CUPY_GPU_MEMORY_LIMIT").result() is None


def test_a_script_that_starts_cuda_as_it_is_imported_sees_only_the_workers_gpu(driver, script):
    cards = driver([Card(), Card(), Card()]).cards
    command = script("""
        import gpuselect
        from gpuselect._devices.nvidia.cuda import visible_devices

        AT_IMPORT = visible_devices()

        def seen():
            return AT_IMPORT

        if __name__ == "__main__":
            with gpuselect.GpuProcessPool(only=2) as pool:
                print(*pool.submit(seen).result())
    """)
    result = run(*command)
    assert (output(result), result.stderr) == (cards[2].uuid[4:].replace("-", ""), "")


def test_a_script_with_no_main_guard_is_told_so(script):
    command = script("""
        import gpuselect
        with gpuselect.GpuProcessPool(4) as pool:
            pool.submit(int).result()
    """)
    result = run(*command)
    assert (result.returncode, 'under `if __name__ == "__main__":`' in result.stderr) == (1, True)


def test_a_busy_worker_keeps_its_gpu_until_it_follows_its_killed_owner(script):
    command = script("""
        import os, signal, gpuselect

        def block():
            print(os.getpid(), flush=True)
            signal.pause()

        if __name__ == "__main__":
            gpuselect.GpuProcessPool(map=[1, 2]).submit(block).result()
    """)
    job = Job(*command)
    worker = int(job.line())
    os.kill(worker, signal.SIGSTOP)
    until(lambda: is_stopped(worker))
    job.kill()
    assert (mask_for("--only=1"), mask_for("--only=2")) == (75, "2")
    os.kill(worker, signal.SIGCONT)
    wait_for_exit(worker)
    assert status()["claims"] == []


def test_what_cannot_be_pickled_fails_only_its_task():
    with GpuProcessPool() as pool:
        worker = pool.submit(os.getpid).result()
        assert "pickle" in str(pool.submit(id, threading.Lock()).exception())
        assert "pickle" in str(pool.submit(threading.Lock).exception())
        error = pool.submit(tasks.raise_awkwardly).exception()
        assert "AwkwardError('this and that')" in str(error)
        assert "in raise_awkwardly" in str(error.__cause__)
        assert pool.submit(os.getpid).result() == worker
    with GpuProcessPool(initializer=id, initargs=(threading.Lock(),)) as pool:
        assert "pickle" in str(pool.submit(int).exception())


@pytest.mark.parametrize("options", [{"max_tasks_per_child": 0}, {"mp_context": "spawn"}])
def test_bad_input(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        GpuProcessPool(**options)
