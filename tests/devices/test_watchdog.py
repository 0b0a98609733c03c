"""Drivers that hang, and letting go of the driver."""

import math
import os
import signal
import threading

import pytest

from gpuselect._base.errors import DriverError
from gpuselect._devices import watchdog
from tests.standin import Card
from tests.support import GIB, holder, python_job, supervisors, until, waiter


def test_callers_give_up_without_piling_up_and_the_driver_may_recover(monkeypatch):
    for limit in ("SHORT_TIMEOUT", "DEFAULT_TIMEOUT", "_GRACE"):
        monkeypatch.setattr(watchdog, limit, 0.2)
    dog, answers, calls = watchdog.Watchdog("Acme", "acme-smi"), threading.Event(), []
    for timeout in (None, 0, 0.1) * 3:
        with pytest.raises(DriverError, match="the Acme driver did not answer"):
            dog.call(lambda: calls.append(answers.wait()), timeout)
    answers.set()
    assert dog.call(lambda: dog.call(lambda: len(calls)), math.inf) <= 2


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        watchdog.Watchdog("Acme", "acme-smi").call(lambda: 1 / 0)


READ = """
    import math, os
    from gpuselect import DriverError
    from gpuselect._devices import watchdog
    from gpuselect._devices.backend import find_backend
    from gpuselect._base.interrupts import uninterrupted
    watchdog.SHORT_TIMEOUT = watchdog._GRACE = watchdog._NOTICE_AFTER = 0.3
    backend = find_backend("cuda", None)
"""


def test_a_process_can_fork_and_end_while_the_driver_hangs(driver):
    driver([Card()], hung=True)
    code = """
    try:
        backend.read(0.1)
    except DriverError as error:
        print(error)
    if os.fork():
        os.wait()
    """
    result = python_job(READ + code).finish()
    assert (result.returncode, "the NVIDIA driver did not answer" in result.stdout) == (0, True)


def test_a_wait_with_no_limit_says_so_and_ends_with_the_hang_or_ctrl_c(driver):
    machine = driver([Card()], hung=True)
    code = "    with uninterrupted(): print(len(backend.read(math.inf).gpus))"
    patient, interrupted = (python_job(READ + code) for _ in range(2))
    for job in (patient, interrupted):
        job.says("waiting for the NVIDIA driver")
    interrupted.signal(signal.SIGINT)
    assert "KeyboardInterrupt" in interrupted.finish().stderr
    machine.hung = False
    machine.save()
    assert patient.line() == "1"


def test_a_closed_driver_opens_again_for_the_next_reading(driver):
    machine = driver([Card(reserved=0)])
    code = """
    gpu = backend.read().gpus[0]
    for step in (backend.close, lambda: backend.free_memory(gpu)):
        print(step())
        input()
    """
    job = python_job(READ + code)
    assert (job.line(), machine.is_open_in(job.pid)) == ("None", False)
    job.tell()
    assert (job.line(), machine.is_open_in(job.pid)) == (str(80 * GIB), True)


def test_a_supervisor_keeps_the_driver_open_only_while_its_gpu_has_a_process(driver, claims_dir):
    machine = driver([Card(processes=[(os.getpid(), GIB)])])
    python_job("""
        from gpuselect._cli.main import main
        from gpuselect._devices import watchdog
        watchdog._RECENT_USE = 0.1
        main(["run", "--", "cat"])
    """)
    until(lambda: any(machine.is_open_in(each.name) for each in supervisors(claims_dir)))
    (supervisor,) = supervisors(claims_dir)
    machine.cards[0].processes = []
    machine.save()
    until(lambda: not machine.is_open_in(supervisor.name))


def test_a_working_jobs_supervisor_rests_while_another_gpu_needs_a_reset(driver):
    machine = driver([Card(processes=[(os.getpid(), GIB)]), Card()])
    job = python_job("""
        from gpuselect import claim_best_gpu
        from gpuselect._devices import watchdog
        watchdog._HEALTH_PERIOD = 0
        with claim_best_gpu(only=0):
            input("claimed\\n")
    """)
    assert (job.line(), machine.is_open_in(job.pid)) == ("claimed", True)
    machine.cards[1].recovery_action = 1
    machine.save()
    until(lambda: not machine.is_open_in(job.pid))


# The command line with every limit shortened but the default, which no test would outlast.
COMMAND = """
    import sys
    from gpuselect._cli.main import main
    from gpuselect._devices import watchdog
    watchdog.SHORT_TIMEOUT, watchdog._GRACE, watchdog.DEFAULT_TIMEOUT = 0.05, 0.8, 3600
    watchdog._NOTICE_AFTER = 0.3
    sys.exit(main({!r}.split()))
"""


@pytest.mark.parametrize(
    ("call", "command"),
    [("init", "pick"), ("ecc", "run true"), ("nvlink", "run -g2 true")],
)
def test_the_timeout_holds_whichever_call_hangs(driver, call, command):
    driver([Card(), Card(), Card()], hung_in=[call])
    name, _, rest = command.partition(" ")
    result = python_job(COMMAND.format(f"{name} --timeout=0.1s {rest}")).finish()
    assert (result.returncode, "NVIDIA driver did not answer" in result.stderr) == (69, True)


def test_a_slow_driver_that_keeps_answering_outlasts_the_timeout(driver):
    driver([Card(attach_microseconds=300_000) for _ in range(2)], init_microseconds=300_000)
    assert python_job(COMMAND.format("run --timeout=0.1s true")).finish().returncode == 0


def test_a_waiter_for_memory_outlasts_a_hang(driver):
    machine = driver([Card(used=70 * GIB)])
    job = python_job(COMMAND.format("run --memory=30G true"))
    job.says("waiting for 1 GPU")
    machine.hung = True
    machine.save()
    job.says("waiting for the NVIDIA driver")
    machine.hung, machine.cards[0].used = False, 0
    machine.save()
    assert job.finish().returncode == 0


def test_a_waiter_sleeps_with_the_driver_closed(driver):
    machine = driver([Card()])
    holder()
    job = waiter()
    until(lambda: not machine.is_open_in(job.pid))
