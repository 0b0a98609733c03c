"""The sampler, on a back end whose readings the test sets."""

import dataclasses
import os
import threading
from types import SimpleNamespace

import pytest

from gpuselect._base import proc
from gpuselect._base.records import ClaimRecord, PythonCode
from gpuselect._claims import job_processes, peak
from gpuselect._claims.peak import PeakMeter
from gpuselect._devices.gpu import Gpu, GpuProcess
from tests.support import GIB, MIB, PATIENCE

CARD = Gpu(index=3, uuid="GPU-3", name="card", memory_total=80 * GIB, memory_reserved=0)


class Readings:
    is_real = True

    def __init__(self):
        self.own = 0
        self.others = 1
        self.full_readings = 0

    def free_memory(self, gpu):
        return 79 * GIB - self.own

    def close(self):
        pass

    def utilization(self, gpu):
        return 0

    def read_again(self, gpu):
        self.full_readings += 1
        processes = (
            GpuProcess(os.getpid(), self.own),
            *[GpuProcess(os.getppid(), GIB)] * self.others,
        )
        return dataclasses.replace(gpu, processes=processes, memory_free=self.free_memory(gpu))


@pytest.fixture
def readings():
    return Readings()


@pytest.fixture
def meter(readings):
    process = proc.this_process()
    record = ClaimRecord("id", os.geteuid(), PythonCode(process), (CARD.uuid,), (4 * GIB,))
    return PeakMeter(record, [CARD], readings)


def run_on_a_fake_clock(meter, monkeypatch, seconds, at):
    """Run the meter's thread for this long, calling at(now) before each of its looks."""
    clock, done = [0.0], threading.Event()

    def sleep(period):
        clock[0] += period
        at(clock[0])
        if clock[0] >= seconds:
            meter.stop()
            done.set()

    monkeypatch.setattr(peak, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(peak, "_sleep", sleep)
    meter.start()
    assert done.wait(PATIENCE)


@pytest.mark.parametrize("start", [0.01, 0.5, 2.93, 600.02])
def test_a_peak_of_100_ms_is_caught_however_long_the_job_was_idle(
    meter, readings, monkeypatch, start
):
    def at(now):
        readings.own = 3 * GIB if start <= now < start + 0.1 else 100 * MIB

    run_on_a_fake_clock(meter, monkeypatch, start + 1, at)
    assert (meter.peak, meter.latest) == (3 * GIB, 100 * MIB)


def test_an_idle_claim_looks_each_process_up_once(meter, readings, monkeypatch):
    looked_up, owner = [], peak.Owner
    monkeypatch.setattr(job_processes, "Owner", lambda *a: looked_up.append(a[0].pid) or owner(*a))
    run_on_a_fake_clock(meter, monkeypatch, 60, lambda now: None)
    assert sorted(looked_up) == sorted([os.getpid(), os.getppid()])
    assert readings.full_readings <= 31


def test_samples_grow_rarer_as_a_gpu_gets_crowded(meter, readings, monkeypatch):
    def at(now):
        readings.own += MIB

    readings.others = 199
    run_on_a_fake_clock(meter, monkeypatch, 10, at)
    assert 20 <= readings.full_readings <= 26


def test_an_excess_lasts_from_when_the_budget_was_passed_until_it_is_kept(meter, readings):
    def excess_at(size):
        readings.own = size
        meter.sample()
        return meter.excess

    assert excess_at(4 * GIB + 100 * MIB) is None
    first = excess_at(5 * GIB)
    assert "5.0 GiB on GPU 3, which is over its budget of 4.0 GiB" in str(first)
    assert excess_at(12 * GIB).since == first.since
    assert excess_at(GIB) is None
    assert excess_at(5 * GIB).since > first.since
