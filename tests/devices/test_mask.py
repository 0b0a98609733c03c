"""An inherited CUDA_VISIBLE_DEVICES is a fence, read as the driver reads it."""

import pytest

from gpuselect._devices.backend import find_backend
from gpuselect._devices.nvidia.backend import visible_gpus
from tests.standin import Card
from tests.support import GIB, cli, mask_for, output, python, run

MACHINE = find_backend(None, "dgx-a100").read()
A, B = (gpu.uuid for gpu in MACHINE.gpus[:2])


def indices(mask, machine=MACHINE):
    return [gpu.index for gpu in visible_gpus(machine, {"CUDA_VISIBLE_DEVICES": mask})]


@pytest.mark.parametrize(
    "mask",
    [
        *[
            "0",
            " 0",
            "0 ",
            "0,",
            "+0",
            "-0",
            "-00,-1",
            "00",
            "0gpu",
            "0;1",
            "0 1",
            "0.5",
            "0,-1",
            "0,x",
            "0,9,0",
        ],
        *[A, f"{A} ", f"{A}x", A[:9], f"GPU-{A[4:].upper()}", f"{A},1", f"0,{B}", f"{A},GPU-ffff"],
    ],
)
def test_masks_that_mean_the_first_gpu(mask):
    assert indices(mask) == [0]


@pytest.mark.parametrize(
    "mask",
    [
        *[
            "",
            ",0",
            "9,0",
            "-1",
            "-1,0",
            "-01",
            '"0"',
            "[0]",
            "all",
            "none",
            "NoDevFiles",
            "GPU-",
            "0,0",
        ],
        *[A.lower(), A[4:], f" {A}", f"GPU-ffff,{A}", f"{A},{A}", f"{A},{A[:9]}"],
    ],
)
def test_masks_that_mean_no_gpu(mask):
    assert indices(mask) == []


def test_order_and_early_end():
    assert indices("2, 1") == [2, 1]
    assert indices("0,2,-1,1") == [0, 2]
    assert indices(f"{B},{A[:12]}") == [1, 0]


def test_mig_names():
    machine = find_backend(None, "mig-a100").read()
    third = machine.gpus[2]
    for mask in (third.uuid, f"MIG-{third.mig_path}"):
        assert visible_gpus(machine, {"CUDA_VISIBLE_DEVICES": mask}) == [third]


def test_the_fence_holds_although_other_gpus_are_emptier(driver):
    driver([Card(used=index // 4 * 9 * GIB) for index in range(8)])
    assert mask_for(CUDA_VISIBLE_DEVICES="4,5,6,7") == "4"
    result = cli("run", "-g5", "--", "true", CUDA_VISIBLE_DEVICES="4,5,6,7")
    assert (result.returncode, "hidden by CUDA_VISIBLE_DEVICES" in result.stderr) == (69, True)


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles"])
def test_an_empty_fence_is_named(machine, mask):
    machine("dgx-1")
    result = cli("run", "--", "true", CUDA_VISIBLE_DEVICES=mask)
    assert result.returncode == 69
    assert f"no GPU is visible with CUDA_VISIBLE_DEVICES={mask!r}" in result.stderr


def test_readings_come_from_the_index_and_not_the_ordinal(driver):
    driver([Card(used=index * GIB, reserved=0) for index in range(6)])
    code = """
        import gpuselect
        with gpuselect.claim_best_gpu() as gpu: print(gpu.ordinal, gpu.index, gpu.memory_free >> 30)
    """
    assert output(python(code, CUDA_VISIBLE_DEVICES="4")) == "0 4 76"


@pytest.fixture
def slow_then_fast(driver):
    return driver([Card(name="Old", capability=(6, 1)), Card(name="New", speed=9)])


def test_the_job_runs_on_the_claimed_gpu_although_cuda_sorts_by_speed(slow_then_fast):
    code = "from gpuselect._devices.nvidia import cuda; print(*cuda.visible_devices())"
    seen = output(run("gpuselect", "run", "--name=old", "--", "python", "-c", code))
    assert seen == slow_then_fast.cards[0].uuid[4:].replace("-", "")


def test_cuda_is_asked_what_an_index_means_on_mixed_models(slow_then_fast):
    assert mask_for(CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == "0"
    assert "cuInit" not in slow_then_fast.calls()
    assert mask_for(CUDA_VISIBLE_DEVICES="0") == "1"


def test_uuids_on_request_and_under_mps(driver):
    uuid = driver([Card(), Card(used=GIB)]).cards[0].uuid
    assert mask_for("--ids=uuid") == mask_for(CUDA_MPS_PIPE_DIRECTORY="/nowhere") == uuid
