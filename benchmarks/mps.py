"""What MPS gains on one real GPU: for small jobs, for ranks, and for jobs that fill it."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.sweep import submit_and_wait
from benchmarks.timing import Command, Rows
from gpuselect import list_gpus

_CONTROL = "nvidia-cuda-mps-control"
_JOBS = 8


def small_jobs() -> Rows:
    what, job = f"{_JOBS} jobs of 4,000 steps", _resnet(4000)
    _all_at_once([_resnet(1)])
    yield what, "gpurun", _all_at_once([["gpurun", "--gpus", "0", "-j", str(_JOBS), *job]] * _JOBS)
    with _server_by_hand() as variables:
        yield what, "MPS by hand", _all_at_once([job] * _JOBS, variables)
    yield what, "--memory=8G --mps", submit_and_wait([job] * _JOBS, "--memory=8G", "--mps")


def measured_small_jobs() -> Rows:
    what, job = f"{_JOBS} jobs that read their loss", _resnet(4000, 128, 32, 1)
    _all_at_once([_resnet(1)])
    for flags in ("--memory=8G --mps", "--memory=auto --mps") * 3:
        yield what, flags, submit_and_wait([job] * _JOBS, *flags.split())


def short_jobs() -> Rows:
    what, job = f"{_JOBS} jobs of 1,200 steps", _resnet(1200)
    _all_at_once([_resnet(1)])
    for flags in ("--memory=8G", "--memory=auto"):
        yield what, flags, submit_and_wait([job] * _JOBS, flags)


def ranks() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        program, source = f"{folder}/stencil", Path(__file__).with_name("stencil.cu")
        subprocess.run(["nvcc", "-O2", "-arch=native", "-o", program, source], check=True)
        for flags in ([], ["--mps"]):
            launch = ["gpuselect", "mpirun", "--only=0", *flags, "-n", "4", program]
            yield "4 ranks of a small stencil", " ".join(["mpirun", *flags]), _all_at_once([launch])


def large_jobs() -> Rows:
    job = _resnet(150, 512, 224)
    _all_at_once([_resnet(1, 512, 224)])
    for flags in ("--memory=45%", "--memory=45% --mps"):
        yield "2 jobs that each fill the GPU", flags, submit_and_wait([job] * 2, *flags.split())


def _resnet(*arguments: int) -> Command:
    return [sys.executable, str(Path(__file__).with_name("resnet.py")), *map(str, arguments)]


def _all_at_once(commands: Sequence[Command], variables: Mapping[str, str] = {}) -> str:
    began, environment = time.perf_counter(), {**os.environ, **variables}
    started = [
        subprocess.Popen(each, env=environment, stdout=subprocess.DEVNULL) for each in commands
    ]
    if failures := [shlex.join(commands[0]) for each in started if each.wait()]:
        return f"failed: {failures[0]}"
    return f"{time.perf_counter() - began:.1f} s"


@contextlib.contextmanager
def _server_by_hand() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        variables = {f"CUDA_MPS_{each}_DIRECTORY": folder for each in ("PIPE", "LOG")}
        variables["CUDA_VISIBLE_DEVICES"] = list_gpus()[0].uuid
        subprocess.run([_CONTROL, "-d"], env=os.environ | variables, check=True)
        try:
            yield variables
        finally:
            subprocess.run([_CONTROL], input=b"quit\n", env=os.environ | variables, check=True)
