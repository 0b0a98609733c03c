"""A job for the stand-in driver. Its first argument is the GiB that it takes.

It prints its PID once it holds them. Then it answers each line on stdin with a call that needs
the GPU, and prints the number of CUDA calls that have failed so far.
"""

import os
import socket
import sys
import threading
import time

from cuda.bindings import driver

failures = []


def take(gibibytes):
    driver.cuInit(0)
    _, context = driver.cuDevicePrimaryCtxRetain(0)
    driver.cuCtxSetCurrent(context)
    status, _ = driver.cuMemAlloc(int(gibibytes * 2**30))
    assert not status, status
    return context


def poll_free_memory(context):
    driver.cuCtxSetCurrent(context)
    while True:
        failures.extend(filter(None, driver.cuMemGetInfo()[:1]))
        time.sleep(0.002)


def main(gibibytes, *traits):
    context = take(float(gibibytes))
    if "managed" in traits:
        driver.cuMemAllocManaged(2**20, 1)
    if "importer" in traits:
        driver.cuIpcOpenMemHandle(driver.CUipcMemHandle(), 1)
    if "polling" in traits:
        threading.Thread(target=poll_free_memory, args=[context], daemon=True).start()
    if "communicator" in traits:
        proxy = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        proxy.bind(f"\0tmp/nccl-socket-0-{os.getpid():x}")
    if "nccl" in traits:
        watchdog = threading.Thread(target=threading.Event().wait, daemon=True)
        watchdog.start()
        with open(f"/proc/self/task/{watchdog.native_id}/comm", "w") as name:
            name.write("pt_nccl_watchdg")
    print(os.getpid(), flush=True)
    for _ in sys.stdin:
        failures.extend(filter(None, driver.cuCtxSynchronize()))
        print(len(failures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
