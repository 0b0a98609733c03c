"""An ordinary job that needs the whole GPU. It prints the time at which it started."""

import time

started = time.time()

from cuda.bindings import driver  # noqa: E402

driver.cuInit(0)
driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
_, _, total = driver.cuMemGetInfo()
# This job's own context takes about 530 MiB, and so would any other that was left on the GPU.
(status, _) = driver.cuMemAlloc(total - 800 * 2**20)
assert not status, status
print(started)
