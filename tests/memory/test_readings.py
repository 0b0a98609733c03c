import pytest

from gpuselect._base.errors import NoSuchGpuError, UsageError
from gpuselect._base.units import GIB
from gpuselect._memory.readings import read_all_memory, read_memory
from tests.standin import Card


@pytest.fixture
def dgx(monkeypatch):
    monkeypatch.setenv("GPUSELECT_MACHINE", "dgx-a100")


def test_readings_agree_with_cuda_and_do_not_start_it(driver, check):
    cards = driver([Card(), Card(total=41 * GIB, reserved=GIB, used=10 * GIB)])
    child = check(
        cards,
        """
        reading = read_memory(1)
        print(reading, reading.format("MiB"), read_memory(1, reserve="2GiB"), sep="\\n")
        assert not cuda.has_started()
        cuda.set_device(1)
        assert (reading.free, reading.total) == cuda.call("cuMemGetInfo")
        assert read_memory() == reading
        """,
    )
    assert child.stdout.splitlines() == [
        "GPU 1: 10.0 GiB used (25%), 30.0 GiB free of 40.0 GiB",
        "GPU 1: 10240 MiB used (25%), 30720 MiB free of 40960 MiB",
        "GPU 1: 10.0 GiB used (25%), 30.0 GiB free of 40.0 GiB, 28.0 GiB available",
    ]


def test_what_the_driver_withholds_is_none(driver, check):
    code = """
        r = read_memory(reserve="10%")
        assert {r.free, r.used, r.total, r.percent_used, r.available, r.capacity(0.5)} == {None}
        print(r)
    """
    child = check(driver([Card(unsupported={"memory", "memory_v2"})]), code)
    assert child.stdout == "GPU 0: unknown used, unknown free of unknown\n"


def test_the_reserve_and_the_capacity(dgx):
    whole = read_memory(0)
    assert read_memory(0, reserve="1GiB").capacity(0.5) == (whole.free - GIB) // 2
    assert read_memory(0, reserve="25%").available == whole.free - whole.total // 4
    assert read_memory(0, reserve="1TiB").available == 0


def test_the_mask_decides_what_is_read(dgx, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    assert [reading.gpu.index for reading in read_all_memory()] == [5, 2]
    assert read_memory().gpu.index == 5
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert read_all_memory() == []
    with pytest.raises(NoSuchGpuError, match="no GPU"):
        read_memory()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: read_memory(8), NoSuchGpuError),
        (lambda: read_memory("host"), UsageError),
        (lambda: read_memory(reserve=512), UsageError),
        (lambda: read_memory().capacity(80), UsageError),
        (lambda: read_memory().format("furlongs"), UsageError),
    ],
)
def test_bad_input_is_refused(dgx, call, error):
    with pytest.raises(error, match=";"):
        call()


def test_idle_cache_counts_as_available(driver, check):
    cards = driver([Card(), Card()])
    check(
        cards,
        """
        import cupy, torch
        assert read_memory(1, count_cache=True).cached == 0 and not cuda.has_started()
        for size, state in (4, "active_allocated"), (2, "inactive"), (1, "inactive"):
            torch.cuda.hold(1, size * GIB, state)
        reading = read_memory(count_cache=True)
        assert (reading.cached, reading.largest_cached_block) == (3 * GIB, 2 * GIB)
        assert reading.available == reading.free + 3 * GIB
        assert read_memory().available == reading.free

        idle = cupy.get_default_memory_pool().idle_blocks
        idle.append(5 * GIB)
        assert read_memory(count_cache=True).largest_cached_block == 5 * GIB
        idle.append(GIB)
        reading = read_memory(count_cache=True)
        assert (reading.cached, reading.largest_cached_block) == (9 * GIB, None)
        assert read_memory(0, count_cache=True).cached == 0
        """,
    )
    assert cards.calls().count("cuDevicePrimaryCtxRetain") == 1


def test_a_budget_bounds_what_is_available(driver, check):
    code = """
        import torch
        with gpuselect.claim_best_gpu(memory=8 * GIB + 768 * MIB, only="1") as gpu:
            print(read_memory().available / GIB)
            torch.cuda.hold(gpu.ordinal, 2 * GIB, "active_allocated")
            torch.cuda.hold(gpu.ordinal, GIB, "inactive")
            print(read_memory(1).available / GIB, read_memory(count_cache=True).available / GIB)
    """
    assert check(driver([Card(), Card()]), code).stdout.split() == ["8.0", "5.0", "6.0"]
