"""What the tests' workers run. Spawned workers import it by name."""

import os
from typing import NamedTuple

import gpuselect

PATIENCE = 90
_barrier = None


class Seen(NamedTuple):
    index: int
    mask: str | None
    ordinal: int
    budget: int | None
    pid: int
    cpus: set[int]


def look():
    gpu = gpuselect.current_gpu()
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return Seen(
        gpu.index, mask, gpu.ordinal, gpu.memory_budget, os.getpid(), os.sched_getaffinity(0)
    )


def share(barrier):
    global _barrier
    _barrier = barrier


def pin_and_share(barrier, request):
    gpuselect.pin_worker(**request)
    share(barrier)


def meet(_=None):
    """Returns only when every worker runs it, so each answers once."""
    _barrier.wait(PATIENCE)
    return look()


def claim_inside(**request):
    with gpuselect.claim_best_gpu(timeout=0, **request) as gpu:
        return gpu.index


def die_leaving_a_child(fifo):
    if os.fork() == 0:
        open(fifo).close()
    os._exit(3)


class AwkwardError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_awkwardly():
    raise AwkwardError("this", "that")
