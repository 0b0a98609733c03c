"""What a Python claim does about its memory and its time, while it lasts and as it ends."""

import json
import time
from pathlib import Path

import pytest

from gpuselect._records import ClaimRecord, Unknown
from gpuselect._store import notes
from gpuselect._store.notes import ActivityWriter
from tests.standin import Card
from tests.support import GIB, PATIENCE, cli, mask_for, output, python, python_job, status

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
    assert output(python(code, PYTHONPATH=FRAMEWORKS)).splitlines() == ["False None", "2", "1 0"]


@pytest.mark.parametrize("claim", ["claim_best_gpu()", "GpuThreadPool()"])
def test_a_process_that_goes_on_is_warned_if_it_still_holds_much(cards, claim):
    job = holding(cards, claim, 50 * GIB)
    job.tell()
    warning = job.says("RuntimeWarning: this process still holds 50.0 GiB on GPU 0")
    # A pool's claim ends in a thread of the pool's, far from any line of the user's.
    assert warning.startswith("<string>:3:") or "Pool" in claim


@pytest.mark.parametrize(
    ("size", "then"),
    [
        (50 * GIB, "print('saved')"),
        (50 * GIB, "import atexit; atexit.register(outlive_timers)"),
        (GIB, "outlive_timers()"),
    ],
)
def test_a_script_that_ends_or_holds_little_is_not_warned(cards, size, then):
    job = python_job(f"""
        import gpuselect, threading
        def outlive_timers():
            [each.join() for each in threading.enumerate() if isinstance(each, threading.Timer)]
        with gpuselect.claim_best_gpu():
            print("inside"); input()
        {then}
    """)
    job.line()
    use(cards, job, size)
    job.tell()
    ended = job.finish()
    assert (ended.returncode, ended.stderr) == (0, "")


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
