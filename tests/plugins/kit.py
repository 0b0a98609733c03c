"""What the test suites of test_pytest.py use. They run on the stand-in driver."""

import contextlib
import ctypes
import json
import os
import time
from pathlib import Path

import pytest

from gpuselect import current_gpu, set_device
from gpuselect._devices.nvidia.cuda import call

needs = pytest.mark.gpuselect


def note(**more):
    """Tell the outer test where this one runs."""
    gpu = current_gpu()
    facts = {
        "test": os.environ["PYTEST_CURRENT_TEST"].split("::")[-1].split()[0],
        "pid": os.getpid(),
        "mask": os.environ["CUDA_VISIBLE_DEVICES"],
        "budget": gpu.memory_budget and round(gpu.memory_budget / 2**30),
    }
    with open("notes", "a") as file:
        file.write(json.dumps(facts | more) + "\n")


def take(gibibytes):
    set_device(0)
    return call("cuMemAlloc", int(gibibytes * 2**30))


@contextlib.contextmanager
def using(gibibytes):
    block = take(gibibytes)
    yield
    call("cuMemFree", block)


def ruin():
    set_device(0)
    ctypes.CDLL("libcuda.so.1").standin_fail_kernel()


def compute():
    set_device(0)
    call("cuCtxSynchronize")


def meet(place, count):
    """Return once this many processes have come here."""
    Path(f"{place}.{os.getpid()}").touch()
    while len(list(Path().glob(f"{place}.*"))) < count:
        time.sleep(0.01)
