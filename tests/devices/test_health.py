"""Sick and lost cards, and drivers that are broken or incomplete."""

import json
import os
from pathlib import Path

import pytest

from gpuselect._devices.gpu import Gpu
from gpuselect._devices.nvidia.cards import name_unnamed
from tests.standin import Card
from tests.support import GIB, cli, holder, mask_for, output, python, python_job, status


def test_claims_status_metrics_and_doctor_agree_on_health(driver):
    sick = [
        Card(ecc_errors=3, recovery_action=1),
        Card(ecc_errors=1, unsupported={"fields"}),
        Card(remapped_rows=(0, 1, 0, 1)),
        Card(recovery_action=4, slices=[Card()]),
    ]
    safe = Card(remapped_rows=(0, 1, 1, 0), retired_pages_pending=True, used=30 * GIB)
    driver([*sick, safe])
    assert (mask_for(), mask_for("-g2")) == (safe.uuid, 69)
    gpus = status()["gpus"]
    assert [bool(gpu["fault"]) for gpu in gpus] == [True] * 4 + [False]
    assert gpus[0]["memory_total"] == 80 * GIB
    metrics = [line for line in output(cli("metrics")).splitlines() if "_gpu_fault{" in line]
    assert sorted(float(line.split()[-1]) for line in metrics) == [0, 1, 1, 1, 1]
    findings = json.loads(cli("doctor", "--json").stdout)["findings"]
    faults = [each for each in findings if (each["check"], each["level"]) == ("gpus", "fault")]
    assert [each["text"].partition(": ")[2] for each in faults] == [g["fault"] for g in gpus[:4]]
    assert "--gpu-reset -i 3" in faults[3]["remedy"]


@pytest.mark.parametrize("policy", ["memory", "capability", "pack"])
def test_a_card_with_a_contained_error_is_offered_last(driver, policy):
    used = 0 if policy == "pack" else GIB
    driver([Card(ecc_errors=1, capability=(9, 0), used=GIB - used), Card(used=used)])
    order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert holder(f"--policy={policy}", **order).mask == "1"
    assert mask_for(f"--policy={policy}", **order) == "0"
    assert [gpu["fault"] for gpu in status()["gpus"]] == [None, None]


def test_each_recovery_action_has_its_remedy(driver):
    driver([Card(recovery_action=action) for action in (6, 7, 99)])
    findings = json.loads(cli("doctor", "--json").stdout)["findings"]
    bus, reboot, unknown = (each["remedy"] for each in findings if each["check"] == "gpus")
    assert ("PCIe bus" in bus, reboot, "reset" in unknown) == (True, "reboot the machine", False)


def test_memory_errors_alone_leave_masks_as_indices(driver):
    driver([Card(ecc_errors=1, unsupported={"fields"}), Card(remapped_rows=(0, 1, 0, 1)), Card()])
    assert (mask_for(), mask_for(CUDA_VISIBLE_DEVICES="0,2")) == ("2", "2")


def test_a_sick_card_of_a_faster_model_still_shifts_an_inherited_mask(driver):
    cards = [Card(), Card(), Card(name="Fast", speed=1, recovery_action=1)]
    driver(cards)
    assert mask_for(CUDA_VISIBLE_DEVICES="1") == cards[0].uuid


def test_a_card_that_is_lost_keeps_the_uuid_that_it_had(driver):
    machine = driver([Card(), Card()])
    job = python_job("""
        from gpuselect import list_gpus
        for _ in range(2):
            print(list_gpus()[1].uuid, list_gpus()[1].fault)
            input()
    """)
    assert job.line() == f"{machine.cards[1].uuid} None"
    machine.cards[1].fault = "lost"
    machine.save()
    job.tell()
    assert job.line().startswith(f"{machine.cards[1].uuid} lost")


def test_the_kernels_list_names_a_lost_card_only_if_it_matches_nvmls(sysroot):
    uuids = [Card().uuid for _ in range(3)]
    for bus, uuid in zip(("0a", "1b", "b1"), uuids, strict=True):
        sysroot.write(f"gpus/0000:{bus}:00.0", information=f"Model: \t X\nGPU UUID: \t {uuid}")

    def named(*known):
        gpus = [Gpu(index=index, uuid=uuid, name="") for index, uuid in enumerate(known)]
        return [gpu.uuid for gpu in name_unnamed(gpus, sysroot.root / "gpus")]

    assert named(uuids[0], "", uuids[2]) == uuids
    assert named(uuids[0], "")[1] == named(uuids[1], "", uuids[2])[1] == ""


def test_a_name_that_is_not_utf_8(driver):
    driver([Card(name=os.fsdecode(b"RTX \xf8\x95"))])
    assert (status()["gpus"][0]["name"], mask_for("--name=rtx")) == ("RTX \ufffd\ufffd", "0")


@pytest.mark.parametrize("source", ["def nvmlInit(): pass", "print 'Python 2'"])
def test_an_old_pynvml_is_named_in_one_line(driver, tmp_path, source):
    driver([Card()])
    (tmp_path / "pynvml.py").write_text(source)
    result = cli("run", "--", "true", PYTHONPATH=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 69
    assert str(tmp_path / "pynvml.py") in line and "nvidia-ml-py" in line


def test_a_described_machine_needs_no_working_pynvml(tmp_path):
    (tmp_path / "pynvml.py").write_text("def nvmlInit(): pass")
    result = cli("run", "--machine=dgx-a100", "--", "true", PYTHONPATH=tmp_path)
    assert result.returncode == 0
    assert "sees none of the real GPUs" in result.stderr


def test_cuda_without_nvml_is_not_taken_for_no_gpu(driver, standin_libraries, tmp_path):
    driver([Card()])
    Path(tmp_path, "libcuda.so.1").symlink_to(standin_libraries / "libcuda.so.1")
    code = "import ctypes; ctypes.CDLL('libnvidia-ml.so.1')"
    if python(code, LD_LIBRARY_PATH=tmp_path).returncode == 0:
        pytest.skip("this machine has a real NVML")
    for command in (["run", "--", "true"], ["query"], ["doctor"]):
        result = cli(*command, LD_LIBRARY_PATH=tmp_path)
        said = " ".join((result.stdout + result.stderr).split())
        assert "CUDA is installed, but NVML" in said and "no GPU" not in said
