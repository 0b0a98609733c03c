"""Ranks that a test starts one by one, and what the ranks of a real mpirun run."""

import csv
import io
import json
import os
import time

from tests.support import GIB, HOLD, PATIENCE, Job, cli

# The global rank, under Open MPI and MPICH alike.
RANK = "$OMPI_COMM_WORLD_RANK$PMI_RANK"
SHOW = ["sh", "-c", f'echo "{RANK} $CUDA_VISIBLE_DEVICES"']


def open_mpi(local_rank, size, launch="a"):
    return {
        "OMPI_COMM_WORLD_RANK": local_rank,
        "OMPI_COMM_WORLD_LOCAL_RANK": local_rank,
        "OMPI_COMM_WORLD_LOCAL_SIZE": size,
        "OMPI_COMM_WORLD_SIZE": size,
        "PMIX_NAMESPACE": launch,
    }


def srun(local_rank, size):
    return {
        "SLURM_JOB_ID": 7,
        "SLURM_STEP_ID": 0,
        "SLURM_PROCID": local_rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_STEP_TASKS_PER_NODE": size,
    }


def rank(variables, *flags, **environment):
    """A rank whose launcher is the test. It says its mask, and runs until it is finished."""
    return Job("gpuselect", "bind", *flags, "--", *HOLD, **variables | environment)


def seated(variables, *flags, **environment):
    job = rank(variables, *flags, **environment)
    job.mask = job.line()
    return job


def brief_rank(variables, *flags, command=HOLD, **environment):
    """A rank that never waits, and ends at once."""
    return cli("bind", "--timeout=0", *flags, "--", *command, **variables | environment)


def by_rank(lines):
    """What follows the rank on each line, in the order of the ranks."""
    pairs = [line.split(" ", 1) for line in lines]
    return [text for _, text in sorted(pairs, key=lambda pair: int(pair[0]))]


def tables(stderr):
    """Each table's title, and the words of its rows."""
    found, rows = {}, []
    for line in stderr.splitlines():
        if line.startswith("gpuselect: memory"):
            assert line not in found
            rows = found[line.removeprefix("gpuselect: ")] = []
        elif "GiB" in line:
            rows.append(line.split())
    return found


def describe_gpus(path, *cpus):
    """A machine with one GPU beside each of these CPUs."""
    gpus = [
        {"uuid": f"GPU-{n}", "memory_total": "24G", "cpus": each} for n, each in enumerate(cpus)
    ]
    path.write_text(json.dumps({"gpus": gpus}))
    return path


def own_cpus():
    return sorted(os.sched_getaffinity(0))


def read_trace(path):
    return list(csv.DictReader(io.StringIO(path.read_text()))) if path.exists() else []


def wait_for_trace(path, expected):
    """Wait until the trace's last rows show these GiB for each rank and GPU."""
    deadline, latest = time.monotonic() + PATIENCE, None
    while latest != expected:
        assert time.monotonic() < deadline, latest
        time.sleep(0.05)
        rows = read_trace(path)
        latest = {(int(r["rank"]), int(r["gpu"])): int(r["memory_used"]) / GIB for r in rows}
