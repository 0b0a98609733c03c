"""time_driver.py PID: prints the seconds that the driver alone takes to pause that process."""

import sys
import time

from cuda.bindings import driver

driver.cuInit(0)
times = [time.monotonic()]
for step in ("Lock", "Checkpoint", "Restore", "Unlock"):
    (status,) = getattr(driver, f"cuCheckpointProcess{step}")(int(sys.argv[1]), None)
    assert not status, status
    times.append(time.monotonic())
print(times[2] - times[0])
