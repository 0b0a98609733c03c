import pytest

from gpuselect._base.units import GIB
from tests.standin import Card


def test_the_pool_books_by_tag_and_keeps_to_the_budget(driver, check):
    code = """
        with gpuselect.claim_best_gpu(memory="2GiB") as gpu:
            pool = memory_pool()
            assert memory_pool(gpu) is pool
            weights = pool.allocate("1GiB", tag="weights")
            assert weights.__cuda_array_interface__["data"] == (weights.pointer, False)
            with pool.allocate(pool.limit - GIB, tag="batch"):
                assert pool.ledger.used(gpu, tag="batch") == 256 * MIB
                print(refusal(MemoryLimitError, pool.allocate, 1))
            assert pool.used == pool.ledger.used() == GIB
            del weights
            assert pool.used == pool.ledger.used() == 0
    """
    assert "a limit of 1.2 GiB" in check(driver([Card()]), code).stdout


@pytest.mark.parametrize(("limits", "mib"), [("", 1280), ("0=9GiB", 1280), ("0=1GiB", 1024)])
def test_the_pools_own_ledger_has_the_tightest_limit(driver, check, monkeypatch, limits, mib):
    monkeypatch.setenv("GPUSELECT_LEDGER_LIMITS", limits)
    code = """
        with gpuselect.claim_best_gpu(memory="2GiB") as gpu:
            print(memory_pool().ledger.limit(gpu) // MIB)
    """
    assert int(check(driver([Card()]), code).stdout) == mib


def test_the_end_of_the_claim_gives_everything_back(driver, check):
    code = """
        cuda.set_device(0)
        free, _ = cuda.call("cuMemGetInfo")
        with gpuselect.claim_best_gpu() as gpu:
            pool = memory_pool(initial_size="1GiB")
            assert pool.limit is None
            assert cuda.call("cuMemGetInfo")[0] == free - GIB
            buffer = pool.allocate("2GiB")
        assert cuda.call("cuMemGetInfo")[0] == free
        assert pool.closed and buffer.closed and pool.ledger.used(0) == 0
        buffer.close()
        refusal(UsageError, lambda: buffer.pointer)
        refusal(UsageError, memory_pool, gpu)
        refusal(UsageError, memory_pool)
        print(refusal(UsageError, pool.allocate, 1))
    """
    assert "closed" in check(driver([Card()]), code).stdout


def test_refusals_leave_nothing_behind(driver, check):
    code = """
        ledger = MemoryLedger({"device": "20GiB"})
        with gpuselect.claim_best_gpu(min_free="1GiB"):
            print(refusal(MemoryLimitError, memory_pool, initial_size="11GiB"))
            assert not cuda.call("cuDevicePrimaryCtxGetState", 0)[1]
            pool = memory_pool(ledger=ledger)
            print(refusal(MemoryLimitError, pool.allocate, "11GiB"))
            print(refusal(MemoryLimitError, pool.allocate, "21GiB"))
            refusal(UsageError, pool.allocate, 0)
            refusal(UsageError, memory_pool, initial_size="1GiB")
            assert pool.used == ledger.used("device") == 0
            pool.close()
            assert memory_pool(initial_size="1GiB") is not pool
    """
    said = check(driver([Card(reserved=0, used=70 * GIB)]), code).stdout.splitlines()
    assert "more than the 10.0 GiB free" in said[0]
    assert "the driver has no room" in said[1]
    assert "all GPUs" in said[2]


def test_each_gpu_has_a_pool_that_any_thread_can_use(driver, check):
    code = """
        from concurrent.futures import ThreadPoolExecutor

        def allocate(gpu):
            buffer = memory_pool(gpu).allocate((gpu.ordinal + 1) * 32 * MIB)
            assert cuda.get_device() is None
            return buffer

        with gpuselect.claim_gpus(2) as gpus, ThreadPoolExecutor(4) as threads:
            buffers = list(threads.map(allocate, [*gpus] * 4))
            for gpu in gpus:
                cuda.set_device(gpu.ordinal)
                free, total = cuda.call("cuMemGetInfo")
                print(memory_pool(gpu).used // MIB, (total - free) // MIB)
    """
    assert check(driver([Card(), Card()]), code).stdout.splitlines() == ["128 128", "256 256"]
