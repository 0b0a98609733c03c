"""The part of CuPy's memory pool that gpuselect talks to, over the stand-in driver.

Like the real one, it reads its variable for all devices when the pool is first used, and its
calls act on the current device.
"""

import os
from types import SimpleNamespace

from gpuselect._devices.nvidia import cuda as driver


def _get_device():
    driver.call("cuInit", 0)
    return driver.get_device() or 0


def _set_device(ordinal):
    driver.call("cuInit", 0)
    driver.call("cuCtxSetCurrent", driver.call("cuDevicePrimaryCtxRetain", ordinal))


class _Pool:
    limits = None

    def __init__(self):
        self.idle_blocks = []

    def get_limit(self):
        if self.limits is None:
            limit = int(os.environ.get("CUPY_GPU_MEMORY_LIMIT", 0))
            self.limits = [limit for _ in driver.visible_devices()]
        return self.limits[_get_device()]

    def set_limit(self, size):
        self.get_limit()
        self.limits[_get_device()] = size

    def free_bytes(self):
        return sum(self.idle_blocks)

    total_bytes = free_bytes

    def free_all_blocks(self):
        self.idle_blocks.clear()

    def n_free_blocks(self):
        return len(self.idle_blocks)


_pool = _Pool()
cuda = SimpleNamespace(
    runtime=SimpleNamespace(getDevice=_get_device, setDevice=_set_device),
    Device=lambda ordinal: SimpleNamespace(use=lambda: _set_device(ordinal)),
)


def get_default_memory_pool():
    return _pool
