import os
import sys

from gpuselect import _processes
from gpuselect._sweeps.host_use import Host, HostMeter, HostUse
from tests.support import Job
from tests.sweeps.helpers import until


def test_a_busy_job_is_seen_to_take_a_processor_that_the_host_then_lacks():
    cpu, meter = min(os.sched_getaffinity(0)), HostMeter()
    busy = Job("taskset", "-c", cpu, sys.executable, "-c", "while True: pass")
    until(lambda: meter.sample([_processes.find(busy.pid)]) or meter.use.processors > 0.1)
    assert meter.use.processors <= 1.1
    assert Host().shortage(HostUse(processors=1.0), 1, [cpu]) == "processors"
    assert Host().shortage(HostUse(processors=0.1), 1, [cpu]) is None
