import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuselect._base.errors import MemoryLimitError, UsageError
from gpuselect._base.units import GIB, MIB
from gpuselect._devices.gpu import Gpu
from gpuselect._memory.ledger import MemoryLedger
from tests.standin import Card


def test_counts_by_gpu_group_and_tag_with_peaks():
    ledger = MemoryLedger()
    ledger.add(0, "1GiB", tag="weights")
    ledger.add(Gpu(index=1, uuid="GPU-1", name="card"), "2GiB", tag="weights")
    ledger.add(1, 100)
    ledger.add("host", "4GiB")
    ledger.remove(1, "1.5GiB", tag="weights")
    assert [ledger.used(where) for where in (0, 1, "device", "host")] == [
        GIB,
        512 * MIB + 100,
        1536 * MIB + 100,
        4 * GIB,
    ]
    assert ledger.used("device", tag="weights") == 1536 * MIB
    assert (ledger.peak(1, tag="weights"), ledger.peak("device")) == (2 * GIB, 3 * GIB + 100)


def test_mig_slices_are_counted_apart():
    first, second = (Gpu(index=0, uuid=f"MIG-{n}", name="slice", mig_index=n) for n in (0, 1))
    ledger = MemoryLedger({first: 10})
    ledger.add(second, 20)
    assert (ledger.used(first), ledger.used("0:1"), ledger.used("device")) == (0, 20, 20)


@pytest.mark.parametrize(
    ("where", "room", "named"),
    [(0, GIB, "GPU 0"), (1, GIB, "all GPUs"), ("host", 8 * GIB, "the host")],
)
def test_a_limit_can_be_reached_but_not_passed(where, room, named):
    ledger = MemoryLedger(limits={0: "1GiB", "device": "3GiB", "host": "8GiB"})
    ledger.add(2, "2GiB")
    assert ledger.fits(where, room)
    assert not ledger.fits(where, room + 1)
    with pytest.raises(MemoryLimitError, match=named):
        ledger.add(where, room + 1)
    assert (ledger.peak(where), ledger.used("device")) == (0, 2 * GIB)


@pytest.mark.parametrize("none", [None, 0, -1, "0", "-1GiB"])
def test_limits_can_change_and_be_lifted(none):
    ledger = MemoryLedger()
    ledger.add(0, 100)
    ledger.set_limit(0, 50)
    assert (ledger.limit(0), ledger.used(0), ledger.fits(0, 1)) == (50, 100, False)
    ledger.set_limit(0, none)
    assert (ledger.limit(0), ledger.fits(0, "1TiB")) == (None, True)


def test_the_largest_buffer_bounds_one_addition_only():
    ledger = MemoryLedger(largest_buffer="1MiB")
    ledger.add(0, MIB)
    ledger.add(0, MIB)
    with pytest.raises(MemoryLimitError, match="largest buffer"):
        ledger.add("host", MIB + 1)
    ledger.largest_buffer = 0
    assert ledger.fits("host", MIB + 1)


def test_arguments_override_the_environment(monkeypatch):
    monkeypatch.setenv("GPUSELECT_LEDGER_LIMITS", "0=1GiB, device=3G,host=8GiB,")
    monkeypatch.setenv("GPUSELECT_LEDGER_LARGEST_BUFFER", "512M")
    ledger = MemoryLedger({"device": 0, "host": "2GiB"})
    assert [ledger.limit(where) for where in (0, "device", "host")] == [GIB, None, 2 * GIB]
    assert ledger.largest_buffer == 512 * MIB
    assert MemoryLedger(largest_buffer=0).largest_buffer is None


@pytest.mark.parametrize("value", ["1GiB", "gpu=1GiB", "0=lots"])
def test_a_bad_variable_is_named(monkeypatch, value):
    monkeypatch.setenv("GPUSELECT_LEDGER_LIMITS", value)
    with pytest.raises(UsageError, match="in GPUSELECT_LEDGER_LIMITS"):
        MemoryLedger()


@pytest.mark.parametrize(("where", "size", "tag"), [(0, 11, "a"), (0, 1, "b"), (1, 1, "a")])
def test_removing_more_than_was_added_is_an_error(where, size, tag):
    ledger = MemoryLedger()
    ledger.add(0, 10, tag="a")
    with pytest.raises(UsageError, match="cannot remove"):
        ledger.remove(where, size, tag=tag)
    assert ledger.used("device") == 10


@pytest.mark.parametrize(
    ("where", "size"), [("device", 1), ("disk", 1), (-1, 1), (True, 1), (0, -1), (0, 1.5), (0, "x")]
)
def test_bad_input_is_refused(where, size):
    with pytest.raises(UsageError, match=";"):
        MemoryLedger().add(where, size)


def test_threads_never_pass_the_limit_together():
    ledger = MemoryLedger({"device": 2000})

    def take_all(gpu):
        taken = 0
        try:
            while True:
                ledger.add(gpu, 1)
                taken += 1
        except MemoryLimitError:
            return taken

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            taken = list(threads.map(take_all, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert taken == [ledger.used(gpu) for gpu in range(8)]
    assert sum(taken) == ledger.peak("device") == 2000


def test_the_report_gives_each_tags_size_and_share():
    ledger = MemoryLedger({"host": "8GiB"})
    assert MemoryLedger().report() == "nothing is booked"
    ledger.add("host", "2GiB", tag="batch")
    ledger.add("host", "3GiB", tag="index")
    ledger.remove("host", "1GiB", tag="batch")
    assert ledger.report().splitlines() == [
        "host: 4.0 GiB used, peak 5.0 GiB, limit 8.0 GiB",
        "  index    3.0 GiB  75.0%  peak 3.0 GiB",
        "  batch    1.0 GiB  25.0%  peak 2.0 GiB",
    ]


def test_the_default_place_is_the_callers_gpu(driver, check):
    code = """
        ledger = MemoryLedger()
        ledger.add(None, 1)
        with gpuselect.claim_best_gpu(only="2"):
            ledger.add(None, 20)
            assert ledger.used() == 20
        print(ledger.used(1), ledger.used(2))
    """
    child = check(driver([Card(), Card(), Card()]), code, CUDA_VISIBLE_DEVICES="1,2")
    assert child.stdout == "1 20\n"
