from tests.devices.children import python
from tests.standin import Card

IMPORTS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from gpuselect._devices.nvidia import cuda
from gpuselect._devices.nvidia.cuda import *
from gpuselect._base.errors import GpuSelectError
"""
MADE_CONTEXT = "cuDevicePrimaryCtxRetain"


def test_looking_does_not_start_cuda(driver):
    machine = driver([Card()])
    code = "restore_context(current_context()); reset_device(); print(get_device())"
    assert python(IMPORTS, code) == "None\n"
    assert machine.calls() == []


def test_each_thread_has_its_own_device(driver):
    machine = driver([Card(), Card()])
    code = """
        def work():
            before = get_device()
            set_device(0)
            return before, get_device()
        set_device(1)
        print(*ThreadPoolExecutor().submit(work).result(), get_device())
    """
    assert python(IMPORTS, code) == "None 0 1\n"
    assert machine.calls().count(MADE_CONTEXT) == 2


def test_a_context_is_retained_once(driver):
    driver([Card()])
    code = """
        set_device(0); set_device(0)
        cuda.call("cuDevicePrimaryCtxRelease", 0)
        print(cuda.call("cuDevicePrimaryCtxGetState", 0)[1])
    """
    assert python(IMPORTS, code) == "0\n"


def test_restoring_makes_no_context(driver):
    machine = driver([Card(), Card(), Card()])
    code = """
        nothing = current_context()
        set_device(1)
        first = current_context()
        set_device(2)
        for token in (first, nothing):
            restore_context(token)
            print(get_device())
    """
    assert python(IMPORTS, code).split() == ["1", "None"]
    assert machine.calls().count(MADE_CONTEXT) == 2


def test_a_device_can_be_set_again_after_anyone_resets_it(driver):
    driver([Card(), Card()])
    code = """
        set_device(1)
        for reset in (reset_device, lambda: cuda.call("cuDevicePrimaryCtxReset", 1)):
            reset()
            print(get_device(), cuda.call("cuDevicePrimaryCtxGetState", 1)[1])
            set_device(1)
            print(get_device())
    """
    assert python(IMPORTS, code).splitlines() == ["None 0", "1", "None 0", "1"]


def test_imported_frameworks_follow(driver):
    driver([Card(), Card()])
    code = """
        torch = SimpleNamespace(is_available=lambda: True, set_device=lambda n: print("torch", n))
        cupy = SimpleNamespace(Device=lambda n: SimpleNamespace(use=lambda: print("cupy", n)))
        sys.modules.update(torch=SimpleNamespace(cuda=torch), cupy=SimpleNamespace(cuda=cupy))
        set_device(1)
        torch.is_available = lambda: False
        set_device(0)
    """
    assert python(IMPORTS, code).splitlines() == ["torch 1", "cupy 1", "cupy 0"]


def test_failures_are_named(driver):
    driver([Card(), Card(broken="error")])
    code = """
        for ordinal in (1, 2, "cuda:0"):
            try:
                set_device(ordinal)
            except GpuSelectError as error:
                print(error)
    """
    broken, missing, misspelt = python(IMPORTS, code).splitlines()
    assert "CUDA_ERROR_ECC_UNCORRECTABLE" in broken
    assert "CUDA_ERROR_INVALID_DEVICE" in missing and "from 0 to 1" in missing
    assert "gpu.ordinal" in misspelt
