import os
import sys

import pytest

from gpuselect._base import proc
from gpuselect._sweeps.lessons import HostCapacity, HostMeter, HostUse
from tests.support import Job
from tests.sweeps.helpers import until


def test_a_busy_job_is_seen_to_take_a_processor_that_the_host_then_lacks():
    cpu, meter = min(os.sched_getaffinity(0)), HostMeter()
    busy = Job("taskset", "-c", cpu, sys.executable, "-c", "while True: pass")
    until(lambda: meter.sample([proc.find(busy.pid)]) or meter.use.processors > 0.1)
    assert meter.use.processors <= 1.1
    assert HostCapacity().shortage(HostUse(processors=1.0), 1, 1, [cpu]) == "processors"
    assert HostCapacity().shortage(HostUse(processors=0.1), 1, 1, [cpu]) is None


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "15", "cpu/a/cpu.cfs_period_us": "10"}),
    ],
)
def test_a_control_groups_quota_limits_the_jobs_on_an_idle_host(sysroot, tmp_path, group, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {f"proc/{os.getpid()}/cgroup": group}).items():
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_text(text)
    shortages = [
        HostCapacity().shortage(HostUse(processors=0.5), 1, running, [0]) for running in (3, 4)
    ]
    assert shortages == [None, "processors"]


def test_memory_is_measured_on_a_kernel_without_pss_anon(monkeypatch):
    read, meter = proc.read, HostMeter()
    monkeypatch.setattr(proc, "read", lambda *file: read(*file).replace("Pss_", "Old_"))
    meter.sample([proc.this_process()])
    assert meter.use.memory > 2**20
