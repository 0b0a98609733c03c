"""Ctrl-C at seeded random moments while claims start and end, caught as a notebook catches it.

`python -m tests.pinning.interrupt_stress KIND COUNT [SEED]` prints what the interrupts left behind.
Give it a claims folder of its own. A timer raises the signal, so that it can land between any two
instructions.
"""

import collections
import contextlib
import ctypes
import json
import os
import random
import signal
import sys
import time

import gpuselect

_LIBC = ctypes.CDLL(None)


class Timer:
    """A POSIX timer that sends SIGINT. Python's own timers can send only other signals."""

    def __init__(self):
        self._id = ctypes.c_void_p()
        event = (ctypes.c_int * 16)(0, 0, signal.SIGINT)
        assert _LIBC.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._id)) == 0

    def start(self, seconds):
        when = (ctypes.c_long * 4)(0, 0, *divmod(max(1, int(seconds * 1e9)), 10**9))
        _LIBC.timer_settime(self._id, 0, when, None)


def block(inside):
    with gpuselect.claim_best_gpu(timeout=0):
        inside()


def budget(inside):
    with gpuselect.claim_gpus(2, memory="2G", timeout=0):
        inside()


def decorator(inside):
    gpuselect.claim_best_gpu(timeout=0)(inside)()


def thread_pool(inside):
    with gpuselect.GpuThreadPool(2, timeout=0) as pool:
        pool.submit(int).result()
        inside()


def process_pool(inside):
    with gpuselect.GpuProcessPool(2, timeout=0):
        inside()


KINDS = {each.__name__: each for each in (block, budget, decorator, thread_pool, process_pool)}


def state_of_the_process():
    with open("/proc/self/status") as status:
        signals = [line for line in status if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
    # A claim, a place in the queue and the folder's lock are each an open file in the folder.
    files = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            files.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {
        "signals": (signals, signal.getsignal(signal.SIGINT)),
        "environment": dict(os.environ),
        "current_gpu": gpuselect.current_gpu(),
        "files": sorted(name for name in files if name.startswith(os.environ["GPUSELECT_DIR"])),
    }


def left_behind(clean):
    """A pool whose task was still running releases in a thread, which is given a moment."""
    deadline = time.monotonic() + 10
    while (state := state_of_the_process()) != clean and time.monotonic() < deadline:
        time.sleep(0.001)
    return {part: repr(state[part]) for part in clean if state[part] != clean[part]}


def stress(cycle, count, seed):
    timer, chance, tally = Timer(), random.Random(seed), collections.Counter()
    lengths = []
    for _ in range(5):
        start = time.perf_counter()
        cycle(int)
        lengths.append(time.perf_counter() - start)
    clean = state_of_the_process()
    for _ in range(count):
        stage = "early"
        try:
            if chance.random() < 0.5:
                timer.start(chance.uniform(0, min(lengths)))
                cycle(int)
            else:
                # Aimed at the instants around the start of __exit__.
                cycle(lambda: timer.start(chance.uniform(0, 20e-6)))
            stage = "late"
            time.sleep(2)
            stage = "lost"
        except KeyboardInterrupt:
            pass
        tally[stage] += 1
        if faults := left_behind(clean):
            return {**tally, "left": faults}
    return tally


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    kind, count, *seed = sys.argv[1:]
    print(json.dumps(stress(KINDS[kind], int(count), int(seed[0]) if seed else 1)))
