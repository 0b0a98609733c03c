import getpass
import os
import pty
import signal
import subprocess

import pytest

from gpuselect import GpuBusyError, claim_best_gpu
from gpuselect._base.records import Requirements, Waiter
from gpuselect._store.folder import Folder
from gpuselect._store.format import encode_waiter
from gpuselect._store.names import waiter_name
from tests.standin import Card
from tests.support import GIB, HOLD, cli, holder, mask_for, status, waiter


def test_first_come_first_served(one_gpu):
    job = holder()
    requests = [[], ["--memory=20G"], ["--memory=21G"], ["--min-free=1G"]]
    waiters = [waiter(*request) for request in requests]
    for place, each in enumerate(waiters, 1):
        assert f"place {place} in the queue" in each.notice
    assert [each["pid"] for each in status()["waiting"]] == [each.pid for each in waiters]
    for each in waiters:
        job.finish()
        assert each.line() == "0"
        job = each


def test_small_jobs_do_not_starve_a_large_one(machine):
    machine("pcie-server")
    first = holder("--only=0")
    large = waiter("-g3", "--only=0-2")
    assert len(status()["waiting"][0]["held_back"]) == 3
    assert holder().mask == "3"
    refused = cli("run", "--timeout=0", "--", "true")
    assert (
        refused.returncode,
        f"held back for {getpass.getuser()} (pid {large.pid})" in refused.stderr,
    ) == (75, True)
    first.finish()
    assert large.line() == "0,1,2"


def test_small_shares_do_not_starve_a_large_one(one_gpu):
    holder("--memory=10G")
    waiter("--memory=20G")
    assert mask_for("--memory=1G") == 75


def test_a_stopped_waiter_holds_nobody_back_and_keeps_its_place(machine):
    machine("pcie-server")
    first = holder("--only=0")
    large, small = waiter("-g4"), waiter()
    large.stop()
    assert small.line() == "1"
    small.finish()
    large.signal(signal.SIGCONT)
    later = waiter("-g4")
    first.finish()
    assert (large.line(), later.has_spoken()) == ("0,1,2,3", False)


def test_a_waiter_whose_record_is_being_written_keeps_its_place(one_gpu, monkeypatch):
    """A sweep writes a new record for each of its jobs, under the ticket that it already has."""
    ahead = Waiter("0000000a", os.geteuid(), 1, None, Requirements(1, ("GPU-1",)))
    with Folder(f"{os.environ['GPUSELECT_DIR']}/described", create=True) as folder:
        record = folder.create_locked(waiter_name(ahead.ticket, ahead.id), b"")
    lock = Folder.lock

    def lock_after_the_writer(folder, patience):
        os.pwrite(record, encode_waiter(ahead), 0)
        return lock(folder, patience)

    monkeypatch.setattr(Folder, "lock", lock_after_the_writer)
    with pytest.raises(GpuBusyError, match=ahead.id), claim_best_gpu(timeout=0):
        pass
    os.close(record)


def test_a_killed_waiter_holds_nobody_back(machine):
    machine("pcie-server")
    holder("--only=0")
    large, small = waiter("-g4"), waiter()
    large.kill()
    assert small.line() == "1"


def test_a_waiter_that_strangers_block_holds_nobody_back(driver):
    driver([Card(processes=[(os.getpid(), 70 * GIB)]), Card()])
    waiter("-g2")
    assert status()["waiting"][0]["held_back"] == []
    assert mask_for() == "1"


@pytest.mark.parametrize("readings", [{"used": 70 * GIB}, {"processes": [(1, 70 * GIB)]}])
def test_waiters_keep_their_order_when_a_strangers_memory_frees(driver, readings):
    standin = driver([Card(**readings)])
    first, second = waiter("--min-free=50G"), waiter("--min-free=40G")
    standin.cards[0].used, standin.cards[0].processes = 0, []
    standin.save()
    assert (first.line(), second.has_spoken()) == ("0", False)


def test_a_dead_jobs_memory_is_awaited(driver):
    standin = driver([Card()])
    job = holder()
    standin.cards[0].processes = [(job.pid, 70 * GIB)]
    standin.save()
    next_job = waiter("--memory=60G")
    job.kill()
    next_job.says("to give")
    standin.cards[0].processes = []
    standin.save()
    assert next_job.line() == "0"


def test_a_timeout_names_the_holder_and_leaves_the_queue(one_gpu):
    job = holder("--label=night run")
    result = cli("run", "--timeout=0.3", "--", "true")
    assert result.returncode == 75
    assert f"(pid {job.pid}, night run)" in result.stderr.splitlines()[-1]
    assert result.stderr.count("waiting for") == 1
    assert status()["waiting"] == []


def test_a_waiter_redraws_one_line_on_a_terminal(one_gpu):
    job = holder("--label=\x1b[31mred")
    ours, theirs = pty.openpty()
    shown = b""
    command = ["setsid", "--ctty", "gpuselect", "run", "--", *HOLD]
    environment = {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment):
        while b"place 1" not in shown:
            shown += os.read(ours, 999)
        job.finish()
        while not shown.endswith(b"0\r\n"):
            shown += os.read(ours, 999)
        os.write(ours, b"\n")
    os.close(ours)
    os.close(theirs)
    drawn = shown.partition(b"\n")[2]
    assert (drawn.count(b"\n"), b"\x1b[31m" in drawn) == (1, False)
    assert drawn.endswith(b"\r\x1b[K0\r\n")
