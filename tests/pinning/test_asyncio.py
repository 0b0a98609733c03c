"""Claims in asyncio tasks."""

import pytest

from tests.standin import Card
from tests.support import holder, mask_for, output, python, python_job, status

PRELUDE = """
        import asyncio, contextlib, os
        from gpuselect import *
        from gpuselect._devices.nvidia import cuda
        from functools import partial
        claim_late = partial(claim_best_gpu, allow_late=True)
        def mask(): return os.environ.get("CUDA_VISIBLE_DEVICES")
        def is_right(gpu):
            "Start CUDA, as a job would, and ask it which GPU the ordinal means."
            return current_gpu() is gpu and cuda.ordinal_of(gpu.uuid) == gpu.ordinal
"""
WORK = """
        async def work(together):
            gpu = current_gpu()
            assert is_right(gpu)
            await together.wait()
            assert is_right(gpu) and await asyncio.to_thread(current_gpu) is gpu
            return gpu.index
"""
WAYS = {
    "with": """
        async def task(together):
            with claim_late(): return await work(together)
    """,
    "async with": """
        async def task(together):
            async with claim_late(): return await work(together)
    """,
    "one claim for all": """
        claim = claim_late()
        async def task(together):
            async with claim: return await work(together)
    """,
    "acquire": """
        async def task(together):
            claim = claim_late()
            claim.acquire()
            try: return await work(together)
            finally: claim.release()
    """,
    "decorator": """
        task = claim_late()(work)
    """,
}


def printed(code, **environment):
    return output(python(PRELUDE + code, **environment)).splitlines()


@pytest.fixture
def cards(driver):
    desktops = [Card(graphics=[(1, size * 2**30)]) for size in (6, 3)]
    return driver([*desktops, Card(name="New", speed=9)])


@pytest.mark.parametrize("way", WAYS)
def test_gathered_tasks_get_a_gpu_each(cards, way):
    main = """
        async def main():
            together, before = asyncio.Barrier(3), dict(os.environ)
            print(sorted(await asyncio.gather(*(task(together) for _ in range(3)))))
            print(current_gpu(), dict(os.environ) == before)
        asyncio.run(main())
    """
    assert printed(WORK + WAYS[way] + main) == ["[0, 1, 2]", "None True"]


@pytest.mark.parametrize("statement", ["with", "async with"])
def test_a_single_task_narrows_the_mask(cards, statement):
    assert printed(f"""
        async def main():
            bystander = asyncio.create_task(asyncio.sleep(60))
            {statement} claim_best_gpu() as gpu:
                in_thread = await asyncio.get_running_loop().run_in_executor(None, current_gpu)
                print(mask(), gpu.torch_device, in_thread is gpu, cuda.has_started())
                with claim_best_gpu(timeout=0) as inner: print(inner.index)
        asyncio.run(main())
    """) == ["2 cuda:0 True False", "2"]


def test_a_later_task_of_another_kind_gets_another_gpu(cards):
    assert printed("""
        async def first(go_on):
            with claim_best_gpu() as gpu:
                await go_on.wait()
                print(gpu.index, is_right(gpu))
        async def main():
            go_on = asyncio.Event()
            other = asyncio.create_task(first(go_on))
            await asyncio.sleep(0)
            print(current_gpu())
            with claim_best_gpu(allow_late=True) as gpu:
                go_on.set()
                await other
                print(gpu.index, is_right(gpu), get_device() == gpu.ordinal)
            print(mask())
        asyncio.run(main())
    """) == ["None", "2 True", "1 True True", "None"]


def test_tasks_divide_the_claim_that_they_were_started_in(machine):
    machine("dgx-a100")
    assert printed("""
        async def task(together):
            async with claim_best_gpu() as gpu:
                await together.wait()
                return gpu.index, mask().split(",")[gpu.ordinal]
        async def main():
            with claim_gpus(2, only="5,6"):
                together = asyncio.Barrier(2)
                print(sorted(await asyncio.gather(*(task(together) for _ in range(4)))))
        asyncio.run(main())
    """) == ["[(5, '5'), (5, '5'), (6, '6'), (6, '6')]"]


def test_a_plain_with_does_not_wait_for_a_task_that_it_would_block(one_gpu):
    assert printed("""
        async def task():
            with claim_best_gpu(): await asyncio.sleep(0)
        async def main():
            _, error = await asyncio.gather(task(), task(), return_exceptions=True)
            print(type(error).__name__, "async with" in str(error))
        asyncio.run(main())
    """) == ["GpuBusyError True"]


def test_a_wait_lets_the_loop_run_and_can_be_cancelled(one_gpu):
    other = holder()
    job = python_job(
        PRELUDE
        + """
        async def task():
            async with claim_best_gpu(): print("claimed")
        async def main():
            waiting = asyncio.create_task(task())
            await asyncio.to_thread(input)
            waiting.cancel()
            with contextlib.suppress(asyncio.CancelledError): await waiting
            print("cancelled"); input()
            await task()
        asyncio.run(main())
    """
    )
    job.says("waiting for")
    job.tell()
    assert (job.line(), status()["waiting"]) == ("cancelled", [])
    job.tell()
    other.finish()
    assert job.line() == "claimed"


def test_a_cancellation_at_any_moment_leaves_nothing_claimed(one_gpu):
    job = python_job(
        PRELUDE
        + """
        async def task():
            async with claim_best_gpu(): await asyncio.sleep(60)
        async def main():
            for step in range(60):
                claiming = asyncio.create_task(task())
                await asyncio.sleep(step / 10000)
                while not claiming.done():
                    claiming.cancel()
                    await asyncio.sleep(0)
            print(mask()); input()
        asyncio.run(main())
    """
    )
    assert (job.line(), mask_for()) == ("None", "0")


def test_a_claim_that_a_finished_task_acquired_stays_the_threads(one_gpu):
    assert printed("""
        claim = claim_best_gpu()
        async def set_up(): return claim.acquire()
        gpu = asyncio.run(set_up())
        print(current_gpu() is gpu, claim.acquire() is gpu)
        claim.release()
        print(current_gpu())
    """) == ["True True", "None"]


def test_a_block_may_be_left_by_another_task_or_thread(machine):
    machine("dgx-a100")
    assert printed("""
        claim = claim_late()
        async def stream():
            async with claim: yield
        async def bystander(go_on):
            async with claim as gpu:
                await go_on.wait()
                print(current_gpu() is gpu)
        async def main():
            go_on = asyncio.Event()
            other = asyncio.create_task(bystander(go_on))
            await anext(items := stream())
            await asyncio.create_task(items.aclose())
            go_on.set()
            await other
            print(len(rank_gpus()))
            stack = contextlib.AsyncExitStack()
            await stack.enter_async_context(claim)
            await asyncio.create_task(stack.aclose())
            print(len(rank_gpus()))
            await asyncio.to_thread(stack.enter_context, claim)
            await stack.aclose()
            print(len(rank_gpus()))
        asyncio.run(main())
    """) == ["True", "8", "8", "8"]


def test_acquiring_again_in_a_child_task_changes_nothing(one_gpu):
    assert printed("""
        claim = claim_best_gpu()
        async def again(): return claim.acquire()
        async def main():
            print(claim.acquire() is await asyncio.create_task(again()))
        asyncio.run(main())
    """) == ["True"]


def test_a_lone_claim_beside_a_new_task_narrows_the_mask(cards):
    assert printed("""
        async def heartbeat(): await asyncio.sleep(60)
        async def main():
            beating = asyncio.create_task(heartbeat())
            with claim_best_gpu() as gpu: print(mask(), gpu.torch_device, is_right(gpu))
        asyncio.run(main())
    """) == ["2 cuda:0 True"]


def test_the_first_task_does_not_hide_the_gpus_from_one_that_allows_a_late_claim(cards):
    assert printed("""
        async def train(together):
            with claim_best_gpu() as gpu:
                print(gpu.index, is_right(gpu))
                await together.wait()
        async def evaluate(together):
            with claim_best_gpu(allow_late=True) as gpu:
                print(gpu.index, is_right(gpu))
                await together.wait()
        async def main():
            together = asyncio.Barrier(2)
            await asyncio.gather(train(together), evaluate(together))
        asyncio.run(main())
    """) == ["2 True", "1 True"]


def test_many_tasks_need_few_threads_and_keep_their_timeout(one_gpu):
    assert printed("""
        import threading
        async def task():
            async with claim_best_gpu(timeout=0.05): await asyncio.Event().wait()
        async def main():
            tasks = [asyncio.create_task(task()) for _ in range(30)]
            await asyncio.sleep(0)
            print(threading.active_count() < 10)
            ending = asyncio.as_completed(tasks)
            ends = await asyncio.gather(*(next(ending) for _ in range(29)), return_exceptions=True)
            print({type(error).__name__ for error in ends})
        asyncio.run(main())
    """) == ["True", "{'GpuBusyError'}"]


def test_a_claim_in_a_tasks_subprocess_never_gets_another_tasks_gpu(machine):
    machine("dgx-a100")
    assert printed("""
        import subprocess
        def child(**mask):
            command = "gpuselect run --timeout=0 -- printenv CUDA_VISIBLE_DEVICES".split()
            return int(subprocess.check_output(command, env=os.environ | mask))
        async def task(together):
            async with claim_late() as gpu:
                await together.wait()
                print(child(CUDA_VISIBLE_DEVICES=str(gpu.index)) == gpu.index, child())
                await together.wait()
        async def main():
            together = asyncio.Barrier(2)
            await asyncio.gather(task(together), task(together))
        asyncio.run(main())
    """) == ["True 2", "True 2"]


def test_tasks_that_take_turns_are_not_told_of_a_circle_of_waits(machine):
    machine("dgx-a100")
    main = """
        async def task():
            async with claim_late(only="0,1"): await asyncio.sleep(0.01)
        async def main(): await asyncio.gather(*(task() for _ in range(16)))
        asyncio.run(main())
    """
    result = python(PRELUDE + main)
    assert output(result) == "" and "circle" not in result.stderr


@pytest.mark.parametrize("statement", ["with", "async with"])
def test_a_second_task_may_not_move_the_first_ones_device(cards, statement):
    assert printed(f"""
        async def task(done):
            try:
                {statement} claim_best_gpu() as gpu:
                    assert is_right(gpu)
                    await done.wait()
                    return mask() == str(gpu.index), len(cuda.visible_devices())
            except UsageError as error:
                done.set()
                return "allow_late=True" in str(error), 0
        async def main():
            done = asyncio.Event()
            print(sorted(await asyncio.gather(task(done), task(done))))
        asyncio.run(main())
    """) == ["[(True, 0), (True, 1)]"]


def test_tasks_may_share_one_gpu_and_then_see_only_that(cards):
    assert printed("""
        async def task(together):
            async with claim_best_gpu(memory="10G", only=1) as gpu:
                await together.wait()
                return mask(), gpu.torch_device
        async def main():
            together = asyncio.Barrier(2)
            print(set(await asyncio.gather(task(together), task(together))))
        asyncio.run(main())
    """) == ["{('1', 'cuda:0')}"]
