"""Threads' devices, through the real bindings."""

from tests.standin import Card
from tests.support import output, python

_DEVICES = """
    import os, threading, gpuselect
    from concurrent.futures import ThreadPoolExecutor

    barrier = threading.Barrier(2)

    def look(_):
        barrier.wait(90)
        gpu = gpuselect.current_gpu()
        return gpu.index, gpu.torch_device, gpuselect.get_device()

    with {pool} as pool:
        print(sorted(pool.map(look, range(2))), os.environ.get("CUDA_VISIBLE_DEVICES"))
    print(gpuselect.get_device())
"""


def test_threads_get_their_device_in_cudas_order_with_no_change_to_the_mask(driver):
    driver([Card(speed=1), Card(speed=2), Card(speed=3)])
    said = output(python(_DEVICES.format(pool="gpuselect.GpuThreadPool(map=[0, 2])")))
    assert said == "[(0, 'cuda:2', 2), (2, 'cuda:0', 0)] None\nNone"


def test_threads_keep_to_an_inherited_mask(driver):
    driver([Card() for _ in range(4)])
    code = _DEVICES.format(pool="gpuselect.GpuThreadPool(2)")
    said = output(python(code, CUDA_VISIBLE_DEVICES="3,1"))
    assert said == "[(1, 'cuda:1', 1), (3, 'cuda:0', 0)] 3,1\nNone"


def test_pin_worker_gives_another_pools_threads_their_device(driver):
    driver([Card(), Card()])
    code = _DEVICES.format(pool="ThreadPoolExecutor(2, initializer=gpuselect.pin_worker)")
    assert output(python(code)) == "[(0, 'cuda:0', 0), (1, 'cuda:1', 1)] None\nNone"


def test_a_gpu_that_fails_is_reported_in_cudas_words_and_released(driver):
    driver([Card(broken="error")])
    code = """
        import gpuselect
        with gpuselect.GpuThreadPool() as pool:
            print(type(pool.submit(int).exception()).__name__)
        gpuselect.GpuThreadPool(timeout=0).shutdown()
    """
    assert output(python(code)) == "CudaError"


def test_a_pool_that_is_dropped_finishes_its_tasks_and_releases(one_gpu):
    code = """
        from gpuselect import *
        GpuThreadPool()
        future = GpuThreadPool(timeout=0).submit(current_gpu)
        with claim_best_gpu(timeout=60): print(future.result(0).index)
    """
    assert output(python(code)) == "0"
