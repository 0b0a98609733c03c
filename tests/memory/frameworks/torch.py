"""The part of PyTorch's CUDA allocator that gpuselect talks to, over the stand-in driver.

Like the real one, it reads its variable once, and starts CUDA only when it has to. Its
cudaMallocAsync allocator ignores the limit in the variable, and has a huge fraction for no limit.
"""

import contextlib
import os
import re
from types import SimpleNamespace

from gpuselect._devices.nvidia import cuda as driver

__version__ = os.environ.get("TORCH_VERSION", "2.11.0+cu130")
_C = SimpleNamespace(_cuda_getDeviceCount=lambda: driver.call("cuDeviceGetCount"))

_options = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
_option = re.search(r"per_process_memory_fraction:([\d.]+)", _options)
_is_async = "backend:cudaMallocAsync" in _options
_first_fraction = 2.0**27 if _is_async else float(_option[1]) if _option else 1.0


class _Cuda:
    def __init__(self):
        self.queued = []
        self.fractions = None
        self.visited = set()
        # (device, size, state) for each block of the cache.
        self.blocks = []

    def init(self):
        if self.fractions is None:
            self.fractions = [_first_fraction for _ in driver.visible_devices()]
            for call in self.queued:
                call()

    def is_initialized(self):
        return self.fractions is not None

    def is_available(self):
        return bool(driver.visible_devices())

    def _lazy_call(self, call):
        if self.is_initialized():
            call()
        else:
            self.queued.append(call)

    def set_device(self, ordinal):
        self.init()

    @contextlib.contextmanager
    def device(self, ordinal):
        self.visited.add(ordinal)
        yield

    def get_allocator_backend(self):
        return "cudaMallocAsync" if _is_async else "native"

    def get_per_process_memory_fraction(self, device):
        self.init()
        # The real one divides a whole number of bytes by the total.
        total = driver.call("cuDeviceTotalMem", device)
        return int(self.fractions[device] * total) / total

    def set_per_process_memory_fraction(self, fraction, device):
        assert isinstance(fraction, float)
        self.init()
        self.fractions[device] = fraction

    def hold(self, device, size, state):
        driver.set_device(device)
        self.blocks.append((device, size, state))

    def empty_cache(self):
        self.blocks = [block for block in self.blocks if block[2] != "inactive"]

    def memory_stats(self, device):
        sizes = [(size, state) for place, size, state in self.blocks if place == device]
        return {
            "reserved_bytes.all.current": sum(size for size, _ in sizes),
            "active_bytes.all.current": sum(size for size, state in sizes if state != "inactive"),
        }

    def memory_snapshot(self):
        return [
            {"device": device, "blocks": [{"size": size, "state": state}]}
            for device, size, state in self.blocks
        ]


cuda = _Cuda()
