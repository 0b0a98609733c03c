"""Runs a scenario again and again, and lets its first, second, third... file operation fail.

saboteur.py SCENARIO FAULT. The machine has GPU 0, which someone else holds, and a free GPU 1.
"""

import contextlib
import errno
import fcntl
import functools
import io
import itertools
import os
import signal
import sys
import time
import traceback
from unittest import mock

from gpuselect import GpuBusyError, GpuSelectError, claim_gpus, rank_gpus
from gpuselect._base.config import load_settings
from gpuselect._claims.site import Site
from gpuselect._devices.backend import find_backend

STEP_REACHED = 10
WRITES = "write fchmod chmod mkdir mkfifo rename utime ftruncate"
OPERATIONS = {os: f"{WRITES} open read listdir unlink rmdir stat fstat", fcntl: "flock fcntl"}


def claim():
    with claim_gpus(1, timeout=0) as gpus:
        assert gpus[0].index == 1


def wait():
    """The time runs out once the request has said that it waits, however slow the machine is."""
    said, real_clock = io.StringIO(), time.monotonic
    with (
        contextlib.redirect_stderr(said),
        mock.patch("time.monotonic", lambda: real_clock() + 100 * said.tell()),
        claim_gpus(2, timeout=100),
    ):
        raise AssertionError("GPU 0 has two holders")


def sabotage(fault, step):
    """Returns a function that mends everything, and says whether the step was reached."""
    calls, originals = itertools.count(1), []

    def wrap(name, original):
        def operation(*arguments, **keywords):
            creates = name == "open" and arguments[1] & os.O_CREAT
            number = next(calls)
            if fault == "kill" and number == step:
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "error" and number == step:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            if fault == "full disk" and number >= step and (creates or name in WRITES.split()):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*arguments, **keywords)

        return operation

    for module, names in OPERATIONS.items():
        for name in names.split():
            originals.append((module, name, getattr(module, name)))
            setattr(module, name, wrap(name, getattr(module, name)))

    def mend():
        for original in originals:
            setattr(*original)
        return next(calls) > step

    return mend


def attempt(scenario, fault, step):
    standing, mend = live_claims(), sabotage(fault, step)
    try:
        scenario()
    except GpuSelectError as error:
        assert "; " in str(error), "no remedy"
    finally:
        reached = mend()
    assert not live_claims() - standing, "left claimed by a process that lives on"
    return STEP_REACHED if reached else 0


def live_claims():
    backend = find_backend(None, load_settings().machine)
    with Site(load_settings(), backend).visit(backend.read()) as (_, found):
        return {claim.id for claim in found.claims}


def in_a_child(function):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        os._exit(function())
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main(scenario, fault):
    try:
        scenario()
    except GpuBusyError:
        assert scenario is wait
    step, status = 0, None
    while status != 0:
        step += 1
        status = in_a_child(functools.partial(attempt, scenario, fault, step))
        assert status in (0, STEP_REACHED, -signal.SIGKILL), f"at step {step}"
        assert [gpu.index for gpu in rank_gpus()] == [1], f"after step {step}"
    claim()
    return step


if __name__ == "__main__":
    print(main(globals()[sys.argv[1]], sys.argv[2]))
