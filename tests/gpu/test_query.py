"""The query, the current device and the probe on a real GPU, against PyTorch and nvidia-smi."""

import json
import subprocess

import pytest

from tests.devices.children import python

pytestmark = pytest.mark.gpu

TORCH_NAMES = {
    "name": "name",
    "global_memory": "total_memory",
    "multiprocessors": "multi_processor_count",
    "max_threads_per_multiprocessor": "max_threads_per_multi_processor",
    "registers_per_multiprocessor": "regs_per_multiprocessor",
    "warp_size": "warp_size",
    "l2_cache": "L2_cache_size",
    "integrated": "is_integrated",
    "multi_gpu_board": "is_multi_gpu_board",
}
# Older releases of PyTorch lack these.
NEWER_TORCH_NAMES = {
    "shared_memory_per_block": "shared_memory_per_block",
    "shared_memory_per_block_optin": "shared_memory_per_block_optin",
    "shared_memory_per_multiprocessor": "shared_memory_per_multiprocessor",
    "max_threads_per_block": "max_threads_per_block",
    "clock_khz": "clock_rate",
    "memory_clock_khz": "memory_clock_rate",
    "memory_bus_width": "memory_bus_width",
}


@pytest.fixture(scope="module")
def query():
    code = """
        import json
        from gpuselect._devices.nvidia import cuda
        from gpuselect._devices.backend import query_gpus
        print(json.dumps(query_gpus().as_dict()))
        assert not cuda.has_started()
    """
    answer = json.loads(python(code))
    assert answer["gpus"] and answer["note"] is None
    return answer


def test_the_query_agrees_with_pytorch(query):
    code = """
        import json, torch
        found = torch.cuda.get_device_properties(0)
        names = [name for name in dir(found) if not name.startswith("_")]
        print(json.dumps({name: getattr(found, name) for name in names}, default=str))
    """
    torch = json.loads(python(code))
    (gpu,) = [each for each in query["gpus"] if each["uuid"][4:] == torch["uuid"]]
    names = TORCH_NAMES | {ours: name for ours, name in NEWER_TORCH_NAMES.items() if name in torch}
    assert {ours: gpu[ours] for ours in names} == {ours: torch[names[ours]] for ours in names}
    assert gpu["compute_capability"] == f"{torch['major']}.{torch['minor']}"


def test_the_query_agrees_with_nvidia_smi(query):
    for gpu in query["gpus"]:
        expected = {
            "uuid": gpu["uuid"],
            "name": gpu["name"],
            "driver_version": query["driver_version"],
            "pci.bus_id": gpu["pci_bus_id"],
            "compute_cap": gpu["compute_capability"],
            "compute_mode": gpu["compute_mode"].replace("-", "_").title(),
        }
        columns = [*expected, "memory.total", "clocks.max.memory", "ecc.mode.current"]
        flags = [f"--id={gpu['index']}", f"--query-gpu={','.join(columns)}"]
        output = subprocess.check_output(["nvidia-smi", *flags, "--format=csv,noheader,nounits"])
        *texts, memory, memory_clock, ecc = output.decode().strip().split(", ")
        assert dict(zip(expected, texts, strict=True)) == expected
        assert gpu["memory_total"] / 2**20 == pytest.approx(int(memory), abs=1)
        assert gpu["memory_clock_khz"] / 1000 == pytest.approx(int(memory_clock), abs=1)
        assert gpu["ecc_enabled"] == (ecc == "Enabled")


def test_set_get_restore_and_reset():
    code = """
        from gpuselect._devices.nvidia import cuda
        from gpuselect._devices.nvidia.cuda import *
        nothing = current_context()
        print(get_device(), cuda.has_started())
        set_device(0)
        token = current_context()
        restore_context(nothing)
        print(get_device())
        restore_context(token)
        cuda.call("cuMemGetInfo")
        print(get_device())
        reset_device()
        print(get_device(), cuda.call("cuDevicePrimaryCtxGetState", 0)[1])
        set_device(0)
        cuda.call("cuMemGetInfo")
        print(get_device())
    """
    assert python(code).splitlines() == ["None False", "None", "0", "None 0", "0"]


def test_pytorch_follows_the_device_and_survives_a_restore():
    code = """
        import torch
        from gpuselect._devices.builds import runs_on
        from gpuselect._devices.nvidia.cuda import *
        last = torch.cuda.device_count() - 1
        set_device(last)
        ones = torch.ones(3, device="cuda")
        print(ones.device.index == get_device() == last)
        restore_context(None)
        print(int(ones.sum()))
        print(runs_on(torch.cuda.get_arch_list(), torch.cuda.get_device_capability(last)))
    """
    assert python(code).split() == ["True", "3", "True"]


def test_the_probe_passes_and_leaves_cuda_unstarted():
    code = """
        from gpuselect._devices.nvidia import cuda
        from gpuselect import list_gpus
        print(cuda.probe(list_gpus()[0]), cuda.has_started())
    """
    assert python(code).split() == ["None", "False"]


def test_opencl_shows_the_same_card(query):
    pytest.importorskip("pyopencl")
    code = """
        from gpuselect._devices.backend import find_backend
        from gpuselect._devices.nvidia import cuda
        from gpuselect._devices import opencl
        backend = find_backend("opencl", None)
        if any("NVIDIA" in platform["name"] for platform in opencl.cached_platforms()):
            card = backend.read().gpus[0]
            (device,) = [d for each in opencl.cached_platforms() for d in each["devices"]
                         if d["opencl_id"] == card.opencl_id]
            print(card.uuid, device["pci_bus_id"], backend.probe(card), cuda.has_started())
    """
    seen = python(code).split()
    if not seen:
        pytest.skip("NVIDIA's OpenCL platform is not installed")
    assert seen in [[gpu["uuid"], gpu["pci_bus_id"], "None", "False"] for gpu in query["gpus"]]
