"""The stand-in's checkpoint calls do what a real driver's were seen to do."""

import pytest

from tests.pausing.helpers import PROGRAM
from tests.support import Job, python_job

CALLER = """
import sys
from cuda.bindings import driver
driver.cuInit(0)
for line in sys.stdin:
    step, pid = line.split()
    status, = getattr(driver, "cuCheckpointProcess" + step)(int(pid), None)
    print(status.name.removeprefix("CUDA_").removeprefix("ERROR_"))
"""


@pytest.fixture
def call(gpu):
    caller = python_job(CALLER, CUDA_VISIBLE_DEVICES="")

    def call(job, *steps):
        for step in steps:
            caller.tell(f"{step} {job.pid}")
        return [caller.line() for _ in steps]

    return call


def start(*arguments):
    job = Job(*PROGRAM, *arguments)
    job.line()
    return job


def test_a_checkpoint_frees_the_memory_and_a_restore_without_room_fails_for_good(gpu, call):
    job = start(1.25)
    assert call(job, "Lock", "Checkpoint") == ["SUCCESS"] * 2
    other = start(1.25)
    assert call(job, "Restore") == ["OUT_OF_MEMORY"]
    other.finish()
    assert call(job, "Restore") == ["ILLEGAL_STATE"]


def test_an_importer_checkpoints_and_cannot_be_restored(call):
    job = start(1, "importer")
    assert call(job, "Lock", "Checkpoint", "Restore") == ["SUCCESS", "SUCCESS", "INVALID_VALUE"]


def test_managed_memory_is_refused_and_so_is_a_process_without_cuda(call):
    job = start(1, "managed")
    assert call(job, "Lock", "Checkpoint", "Unlock") == ["SUCCESS", "NOT_SUPPORTED", "SUCCESS"]
    assert call(Job("cat"), "Lock") == ["NOT_INITIALIZED"]


def test_asking_for_free_memory_fails_in_a_checkpointed_process(gpu, call):
    job = python_job("""
        from tests.pausing.program import driver, take
        take(1)
        print()
        input()
        print(driver.cuMemGetInfo()[0].name)
    """)
    job.line()
    call(job, "Lock", "Checkpoint")
    job.tell()
    assert job.line() == "CUDA_ERROR_INVALID_HANDLE"
