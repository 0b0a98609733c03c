import os
import sys

import pytest

from tests.ranks.launches import brief_rank, by_rank, describe_gpus, open_mpi, own_cpus, srun
from tests.standin import Card
from tests.support import cli, holder, output, python, run

AFFINITY = [sys.executable, "-Sc", "import os; print(*sorted(os.sched_getaffinity(0)))"]
HOST = os.uname().nodename


@pytest.mark.parametrize(
    ("flags", "mask"),
    [
        ([], "1"),
        (["--mask=first"], "1,0"),
        (["--mask=job"], "0,1"),
        (["--map=3,2"], "2"),
        (["--map=3,2", "--mask=job"], "3,2"),
        (["--gpus-per-rank=2"], "2,3"),
        (["--gpus-per-rank=2", "--mask=first"], "2,3,0,1"),
        (["--ranks-per-gpu=2"], "2"),
        (["-g1"], "2"),
        (["--only=1,3"], "3"),
    ],
)
def test_the_second_of_two_ranks(machine, flags, mask):
    machine("pcie-server")
    assert output(brief_rank(open_mpi(1, 2), *flags)) == mask


@pytest.mark.parametrize(("mask", "seen"), [("own", "2 0"), ("first", "2,3 0"), ("job", "3,2 1")])
def test_under_each_mask_the_ranks_own_gpu_is_current(driver, mask, seen):
    driver([Card() for _ in range(4)])
    code = f"""
        import os, gpuselect
        with gpuselect.claim_rank_gpu(map=[3, 2], mask="{mask}") as gpu:
            assert (gpuselect.get_device() or 0) == gpu.ordinal and gpu.index == 2
            print(os.environ["CUDA_VISIBLE_DEVICES"], gpu.ordinal)
    """
    assert output(python(code, **open_mpi(1, 2))) == seen


def test_a_claim_in_a_bound_rank_is_that_ranks_gpu(machine):
    machine("polaris")
    code = "import gpuselect; gpu = gpuselect.claim_best_gpu().acquire(); print(gpu.index)"
    result = brief_rank(open_mpi(2, 3), "--mask=job", command=[sys.executable, "-c", code])
    assert output(result) == "2"


def test_without_a_launcher_it_is_one_rank(machine):
    machine("polaris")
    assert [output(brief_rank({}, flag)) for flag in ("--mask=job", "--map=3,2")] == ["0", "3"]


@pytest.mark.parametrize(
    ("launch", "flags", "lines"),
    [
        ({}, ["--local-size=2", "--mask=first"], ["0: GPU 0, sees 0,1", "1: GPU 1, sees 1,0"]),
        ({}, ["-g2"], ["0: GPU 0,1, sees 0,1"]),
        (open_mpi(0, 2), ["--map=3,2"], ["0: GPU 3, sees 3", "1: GPU 2, sees 2"]),
        (open_mpi(1, 2), [], []),
        (srun(1, 2) | {"CUDA_VISIBLE_DEVICES": 3}, [], ["1: GPU 3, sees 3"]),
    ],
)
def test_a_dry_run_shows_the_map_and_does_nothing(machine, claims_dir, launch, flags, lines):
    machine("polaris")
    result = brief_rank(launch, "--dry-run", *flags, command=["false"])
    assert output(result).splitlines() == [f"{HOST} local rank {line}" for line in lines]
    assert not claims_dir.exists()


def test_a_dry_run_says_when_the_ranks_would_wait(machine):
    machine("polaris")
    holder()
    result = cli("bind", "--dry-run", "--local-size=4")
    assert (len(output(result).splitlines()), "would wait" in result.stderr) == (4, True)


def test_bind_cpu_divides_a_gpus_cpus_among_its_ranks(driver, two_cpus):
    driver([Card(cpus=two_cpus), Card(cpus=two_cpus)])
    ranks = [brief_rank(open_mpi(n, 2), "--bind-cpu", command=AFFINITY) for n in range(2)]
    assert [int(output(each)) for each in ranks] == two_cpus


def test_ranks_that_outnumber_the_cpus_still_get_one(driver, two_cpus):
    driver([Card(cpus=two_cpus[1:])])
    ranks = [brief_rank(open_mpi(n, 2), "--bind-cpu", command=AFFINITY) for n in range(2)]
    assert [int(output(each)) for each in ranks] == [two_cpus[1]] * 2


@pytest.mark.parametrize("readings", [{"cpus": [1023]}, {"unsupported": {"affinity"}}])
def test_affinity_is_left_alone_where_the_gpus_cpus_are_not_allowed_or_unknown(driver, readings):
    driver([Card(**readings), Card(**readings)])
    result = brief_rank(open_mpi(1, 2), "--bind-cpu", command=AFFINITY)
    assert list(map(int, output(result).split())) == own_cpus()


def test_bind_cpu_never_leaves_the_allowed_cpus(driver, two_cpus):
    driver([Card(cpus=two_cpus[1:])])
    result = run("taskset", "-c", two_cpus[0], "gpuselect", "bind", "--bind-cpu", *AFFINITY)
    assert int(output(result)) == two_cpus[0]


def test_unbound_ranks_never_read_the_gpus_cpus(driver):
    if len(own_cpus()) < os.cpu_count():
        pytest.skip("the tests themselves are bound")
    standin = driver([Card(), Card()])
    assert output(brief_rank(open_mpi(1, 2))) == "1"
    assert standin.calls() == []


def test_ranks_that_mpirun_binds_get_the_gpu_beside_them(mpich, machine, two_cpus, tmp_path):
    low, high = two_cpus
    machine(describe_gpus(tmp_path / "reversed.json", "1023", high, "1023", low))
    show = ["sh", "-c", 'echo "$PMI_RANK $CUDA_VISIBLE_DEVICES"']
    launch = ["-bind-to", f"user:{low},{high}", "-n", "2", *show]
    assert by_rank(output(mpich.wrap(*launch)).splitlines()) == ["3", "1"]
    assert output(mpich.wrap("--dry-run", *launch)).splitlines() == [
        f"{HOST} local rank 0: GPU 3, sees 3",
        f"{HOST} local rank 1: GPU 1, sees 1",
    ]
