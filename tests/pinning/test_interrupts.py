"""Ctrl-C that a program catches and survives."""

import json
import sys

import pytest

from tests.pinning.interrupt_stress import KINDS
from tests.samples import ROOT
from tests.standin import Card
from tests.support import output, python, run


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_interrupts_leave_nothing_behind(driver, kind):
    driver([Card(), Card()])
    command = [sys.executable, "-m", "tests.pinning.interrupt_stress", kind, 100]
    result = run(*command, cwd=ROOT)
    tally = json.loads(output(result))
    assert "left" not in tally and tally["early"] > 20, tally
    # Python drops a Ctrl-C that lands in a weak reference's callback, and its executor has those.
    assert tally.get("lost", 0) <= (2 if "pool" in kind else 0)


@pytest.mark.parametrize("manager", ["claim_best_gpu()", "GpuThreadPool()", "GpuProcessPool()"])
def test_an_interrupt_before_the_first_line_of_exit(one_gpu, manager):
    code = f"""
        import sys
        from gpuselect import *
        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name == "__exit__":
                raise KeyboardInterrupt
        manager = {manager}
        try:
            with manager:
                sys.setprofile(interrupt)
        except KeyboardInterrupt as error:
            # A notebook keeps the traceback, and with it everything that the frames refer to.
            kept = error
            with GpuThreadPool(timeout=60):
                print(current_gpu())
    """
    assert output(python(code)) == "None"


def test_a_future_that_ctrl_c_left_locked_does_not_keep_the_pools_gpus(one_gpu):
    code = """
        import threading
        from gpuselect import *
        go_on = threading.Event()
        with GpuThreadPool() as pool:
            future = pool.submit(go_on.wait)
            future._condition.acquire()
            go_on.set()
        with claim_best_gpu(timeout=0): print(future.result())
    """
    assert output(python(code)) == "True"


def test_looking_at_exit_ends_nothing(one_gpu):
    code = """
        import contextlib
        from gpuselect import *
        claim = claim_best_gpu()
        with claim:
            hasattr(claim, "__exit__")
            print(current_gpu().index)
        with contextlib.ExitStack() as stack:
            hasattr(claim, "__exit__")
            stack.enter_context(claim)
            print(current_gpu().index)
        print(current_gpu())
    """
    assert output(python(code)).split() == ["0", "0", "None"]
