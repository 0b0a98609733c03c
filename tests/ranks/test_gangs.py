import signal
import sys

import pytest

from tests.ranks.launches import brief_rank, open_mpi, rank, seated, srun
from tests.standin import Card
from tests.support import GIB, HOLD, Job, cli, holder, mask_for, output, python, run, status


def test_ranks_agree_though_free_memory_changes_between_their_starts(driver):
    standin = driver([Card() for _ in range(6)])
    ranks = []
    for local_rank in (2, 0, 3, 1):
        ranks.append(seated(open_mpi(local_rank, 4), OMPI_COMM_WORLD_RANK=4 * local_rank))
        standin.cards[len(ranks) - 1].used = 20 * GIB
        standin.save()
    assert [each.mask for each in ranks] == ["2", "0", "3", "1"]


def test_all_or_none(four_gpus):
    job = holder("--only=3")
    assert brief_rank(open_mpi(0, 4)).returncode == 75
    first = rank(open_mpi(0, 4))
    first.says("waiting for 4 GPUs")
    assert [claim["pid"] for claim in status()["claims"]] == [job.pid]
    job.finish()
    assert first.line() == "0"


def test_a_late_rank_finds_its_seat_after_the_others_have_ended(four_gpus):
    assert output(brief_rank(open_mpi(0, 2))) == "0"
    assert mask_for("-g3") == 75
    assert holder("-g2").mask == "2,3"
    assert output(brief_rank(open_mpi(1, 2))) == "1"
    assert mask_for("-g2") == "0,1"


def test_a_late_rank_does_not_queue_behind_those_who_wait_for_its_gang(four_gpus):
    seated(open_mpi(0, 4))
    rank(open_mpi(0, 4, "b")).says("waiting for")
    assert output(brief_rank(open_mpi(1, 4))) == "1"


def test_a_gang_lives_while_any_rank_does(four_gpus):
    first, second = seated(open_mpi(0, 2)), seated(open_mpi(1, 2))
    first.kill()
    assert mask_for("--only=0") == 75
    second.kill()
    assert mask_for("-g4") == "0,1,2,3"


def test_seats_that_were_never_taken_end_with_the_launcher(four_gpus):
    variables = [f"{name}={value}" for name, value in open_mpi(0, 4).items()]
    launcher = Job("sh", "-c", 'env "$@" gpuselect bind true; echo done; read _', "-", *variables)
    assert (launcher.line(), mask_for()) == ("done", 75)
    launcher.kill()
    assert mask_for("-g4") == "0,1,2,3"


def test_two_jobs_never_get_half_a_node_each(machine):
    machine("pcie-server")
    blocker = holder("-g4")
    a, b = [rank(open_mpi(0, 3, "a"))], []
    a[0].says("waiting for 3 GPUs, place 1")
    b.append(rank(open_mpi(0, 3, "b")))
    b[0].says("waiting for 3 GPUs, place 2")
    for local_rank in (1, 2):
        b.append(rank(open_mpi(local_rank, 3, "b")))
        a.append(rank(open_mpi(local_rank, 3, "a")))
    blocker.finish()
    assert [each.line() for each in a] == ["0", "1", "2"]
    assert not any(each.has_spoken() for each in b)
    for each in a:
        each.finish()
    assert [each.line() for each in b] == ["0", "1", "2"]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_gang_does_not_depend_on_the_rank_that_queued_first(four_gpus, blow):
    blocker, first = holder("-g4"), rank(open_mpi(0, 2))
    first.says("waiting for")
    second = rank(open_mpi(1, 2))
    first.signal(blow)
    blocker.finish()
    assert second.line() == "1"


def test_eight_ranks_on_four_gpus_share_evenly_with_one_notice(four_gpus):
    ranks = [rank(open_mpi(local_rank, 8), "--timeout=0") for local_rank in range(8)]
    assert [each.line() for each in ranks] == list("00112233")
    assert "".join(each.finish().stderr for each in ranks).count("NCCL does not allow") == 1


def test_ranks_wait_for_busy_gpus_and_do_not_share(four_gpus):
    holder("-g3")
    assert brief_rank(open_mpi(0, 2)).returncode == 75


@pytest.mark.parametrize("flag", ["--ranks-per-gpu=2", "--map=0,0"])
def test_sharing_that_was_asked_for_has_no_notice(four_gpus, flag):
    results = [brief_rank(open_mpi(local_rank, 2), flag) for local_rank in range(2)]
    assert [(output(each), "NCCL" in each.stderr) for each in results] == [("0", False)] * 2


@pytest.mark.parametrize("flags", [[], ["--ranks-per-gpu=2"], ["--map=0,0"]])
def test_exclusive_process_mode_refuses_sharing(driver, flags):
    driver([Card(compute_mode=3)])
    refused = brief_rank(open_mpi(0, 2), *flags)
    assert (refused.returncode, "exclusive-process mode" in refused.stderr) == (69, True)
    assert status()["claims"] == []


def test_verify_passes_over_a_gpu_for_the_whole_gang(driver):
    driver([Card(broken="error"), Card(), Card()])
    assert [output(brief_rank(open_mpi(n, 3), "--verify")) for n in range(3)] == ["1", "1", "2"]


def test_memory_is_for_each_rank(one_gpu):
    code = "import gpuselect; print(gpuselect.current_gpu().memory_budget)"
    assert brief_rank(open_mpi(0, 2), "--memory=13G").returncode == 69
    first = brief_rank(open_mpi(0, 2), "--memory=10G", command=[sys.executable, "-c", code])
    assert int(output(first)) == 10 * GIB
    assert (mask_for("--memory=5G"), mask_for("--memory=4G")) == (75, "0")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["--memory=1G"], []),
        (["--memory=1G"], ["--memory=30G"]),
        (["--ranks-per-gpu=2"], []),
        (["--map=0,1"], ["--map=1,0"]),
        ([], ["--exclude=1"]),
    ],
)
def test_a_rank_never_gets_a_seat_that_it_did_not_ask_for(four_gpus, first, second):
    seated(open_mpi(0, 2), *first)
    refused = brief_rank(open_mpi(1, 2), *second)
    assert (refused.returncode, "give all ranks one request" in refused.stderr) == (2, True)


def test_a_rank_may_reach_the_jobs_next_claim_before_another_has_made_the_first(four_gpus):
    steps = [["--memory=1G"], []]
    masks = [output(brief_rank(open_mpi(n, 2), *step)) for n in range(2) for step in steps]
    assert masks == ["0", "2", "1", "3"]
    assert status()["claims"] == []


def test_tasks_that_slurm_shows_one_gpu_each_take_it_without_a_notice(four_gpus):
    ranks = [seated(srun(n, 3), "--memory=30G", CUDA_VISIBLE_DEVICES=3 - n) for n in range(3)]
    assert [each.mask for each in ranks] == ["3", "2", "1"]
    assert not any("share" in each.finish().stderr for each in ranks)
    assert status()["claims"] == []


def test_tasks_that_slurm_shows_the_same_gpu_share_it(one_gpu):
    seated(srun(1, 2))
    second = brief_rank(srun(0, 2))
    assert (output(second), "NCCL" in second.stderr) == ("0", True)


@pytest.mark.parametrize(
    ("order", "flags"), [("01", []), ("10", []), ("210", ["--ranks-per-gpu=2"])]
)
def test_such_tasks_never_get_more_budget_than_was_claimed(one_gpu, order, flags):
    *earlier, last = [srun(int(n), len(order)) for n in order]
    for task in earlier:
        seated(task, "--memory=10G", *flags)
    refused = brief_rank(last, "--memory=10G", *flags)
    assert (refused.returncode, "--ranks-per-gpu" in refused.stderr) == (2, True)


def test_run_in_a_rank_claims_as_a_rank_unless_it_is_given_a_count(four_gpus):
    assert mask_for("-g1", **open_mpi(2, 3)) == "0"
    assert status()["claims"] == []
    assert mask_for(**open_mpi(2, 3)) == "2"


def test_in_python_a_rank_claims_as_a_rank_unless_it_gives_a_count(four_gpus):
    code = """
        from gpuselect import claim_best_gpu, claim_gpus, claim_rank_gpu
        with claim_gpus(1) as (alone,):
            pass
        with claim_best_gpu() as gpu, claim_rank_gpu() as inner:
            print(alone.index, gpu.index, inner.index)
    """
    assert output(python(code, **open_mpi(2, 3))) == "0 2 2"


def test_one_local_rank_is_an_ordinary_claim(four_gpus):
    job = seated(open_mpi(0, 1), "-g2")
    assert (job.mask, [claim["pid"] for claim in status()["claims"]]) == ("0,1", [job.pid])


def test_ranks_inside_a_claim_keep_to_its_gpus(four_gpus):
    launch = 'for n in 1 0; do LOCAL_RANK=$n gpuselect bind --local-size=2 --mask=own -- "$@"; done'
    result = cli("run", "-g2", "--only=1,3", "--", "sh", "-c", launch, "-", *HOLD)
    assert output(result).split() == ["3", "1"]


def test_lightnings_children_join_their_parents_claim(four_gpus, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import os, subprocess, sys
from gpuselect import claim_gpus

with claim_gpus(4, timeout=0) as gpus:
    if "LOCAL_RANK" not in os.environ:
        os.environ.update(
            MASTER_ADDR="127.0.0.1", MASTER_PORT="1", NODE_RANK="0", LOCAL_RANK="0", WORLD_SIZE="4"
        )
        children = [
            subprocess.Popen(
                [sys.executable, __file__],
                env={**os.environ, "LOCAL_RANK": str(n)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            for n in (1, 2, 3)
        ]
        print(*(child.stdout.readline().decode() for child in children), sep="")
        sys.exit(any(child.communicate() and child.returncode for child in children))
    print(os.environ["CUDA_VISIBLE_DEVICES"], gpus[int(os.environ["LOCAL_RANK"])].index, flush=True)
    sys.stdin.read()
""")
    seen = output(run(sys.executable, script)).splitlines()
    assert seen == ["0,1,2,3 1", "0,1,2,3 2", "0,1,2,3 3"]
    assert status()["claims"] == []
