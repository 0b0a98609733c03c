import dataclasses
import json
import os

import pytest

from gpuselect._base import helpers
from gpuselect._base.errors import DriverError
from gpuselect._devices import opencl
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import Gpu
from gpuselect._devices.opencl import identify
from tests.devices.children import python
from tests.standin import Card
from tests.support import cli, output

POCL = "Portable Computing Language"
IMPORTS = """
import json, os, sys
from gpuselect import list_gpus
from gpuselect._devices import opencl
from gpuselect._devices.backend import query_gpus
"""
CARD = Gpu(index=3, uuid="GPU-0a1b-2C3D", name="A100", memory_free=5, pci_bus_id="00000000:1b:00.0")


@pytest.fixture(scope="module")
def pocl():
    """PoCL's first device, as the driver describes it."""
    try:
        platforms = helpers.ask_child(opencl.list_platforms)
    except DriverError:
        platforms = []
    for each in platforms:
        if each["name"] == POCL and each["devices"]:
            return each["devices"][0]
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up("needs pyopencl and PoCL")


def platform(name, number, *devices):
    blank = {"name": "X", "uuid": None, "pci_bus_id": None, "properties": {"global_memory": 9}}
    numbered = [blank | each | {"opencl_id": f"{number}:{n}"} for n, each in enumerate(devices)]
    return {"name": name, "devices": numbered}


@pytest.mark.parametrize("clue", [{"uuid": "0a1b2c3d"}, {"pci_bus_id": "00000000:1B:00.0"}])
def test_a_card_that_nvml_shows_is_the_same_gpu(clue):
    other, card = identify([platform("NVIDIA CUDA", 1, {}, clue)], [CARD])
    assert card == dataclasses.replace(CARD, opencl_id="1:1")
    assert (other.index, other.uuid[:4], other.memory_total) == (4, "OCL-", 9)


def test_a_slice_is_never_guessed_from_its_cards_address():
    slices = [dataclasses.replace(CARD, uuid=f"MIG-0{n}", mig_index=n) for n in range(2)]
    address = {"pci_bus_id": "00000000:1B:00.0"}
    known, vague = identify([platform("NVIDIA CUDA", 0, address | {"uuid": "01"}, address)], slices)
    assert known.uuid == "MIG-01" and "MIG" in vague.fault


def test_identities_are_distinct_and_survive_another_platform_order():
    twins_first = identify([platform("A", 0, {}, {}), platform("B", 1, {})], [])
    twins_last = identify([platform("B", 0, {}), platform("A", 1, {}, {})], [])
    uuids = [gpu.uuid for gpu in twins_first]
    assert len(set(uuids)) == 3
    assert [gpu.uuid for gpu in twins_last] == [uuids[2], *uuids[:2]]


def test_one_card_under_two_platforms_has_one_identity():
    card = {"pci_bus_id": "00000000:03:00.0"}
    first, second = identify([platform("ROCm", 0, card), platform("rusticl", 1, card)], [])
    assert (first.uuid, first.index) == (second.uuid, second.index)


def test_pocl_twins_follow_the_cards_and_keep_their_uuids(pocl, driver, monkeypatch):
    driver([Card(), Card()])
    monkeypatch.setenv("POCL_DEVICES", "basic basic")
    code = """
        gpus = list_gpus(backend='opencl')
        assert "pyopencl" not in sys.modules
        print(json.dumps([[g.index, g.uuid, g.memory_free, g.opencl_id] for g in gpus]))
    """
    indices, uuids, free, ids = zip(*json.loads(python(IMPORTS, code)), strict=True)
    assert indices[:2] == (2, 3) and set(free) == {None}
    assert len(set(uuids)) == len(set(ids)) == len(indices)
    assert uuids == tuple(gpu[1] for gpu in json.loads(python(IMPORTS, code)))


def test_a_broken_nvidia_driver_leaves_pocl_usable(pocl, driver):
    machine = driver([Card()])
    machine.init_error = 18
    machine.save()
    assert pocl["name"] in python(IMPORTS, "print(list_gpus(backend='opencl'))")


def test_platforms_are_listed_once_for_each_mask(pocl):
    code = """
        first = opencl.cached_platforms()
        print(opencl.cached_platforms() is first)
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        print(opencl.cached_platforms() is first)
    """
    assert python(IMPORTS, code).split() == ["True", "False"]


def test_the_query_agrees_with_pyopencl(pocl):
    code = """
        import pyopencl
        from gpuselect._devices.opencl import raw_info
        query = query_gpus(backend="opencl")
        assert [p.name for p in query.platforms] == [p.name for p in pyopencl.get_platforms()]
        assert query.default_device in [gpu.opencl_id for gpu in query.gpus]
        for gpu in query.gpus:
            os.environ["PYOPENCL_CTX"] = gpu.opencl_id
            (device,) = pyopencl.create_some_context(interactive=False).devices
            assert gpu.global_memory == device.global_mem_size
            assert gpu.largest_buffer == device.max_mem_alloc_size
            assert raw_info(device, pyopencl.device_info.VENDOR_ID, "I") == (device.vendor_id,)
            assert raw_info(device, 0x7FFF, "I") is None
            print(gpu.name, gpu.device_type)
    """
    assert f"{pocl['name']} cpu" in python(IMPORTS, code).splitlines()


def test_the_command_shows_platforms_and_the_largest_buffer(pocl):
    output = python("""
        from argparse import Namespace
        from gpuselect._cli.pick import _query_command
        _query_command(Namespace(machine=None, backend="opencl", short=False, json=False))
    """)
    for text in (POCL, pocl["name"], "Default device: ", "Global memory", "Largest buffer"):
        assert text in output


def test_probing_makes_an_opencl_context(pocl):
    gpu = Gpu(index=0, uuid="OCL-0", name=pocl["name"], opencl_id=pocl["opencl_id"])
    probe = find_backend("opencl", None).probe
    assert probe(gpu) is None
    assert "no device 0:99" in probe(dataclasses.replace(gpu, opencl_id="0:99"))


def test_a_missing_pyopencl_has_a_remedy():
    code = """
        sys.modules["pyopencl"] = None
        try:
            list_gpus(backend='opencl')
        except ValueError as error:
            print(error)
    """
    assert "pip install pyopencl" in python(IMPORTS, code)


def test_current_gpu_under_run(pocl):
    code = "import gpuselect; gpu = gpuselect.current_gpu(); print(gpu.name, gpu.ordinal)"
    found = output(cli("run", "--backend=opencl", "--", "python", "-c", code))
    assert found == f"{pocl['name']} None"
