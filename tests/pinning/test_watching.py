"""What a Python claim does about its memory and its time, while it lasts and as it ends."""

import json
import os
import time
from pathlib import Path

import pytest

from gpuselect._base.proc import user_name
from gpuselect._base.records import ClaimRecord, Unknown
from gpuselect._store import notes
from gpuselect._store.notes import ActivityWriter
from tests.standin import Card
from tests.support import (
    GIB,
    MIB,
    PATIENCE,
    cli,
    mask_for,
    output,
    python,
    python_job,
    status,
    waiter,
)

FRAMEWORKS = Path(__file__).parents[1] / "memory" / "frameworks"
HOLDER = """
    from gpuselect import *
    with {}:
        print("inside"); input()
    print("left"); input()
"""


@pytest.fixture
def cards(driver):
    return driver([Card()])


def holding(cards, claim, size):
    job = python_job(HOLDER.format(claim))
    job.line()
    use(cards, job, size)
    return job


def use(cards, job, size, utilization=0):
    cards.cards[0].processes, cards.cards[0].utilization = [(job.pid, size)], utilization
    cards.save()


def note_when(claims_dir, condition):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        for file in claims_dir.rglob("*.activity"):
            if condition(note := json.loads(file.read_text())):
                return note
        time.sleep(0.05)
    pytest.fail("no such note was written")


def test_a_block_over_its_budget_is_told(cards):
    job = holding(cards, "claim_best_gpu(memory='4G')", 12 * GIB)
    assert "12.0 GiB on GPU 0, which is over its budget of 4.0 GiB" in job.says("budget")


def test_threads_that_share_a_gpu_are_judged_by_the_sum_of_their_budgets(cards, claims_dir):
    job = python_job("""
        import gpuselect, threading
        for _ in range(2):
            thread = threading.Thread(target=gpuselect.claim_best_gpu(memory="4G").acquire)
            thread.start(); thread.join()
        print(); input()
    """)
    job.line()
    use(cards, job, 7 * GIB)
    note_when(claims_dir, lambda note: note["memory_peak"] == 7 * GIB)
    use(cards, job, 9 * GIB)
    assert "9.0 GiB on GPU 0, which is over its budget of 8.0 GiB" in job.says("budget")


def test_leaving_empties_the_caches_of_running_frameworks_only(cards):
    code = """
        import cupy, torch
        from gpuselect import *
        with claim_best_gpu(): pass
        print(torch.cuda.is_initialized(), get_device())
        with claim_best_gpu():
            torch.cuda.init()
            torch.cuda.hold(0, 1, "active_allocated"), torch.cuda.hold(0, 2, "inactive")
            cupy.get_default_memory_pool().idle_blocks.append(3)
            with claim_best_gpu(): pass
            print(len(torch.cuda.blocks))
        print(len(torch.cuda.blocks), cupy.get_default_memory_pool().free_bytes())
    """
    assert output(python(code, PYTHONPATH=FRAMEWORKS)).splitlines() == ["False None", "1", "1 0"]


@pytest.mark.parametrize("claim", ["claim_best_gpu()", "GpuThreadPool()"])
def test_memory_that_outlives_a_block_is_given_to_nobody(cards, claims_dir, claim):
    job = holding(cards, claim, 30 * GIB)
    job.tell()
    assert (job.line(), status()["claims"]) == ("left", [])
    requests = ("--min-free=10G", "--memory=50G", "--memory=40G")
    assert [mask_for(each) for each in requests] == [75, 75, "0"]
    patient = waiter()
    assert (
        f"still in use after the claim of {user_name(os.geteuid())} (pid {job.pid})"
        in patient.notice
    )
    use(cards, job, 600 * MIB)
    assert (patient.line(), list(claims_dir.glob("*.former"))) == ("0", [])


@pytest.mark.parametrize(("tensors", "expected"), [(0, "0"), (GIB, 75)])
def test_a_large_context_is_told_from_tensors(cards, tensors, expected):
    code = f"""
        import gpuselect, torch
        with gpuselect.claim_best_gpu():
            torch.cuda.hold(0, {tensors}, "active_allocated"); print(); input()
        print("left"); input()
    """
    job = python_job(code, PYTHONPATH=FRAMEWORKS)
    job.line()
    use(cards, job, 1600 * MIB)
    job.tell()
    assert (job.line(), mask_for()) == ("left", expected)


def test_a_process_can_claim_again_beside_what_it_has_kept(cards, claims_dir):
    job = python_job("""
        import gpuselect
        print(); input()
        for _ in range(3):
            with gpuselect.claim_best_gpu(timeout=0): pass
        print("left"); input()
    """)
    job.line()
    use(cards, job, 70 * GIB)
    job.tell()
    assert (job.line(), len(list(claims_dir.glob("*.former")))) == ("left", 1)


@pytest.mark.parametrize("claim", ["claim_best_gpu()", "GpuProcessPool()"])
def test_a_killed_claim_is_charged_its_time_and_keeps_its_peak(cards, claims_dir, claim):
    job = holding(cards, claim, 3 * GIB)
    note_when(claims_dir, lambda note: note["memory_peak"] == 3 * GIB)
    job.kill()
    cards.cards[0].processes = []
    cards.save()
    for _ in ("before its record is cleared away", "and after"):
        first = json.loads(output(cli("history", "--json")))["claims"][0]
        assert (first["ran"] > 0.4, first["memory_peak"]) == (True, 3 * GIB)
        assert mask_for() == "0"


def test_the_note_says_since_when_a_claim_is_idle(cards, claims_dir):
    job = holding(cards, "claim_best_gpu()", GIB)
    use(cards, job, 2 * GIB, utilization=90)
    note_when(claims_dir, lambda note: note["memory_peak"] == 2 * GIB and not note["idle_since"])
    stopped = time.time()
    use(cards, job, 2 * GIB)
    assert note_when(claims_dir, lambda note: note["idle_since"])["idle_since"] >= stopped
    job.tell()
    job.line()
    assert list(claims_dir.rglob("*.activity")) == []


def test_a_long_claim_writes_its_note_rarely(monkeypatch):
    clock, written = [0.0], []
    monkeypatch.setattr(notes.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(notes, "write_activity", lambda *_: written.append(clock[0]))
    writer = ActivityWriter(None, ClaimRecord("", 0, Unknown(), ()))
    for clock[0] in range(3600):
        writer.update(is_idle=True, peak=GIB)
    assert written[0] == 1 and written[-1] > 3560 and len(written) < 170


def test_a_claim_past_its_time_is_only_marked(one_gpu):
    job = python_job(HOLDER.format("claim_best_gpu(time='0.01s')"))
    job.line()
    assert ([claim["overdue"] for claim in status()["claims"]], mask_for()) == ([True], 75)
    job.tell()
    assert job.line() == "left"


@pytest.mark.parametrize("claim", ["claim_best_gpu(memory='4G')", "GpuThreadPool()"])
def test_leaving_does_not_wait_for_a_hung_driver(cards, claims_dir, claim):
    job = holding(cards, claim, 3 * GIB)
    cards.hung = True
    cards.save()
    job.tell()
    assert job.line() == "left"
    assert list(claims_dir.rglob("*.claim")) == []
    assert job.finish().stdout == ""
