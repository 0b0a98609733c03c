"""AMD's GPUs, from sysfs trees that are laid out as the kernel's are."""

import errno
import json
import os

import pytest

from gpuselect import list_gpus, query_gpus, rank_gpus
from gpuselect._devices import amd as backend
from gpuselect._devices.backend import find_backend
from gpuselect._devices.gpu import GpuProcess
from gpuselect._devices.opencl import identify
from tests.standin import Card
from tests.standin.amd import AmdMachine
from tests.support import GIB, cli, holder, mask_for, output, python, run, status

SHOW_MASKS = ["sh", "-c", 'echo "$ROCR_VISIBLE_DEVICES/$HIP_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES"']
A, B = "GPU-a000630000000000", "GPU-a000430000000000"


@pytest.fixture
def amd(sysroot, driver):
    driver([], init_error=9)
    return AmdMachine(sysroot)


@pytest.fixture
def four(amd):
    """Four cards whose order is not that of their PCI addresses."""
    for bus in (0x63, 0x43, 0x03, 0x26):
        amd.add_card(bus, node=bus // 0x40, product_name="AMD Instinct MI210")
    return amd


def read():
    return list_gpus(backend="amd")


def test_readings(four):
    four.add_process(os.getpid(), 1, 5 * GIB)
    four.add_process(1, 2, 0)
    first, second, third, _ = read()
    assert (first.uuid, first.pci_bus_id, first.name) == (A, "0000:63:00.0", "AMD Instinct MI210")
    assert (first.architecture, first.compute_capability, first.processes) == ("gfx90a", None, ())
    assert (second.memory_free, second.processes) == (59 * GIB, (GpuProcess(os.getpid(), 5 * GIB),))
    assert third.processes == (GpuProcess(1, 0),)
    assert find_backend("amd", None).free_memory(second) == 59 * GIB
    assert query_gpus(backend="amd").gpus[0].multiprocessors == 104


def test_amd_is_chosen_only_where_nvidia_has_no_gpu(four, driver):
    assert status()["gpus"][0]["uuid"] == A
    driver([])
    assert status()["gpus"][0]["uuid"] == A
    driver([Card()], init_error=18)
    assert mask_for() == 69
    driver([], init_error=9)
    four.sysroot.pci_device(0x10, vendor="0x10de", **{"class": "0x030200"})
    assert mask_for() == 69
    card = driver([Card()]).cards[0]
    assert [gpu["uuid"] for gpu in status()["gpus"]] == [card.uuid]


@pytest.mark.parametrize(
    ("masks", "indices"),
    [
        ({"ROCR": "3, 1"}, [3, 1]),
        ({"ROCR": ""}, []),
        ({"ROCR": "1,9,2"}, [1]),
        ({"ROCR": "1,1,2"}, [1]),
        ({"ROCR": f"{B.upper()[:10]},0"}, [1, 0]),
        ({"ROCR": "2,GPU-a0"}, [2]),
        ({"ROCR": "3,1", "HIP": "1"}, [1]),
        ({"ROCR": "1", "HIP": "1"}, []),
        ({"ROCR": "2,3", "CUDA": "1"}, [3]),
        ({"HIP": "2", "CUDA": "1"}, [2]),
        ({"HIP": "", "CUDA": "1"}, []),
        ({"HIP": "2,2,0,-1,1"}, [2, 0]),
        ({"HIP": f"{B},{A.upper()}"}, [1]),
    ],
)
def test_masks_stack_as_in_rocm(four, masks, indices):
    environment = {f"{name}_VISIBLE_DEVICES": value for name, value in masks.items()}
    assert [gpu.index for gpu in backend.visible_gpus(read(), environment)] == indices


def test_the_new_masks_count_inside_the_inherited_one(four):
    def masks(*request):
        return output(cli("run", *request, "--", *SHOW_MASKS, ROCR_VISIBLE_DEVICES="3,1"))

    assert (masks("--only=1"), masks("--only=1", "--ids=uuid")) == ("3,1/1/1", f"3,1/{B}/{B}")
    result = cli("run", "--", "true", ROCR_VISIBLE_DEVICES="")
    assert (result.returncode, "ROCR_VISIBLE_DEVICES=''" in result.stderr) == (69, True)


def test_a_container_with_one_gpu_shares_the_hosts_claims(four, sysroot):
    holder("--only=1")
    for minor in (128, 130, 131):
        (sysroot.root / f"dev/dri/renderD{minor}").unlink()
    assert [(gpu.index, gpu.uuid) for gpu in read()] == [(0, B)]
    assert mask_for() == 75


@pytest.mark.parametrize(("error", "usable"), [(errno.EPERM, 3), (errno.EACCES, 0)])
def test_a_device_file_that_may_not_be_opened(four, monkeypatch, error, usable):
    monkeypatch.setattr(backend, "open_error", lambda name: error if "129" in name else None)
    assert sum(not gpu.fault for gpu in read()) == usable


def test_partitions_are_gpus_with_their_own_names_and_memory(amd, sysroot):
    amd.add_card(0x63, gfx=90402, vram=192 * GIB, parts=4, node=1)
    amd.add_process(os.getpid(), 2, 40 * GIB)
    gpus = read()
    assert [gpu.uuid for gpu in gpus] == [f"{A}-p{part}" for part in range(4)]
    assert [gpu.memory_free // GIB for gpu in gpus] == [48, 48, 8, 48]
    assert status()["gpus"][3]["numa_nodes"] == [1]
    # ROCm knows all four by one UUID.
    assert backend.visible_gpus(gpus, {"ROCR_VISIBLE_DEVICES": A}) == []
    assert (mask_for("--only=3", "--ids=uuid"), mask_for("--memory=50G")) == ("3", 69)
    for minor in (129, 130, 131):
        (sysroot.root / f"dev/dri/renderD{minor}").unlink()
    assert [gpu.uuid for gpu in read()] == [f"{A}-p0"]


def test_cards_without_an_id_of_their_own_go_by_their_addresses(amd):
    for bus, unique_id in enumerate([0, 0, 7, 7]):
        amd.add_card(bus, unique_id)
    gpus = read()
    assert [gpu.uuid for gpu in gpus] == [f"GPU-pci-0000:0{bus}:00.0" for bus in range(4)]
    assert backend.mask_variables(gpus[1:2], gpus, "uuid", {})["HIP_VISIBLE_DEVICES"] == "1"


def test_an_integrated_gpu_has_more_than_its_vram(amd):
    amd.add_card(1, gfx=110501, vram=GIB // 2, size=110 * GIB, mem_info_gtt_used=10 * GIB)
    (gpu,) = read()
    assert (gpu.architecture, gpu.memory_total, gpu.memory_free) == (
        "gfx1151",
        110 * GIB,
        100 * GIB,
    )


def test_sets_follow_the_xgmi_links_also_on_a_saved_machine(four, tmp_path):
    four.link(0, 1)
    four.link(1, 3, count=4)
    saved = tmp_path / "saved.json"
    saved.write_text(json.dumps(status()))
    for machine, shown in (([], "1,3"), (["--machine", saved], "-1,1,3")):
        assert output(cli("run", *machine, "-g2", "--", *SHOW_MASKS)) == f"/{shown}/{shown}"


def test_budgets_count_a_holders_memory_once(amd):
    amd.add_card(1)
    first = holder("--memory=30G")
    amd.add_process(first.pid, 0, 29 * GIB)
    assert (mask_for("--memory=30G"), mask_for("--memory=40G")) == ("0", 75)
    assert status()["unclaimed"] == []


def test_arch_takes_gfx_targets_and_min_cc_is_refused(amd):
    amd.add_card(1)
    amd.add_card(2, gfx=90402)
    assert [gpu.index for gpu in rank_gpus(backend="amd", arch=["gfx942", "gfx1100"])] == [1]
    result = cli("run", "--min-cc=8.0", "--", "true")
    assert (result.returncode, "AMD" in result.stderr, "arch" in result.stderr) == (69, True, True)


def test_torch_device_is_right_before_and_after_hip_starts(four, sysroot):
    code = f"""
        import os, warnings
        from gpuselect import claim_best_gpu, claim_gpus
        with claim_gpus(2, only="2,3") as gpus:
            print(gpus[1].torch_device, os.environ["HIP_VISIBLE_DEVICES"])
            kfd = open({str(sysroot.root / "dev/kfd")!r})
        print(os.environ.get("HIP_VISIBLE_DEVICES"))
        with claim_best_gpu(exclude=2, allow_late=True) as gpu:
            print(gpu.index, gpu.torch_device)
    """
    assert output(python(code)).splitlines() == ["cuda:1 2,3", "None", "3 cuda:1"]


def test_frameworks_are_limited_emptied_and_pointed_at_the_gpu(four, sysroot, driver):
    driver([Card()])
    code = f"""
        import concurrent.futures, sys, types
        from unittest.mock import Mock
        from gpuselect import GpuWorkerPlugin, claim_best_gpu, read_memory

        kfd = open({str(sysroot.root / "dev/kfd")!r})
        cupy = sys.modules["cupy"] = Mock()
        cupy.cuda.runtime.getDevice.return_value = 0
        pool = cupy.get_default_memory_pool()
        pool.get_limit.return_value = pool.n_free_blocks.return_value = 0
        pool.free_bytes.return_value = pool.total_bytes.return_value = 7
        with claim_best_gpu(backend="amd", only=2, memory="8G", allow_late=True) as gpu:
            print(pool.set_limit.called, read_memory(count_cache=True).cached)
        print(pool.free_all_blocks.called)

        threads = concurrent.futures.ThreadPoolExecutor()
        worker = types.SimpleNamespace(id="one", executors=dict(default=threads))
        GpuWorkerPlugin(backend="amd", only=3).setup(worker)
        cupy.reset_mock()
        threads.submit(int).result()
        print(cupy.cuda.Device.call_args)
    """
    assert output(python(code)).splitlines() == ["True 7", "True", "call(3)"]


def test_ranks_get_a_gpu_each_inside_the_wrappers_fence(four):
    command = ["gpuselect", "mpirun", "-n", 2, "--oversubscribe", *SHOW_MASKS]
    shown = output(run(*command, ROCR_VISIBLE_DEVICES="3,1"))
    assert sorted(shown.split()) == ["3,1/0/0", "3,1/1/1"]


def test_doctor(four, sysroot):
    (sysroot.root / "dev/kfd").unlink()
    result = cli("doctor", "--json", ROCR_VISIBLE_DEVICES="1", HIP_VISIBLE_DEVICES="1")
    findings = json.loads(result.stdout)["findings"]
    faults = {each["check"]: each["text"] for each in findings if each["level"] == "fault"}
    assert "/dev/kfd" in faults["driver"] and "hides every GPU" in faults["mask"]


def test_opencl_claims_the_same_card(four):
    device = {"opencl_id": "0:0", "uuid": None, "pci_bus_id": "00000000:43:00.0"}
    (gpu,) = identify([{"name": "ROCm", "devices": [device]}], read())
    assert (gpu.uuid, gpu.opencl_id) == (B, "0:0")


@pytest.mark.parametrize(
    "integrated",
    [
        {"gfx": 100306, "vram": GIB // 2, "size": 62 * GIB},
        {"gfx": 110003, "vram": 32 * GIB},
        {"gfx": 130000, "vram": GIB, "size": 62 * GIB},
    ],
)
def test_beside_a_card_an_integrated_gpu_is_offered_only_when_named(amd, integrated):
    amd.add_card(0x10, **integrated, product_name="Radeon Graphics")
    assert mask_for() == "0"
    amd.add_card(0x03, gfx=110000, vram=24 * GIB, product_name="Radeon RX 7900 XTX")
    assert holder().mask == "1"
    assert (mask_for(), mask_for("--name=Radeon"), mask_for("-g2")) == (75, 75, 69)
    named = [mask_for(each) for each in ("--only=0", "--prefer=0", "--name=Graphics")]
    assert (named, mask_for(HIP_VISIBLE_DEVICES="0")) == (["0"] * 3, "0")
    assert mask_for("--only=0", "--", "gpuselect", "run") == "0"


def test_an_overridden_target_decides_which_builds_run(amd):
    for bus in (0x03, 0x04):
        amd.add_card(bus, gfx=100301)
    assert mask_for("--arch=gfx1030") == 69
    assert mask_for("--arch=gfx1030", "-g2", HSA_OVERRIDE_GFX_VERSION="10.3.0") == "0,1"
    assert mask_for("--arch=gfx1031", HSA_OVERRIDE_GFX_VERSION="10.3.0") == 69
    # The stand-in has two CPU nodes, so node 3 is its second GPU.
    assert mask_for("--arch=gfx1030", HSA_OVERRIDE_GFX_VERSION_3="10.3.0") == "1"
    assert mask_for("--arch=gfx1031", HSA_OVERRIDE_GFX_VERSION="nonsense") == "0"
