import dataclasses
import json

import pytest
from cuda.bindings.driver import CUdevice_attribute

from gpuselect._devices.properties import GpuProperties
from tests.devices.children import python
from tests.standin import GIB, MIB, Card

IMPORTS = """
import json, os
from gpuselect._devices.nvidia import cuda
from gpuselect._devices.backend import query_gpus
"""
COMMAND = """
import argparse, contextlib, sys
from gpuselect._cli import pick
parser = argparse.ArgumentParser()
parser.set_defaults(machine=None, backend="cuda")
pick._add_query_arguments(parser)
with contextlib.redirect_stderr(sys.stdout):
    sys.exit(pick._query_command(parser.parse_args()))
"""


def query():
    return json.loads(python(COMMAND, arguments=["--json"]).partition("\ngpuselect: ")[0])


def test_every_attribute_name_is_one_of_cudas():
    fields = dataclasses.fields(GpuProperties)
    names = [name for field in fields for name in field.metadata.get("attributes", ())]
    assert [n for n in names if not hasattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{n}")] == []


def test_a_healthy_gpu_has_every_property(driver):
    machine = driver([Card()])
    answer = query()
    (gpu,) = answer["gpus"]
    assert (answer["driver_version"], answer["cuda_driver_version"]) == ("580.65.06", "13.0")
    assert answer["note"] is None
    not_for_cuda = {"opencl_id", "opencl_version", "vendor", "device_type", "largest_buffer"}
    assert {key for key in gpu if gpu[key] is None} == {"mig_index", "fault", *not_for_cuda}
    expected = {
        "compute_capability": "8.0",
        "architecture": "Ampere",
        "cores": 108 * 64,
        "memory_total": 80 * GIB,
        "global_memory": 80 * GIB - 512 * MIB,
        "max_block": [1024, 1024, 64],
        "max_texture_2d_layered": [32768, 32768, 2048],
    }
    assert {key: gpu[key] for key in expected} == expected
    assert gpu["ecc_enabled"] is True and gpu["integrated"] is False
    assert machine.calls() == ["cuInit"]


def test_gpus_keep_their_index_whatever_cudas_order_and_the_mask(driver, monkeypatch):
    fast = Card(capability=(9, 0), speed=1, attributes={16: 132})
    cards = driver([Card(nvlinks={3: 4}), Card(fault="lost"), Card(), fast]).cards
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert [(g["index"], g["uuid"], g["multiprocessors"], g["peers"]) for g in query()["gpus"]] == [
        (0, cards[0].uuid, 108, [3]),
        (1, None, None, None),
        (2, cards[2].uuid, 108, []),
        (3, cards[3].uuid, 132, [0]),
    ]


def test_slices_have_their_own_properties(driver):
    driver([Card(slices=[Card(attributes={16: 14}), None, Card(attributes={16: 42})])])
    assert [(g["mig_index"], g["multiprocessors"]) for g in query()["gpus"]] == [(0, 14), (2, 42)]


def test_what_is_withheld_is_unknown_or_comes_from_cuda(driver):
    withheld = {"capability", "compute_mode", "memory"}
    driver([Card(capability=(15, 0), unsupported=withheld, attributes={13: None, 3: None})])
    (gpu,) = query()["gpus"]
    assert [gpu[key] for key in ("clock_khz", "max_block", "cores", "memory_total")] == [None] * 4
    assert (gpu["compute_capability"], gpu["architecture"]) == ("15.0", "unknown")
    assert gpu["compute_mode"] == "default"


def test_cuda_is_asked_once_and_the_caller_is_untouched(driver):
    machine = driver([Card(), Card()])
    code = """
        first = query_gpus()
        print(cuda.has_started())
        os.environ["CUDA_VISIBLE_DEVICES"] = "1"
        cuda.set_device(0)
        print(query_gpus() == first, len(cuda.visible_devices()), cuda.get_device())
    """
    assert python(IMPORTS, code).split() == ["False", "True", "1", "0"]
    assert machine.calls().count("cuInit") == 2


def test_without_cuda_nvml_answers_and_the_note_says_why(driver, monkeypatch, tmp_path):
    machine = driver([Card()])
    (tmp_path / "libcuda.so.1").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{machine.environment['LD_LIBRARY_PATH']}")
    answer = query()
    (gpu,) = answer["gpus"]
    assert (gpu["architecture"], gpu["memory_total"], gpu["cores"]) == ("Ampere", 80 * GIB, None)
    assert "CUDA cannot be loaded" in answer["note"]


def test_no_gpu_is_no_error(driver):
    machine = driver([])
    assert "no GPU was found" in python(COMMAND)
    assert machine.calls() == []


def test_a_described_machine_never_asks_cuda(driver):
    machine = driver([Card()])
    code = "print(*(gpu.architecture for gpu in query_gpus(machine='dgx-1').gpus))"
    assert python(IMPORTS, code).split() == ["Volta"] * 8
    assert machine.calls() == []


@pytest.mark.parametrize("flags", [[], ["--short"]])
def test_the_drivers_text_cannot_drive_the_terminal(driver, flags):
    driver([Card(name="A100\x1b[2J")])
    output = python(COMMAND, arguments=flags)
    assert r"GPU 0: A100\x1b[2J" in output and "\x1b" not in output


def test_the_report(driver):
    driver([Card()])
    assert {" ".join(line.split()) for line in python(COMMAND).splitlines()} >= {
        "Compute capability 8.0",
        "Highest clock 1410 MHz",
        "Memory bus width 5120 bits",
        "L2 cache 40 MiB (41943040 bytes)",
        "Largest block 1024 x 1024 x 64",
        "ECC yes",
        "Peer access to GPUs none",
    }


def test_short_is_one_line_a_device(driver):
    card = driver([Card(), Card(fault="lost")]).cards[0]
    good, lost = python(COMMAND, arguments=["--short"]).splitlines()
    assert good == f"GPU 0: Stand-in A100, 8.0 (Ampere), 80.0 GiB, 108 SMs, 6912 cores, {card.uuid}"
    assert lost.startswith("GPU 1: unknown, lost")
