import os

import pytest

from tests.standin import Card
from tests.support import GIB, MIB, Job, holder, mask_for, output, python, python_job, status

NO_SUCH_PID = 2**22 + 1


def card(**readings):
    return Card(total=24 * GIB, reserved=0, **readings)


def allocate(standin, *processes):
    standin.cards[0].processes = list(processes)
    standin.save()


def fits_exactly(gibibytes):
    over = mask_for(f"--memory={gibibytes + 0.1}G")
    return (mask_for(f"--memory={gibibytes}G"), over) == ("0", 75)


def test_budgets_count_before_anything_is_allocated(driver):
    driver([card(), card()])
    command = "gpuselect run --memory 10G --timeout 0 -- sh -c 'echo $CUDA_VISIBLE_DEVICES; read _'"
    jobs = [Job("sh", "-c", f"{command} || echo $?") for _ in range(10)]
    assert sorted(job.line() for job in jobs) == ["0", "0", "1", "1", *["75"] * 6]


def test_what_a_holders_child_has_allocated_is_not_counted_twice(driver):
    standin = driver([card()])
    job = Job("gpuselect", "run", "--memory=10G", "--", "sh", "-c", "sh -c 'echo $$; read _'; true")
    allocate(standin, (int(job.line()), 9 * GIB))
    assert fits_exactly(14)


def test_overspending_and_strangers_are_counted(driver):
    standin = driver([card(used=GIB)])
    allocate(standin, (holder("--memory=10G").pid, 12 * GIB), (os.getpid(), 5 * GIB))
    assert fits_exactly(6)


@pytest.mark.parametrize("how", ["a foreign pid", "no size", "no list"])
def test_memory_that_cannot_be_attributed_counts_again(driver, how):
    standin = driver([card(unsupported={"processes"} if how == "no list" else set())])
    pid = holder("--memory=10G").pid
    standin.cards[0].used = 8 * GIB
    allocate(standin, (NO_SUCH_PID, 0) if how == "a foreign pid" else (pid, None))
    assert fits_exactly(6)


def test_shares_and_exclusive_claims_never_meet(one_gpu):
    share = holder("--memory=1G")
    assert mask_for() == mask_for("--memory=1G", "--idle") == 75
    share.finish()
    holder()
    assert mask_for("--memory=1G") == 75


@pytest.mark.parametrize("unsupported", [set(), {"memory_v2"}])
def test_four_quarters_fit(driver, unsupported):
    driver([Card(used=9 * MIB, graphics=[(os.getpid(), GIB)], unsupported=unsupported)])
    assert [holder("--memory=25%", "--timeout=0").mask for _ in range(4)] == ["0"] * 4
    assert (
        sum(claim["memory"] for claim in status()["claims"]) <= status()["gpus"][0]["memory_free"]
    )
    assert mask_for("--memory=1%") == 75


def test_memory_spreads_and_pack_fills(driver):
    driver([card(), card()])
    holder("--memory=10G", "--only=1")
    assert (mask_for("--memory=5G"), mask_for("--memory=5G", "--policy=pack")) == ("0", "1")


def test_a_budget_larger_than_any_gpu_fails_without_waiting(one_gpu):
    assert mask_for("--memory=25G", "--timeout=1h") == 69


def test_gpus_on_which_strangers_compute_come_last(driver):
    stranger = [(os.getpid(), 400 * MIB)]
    driver(
        [card(processes=stranger), card(processes=stranger), card(used=600 * MIB), card(used=GIB)]
    )
    assert [holder().mask for _ in range(3)] == ["2", "3", "0"]


@pytest.mark.parametrize(
    ("readings", "request_", "expected"),
    [
        ({"processes": [(1, 13 * GIB)]}, [], 75),
        ({"used": 13 * GIB}, [], 75),
        ({"processes": [(1, 11 * GIB)]}, [], "0"),
        ({"graphics": [(1, 13 * GIB)]}, ["--idle"], "0"),
        ({"processes": [(1, 13 * GIB)]}, ["--min-free=11G"], "0"),
        ({"processes": [(1, 13 * GIB)]}, ["--min-free=12G"], 75),
        ({"processes": [(1, MIB)]}, ["--idle"], 75),
        ({"used": 2 * GIB}, ["--idle"], 75),
    ],
)
def test_what_others_use(driver, readings, request_, expected):
    driver([card(**readings)])
    assert mask_for(*request_) == expected


def test_the_callers_own_use_does_not_count_against_it(driver):
    standin = driver([card()])
    job = python_job("""
        import gpuselect
        input()
        for request in ({"idle": True}, {"min_free": "23G"}, {"memory": "23G"}):
            with gpuselect.claim_best_gpu(timeout=0, **request) as gpu: print(gpu.index)
    """)
    allocate(standin, (job.pid, 20 * GIB))
    job.tell()
    assert output(job.finish()).split() == ["0"] * 3


def test_a_budget_reaches_the_frameworks_unless_the_user_opts_out(one_gpu):
    code = """
        import gpuselect, os
        for enforce in (True, False):
            with gpuselect.claim_best_gpu(memory="4G", enforce=enforce) as gpu:
                print(gpu.memory_budget >> 30, "CUPY_GPU_MEMORY_LIMIT" in os.environ)
    """
    assert output(python(code)).splitlines() == ["4 True", "4 False"]
