import json
import sys
import textwrap

import pytest

from tests.ranks.launches import by_rank, tables
from tests.standin import Card
from tests.support import GIB, Job, holder, mask_for, output, run, status

_PRELUDE = """
import fcntl, os
from mpi4py import MPI
from gpuselect import *

comm = MPI.COMM_WORLD

def show(*words):
    os.write(1, " ".join(map(str, [comm.rank, *words])).encode() + b"\\n")
"""


@pytest.fixture
def program(tmp_path):
    def write(code, name="program.py"):
        (tmp_path / name).write_text(_PRELUDE + textwrap.dedent(code))
        return [sys.executable, tmp_path / name]

    return write


def test_ranks_claim_together_again_and_again(mpi, machine, program):
    machine("polaris")
    holder("--only=0")
    command = program("""
        seen = []
        for layout in [{}, {"map": "3,1,2", "mask": "first"}, {"ranks_per_gpu": 2, "memory": "1G"}]:
            with claim_rank_gpu(comm, timeout=0, **layout):
                seen.append(os.environ["CUDA_VISIBLE_DEVICES"])
        with claim_rank_gpu(MPI.COMM_SELF) as gpu:
            seen.append(len(set(comm.allgather(gpu.uuid))))
        show(*seen)
    """)
    assert by_rank(output(run(mpi.path, "-n", 3, *command)).splitlines()) == [
        "1 3,1,2 1 3",
        "2 1,3,2 1 3",
        "3 2,3,1 2 3",
    ]
    assert len(status()["claims"]) == 1


def test_a_failure_on_one_rank_raises_on_all_and_holds_nothing(mpi, machine, program):
    machine("polaris")
    holder("--only=0")
    command = program("""
        def attempt(**request):
            try:
                with claim_rank_gpu(comm, **request):
                    return "claimed"
            except GpuSelectError as error:
                return type(error).__name__ + ":" + str(error).startswith("rank ") * "told"

        one = comm.rank == 1
        show(
            attempt(min_cc="x" if one else None),
            attempt(min_cc="9.0" if one else None),
            attempt(memory="1G" if one else None),
            attempt(only="0,1", timeout=0),
            attempt(only="1,2", timeout=0),
        )
    """)
    assert by_rank(output(run(mpi.path, "-n", 2, *command)).splitlines()) == [
        "UsageError:told NoSuchGpuError:told UsageError:told GpuBusyError: claimed",
        "UsageError: NoSuchGpuError: UsageError: GpuBusyError:told claimed",
    ]
    assert len(status()["claims"]) == 1


def test_with_no_gpu_and_no_communicator(ompi, driver, program):
    driver([])
    command = program("""
        def refused(call):
            try:
                call()
            except UsageError as error:
                return "MPI.COMM_WORLD" in str(error)

        with claim_rank_gpu(comm, optional=True) as gpu:
            rows = memory_report(comm)
        wrong = [claim_rank_gpu(0).acquire, claim_rank_gpu(MPI.COMM_NULL).acquire]
        wrong.append(lambda: memory_report(None))
        show(gpu.torch_device, [row["gpus"] for row in rows], all(map(refused, wrong)))
    """)
    result = run(ompi.path, "-n", 2, *command)
    assert by_rank(output(result).splitlines()) == ["cpu [[], []] True"] * 2


@pytest.mark.parametrize("wrapped", [False, True], ids=["mpirun", "wrapper"])
def test_memory_report(mpi, driver, program, gate, wrapped):
    standin = driver([Card(), Card()])
    command = program(f"""
        import json
        with claim_rank_gpu(comm) as gpu:
            show(os.getpid())
            fcntl.flock(open("{gate.path}"), fcntl.LOCK_SH)
            rows = memory_report(comm)
        show(json.dumps([[row["local_rank"], *row["gpus"], row["memory_used"]] for row in rows]))
    """)
    job = mpi.start("-n", 2, *command) if wrapped else Job(mpi.path, "-n", 2, *command)
    for n, pid in enumerate(by_rank([job.line(), job.line()])):
        standin.cards[n].processes = [(int(pid), (n + 1) * GIB)]
    standin.save()
    gate.open()
    result = job.finish()
    expected = [[n, card.uuid, (n + 1) * GIB] for n, card in enumerate(standin.cards)]
    assert list(map(json.loads, by_rank(output(result).splitlines()))) == [expected] * 2
    figures = [row[5::2] for row in tables(result.stderr)["memory now"]]
    assert figures == [["78.5", "80.0", "1.0", "1.0"], ["77.5", "80.0", "2.0", "2.0"]]


def test_memory_report_of_ranks_that_only_the_wrapper_pinned(ompi, machine, program):
    machine("polaris")
    command = program("show(*memory_report(comm)[comm.rank]['indices'])")
    assert by_rank(output(ompi.wrap("--map=3,1", "-n", 2, *command)).splitlines()) == ["3", "1"]


def test_two_jobs_never_deadlock_across_nodes(ompi, one_gpu, program, tmp_path):
    command = program("""
        with claim_rank_gpu(comm) as gpu:
            show(gpu.index, len(memory_report(comm)))
    """)

    def start(*nodes):
        first, second = (["-n", 1, "env", f"GPUSELECT_DIR={node}", *command] for node in nodes)
        return Job(ompi.path, *first, ":", *second)

    nodes = [tmp_path / "a", tmp_path / "b"]
    blockers = [holder(GPUSELECT_DIR=node) for node in nodes]
    jobs = [start(*nodes), start(*reversed(nodes))]
    for job in jobs:
        job.says("waiting for")
    # Whatever the order of their ranks, both wait for the same node.
    queues = [len(status(GPUSELECT_DIR=node)["waiting"]) for node in nodes]
    assert sorted(queues) == [0, 2]

    earlier, later = queues.index(2), queues.index(0)
    blockers[later].finish()
    jobs.append(start(*nodes))
    jobs[2].says("waiting for")
    assert mask_for(GPUSELECT_DIR=nodes[later]) == "0"
    blockers[earlier].finish()
    for job in jobs:
        assert by_rank(output(job.finish()).splitlines()) == ["0 2"] * 2
