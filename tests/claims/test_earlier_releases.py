"""Installs of different releases never hold a GPU together."""

import json
import sys

import pytest

from tests import releases
from tests.samples import ROOT
from tests.support import GIB, cli, holder, mask_for, output, python_job, run, status

pytestmark = pytest.mark.exhaustive


def release(commit, version, folder):
    """The variables under which `gpuselect` is that release."""
    if (path := releases.extract(commit, folder)) is None:
        pytest.skip("this checkout has no git history")
    variables = {"PYTHONPATH": path, "PYTHONSAFEPATH": 1}
    assert output(cli("--version", **variables)) == f"gpuselect {version}"
    return variables


def test_this_and_the_last_honour_each_others_budgets_and_reservations(one_gpu, tmp_path):
    last = release(releases.LAST_RELEASE, "0.3.0", tmp_path / "last")
    holder("--memory=10G", "--time=1h", "--priority=3")
    output(cli("reserve", "--for=1h", "--memory=4G"))
    holder("--memory=6G", **last)
    for each in ({}, last):
        assert [mask_for(f"--memory={size}G", **each) for size in (4, 5)] == ["0", 75]
        assert [claim["memory"] // GIB for claim in status(**each)["claims"]] == [10, 4, 6]


def test_no_overlap_with_the_last_and_no_starvation_under_random_kills(tmp_path):
    release(releases.LAST_RELEASE, "0.3.0", tmp_path / "last")
    options = ["--claims=60", "--kills=8", "--at-once=8", "--last-release=0.15"]
    tally = json.loads(output(run(sys.executable, "-m", "tests.stress", *options, cwd=ROOT)))
    assert tally["served"] >= 60


def test_an_amd_card_under_opencl_is_one_gpu_to_this_and_the_first(tmp_path):
    """Release 0.1 made up a UUID for such a card. The listing stands in for an AMD driver."""
    old = release(releases.FIRST_RELEASE, "0.1.0", tmp_path / "first")
    code = """
        import gpuselect
        device = {"opencl_id": "0:0", "uuid": None, "pci_bus_id": "00000000:43:00.0", "name": "MI",
                  "vendor_id": 0x1002, "properties": {"global_memory": 2**36}}
        listed = [{"name": "ROCm", "devices": [device]}]
        from gpuselect._devices import opencl
        if gpuselect.__version__ != "0.1.0":
            card = gpuselect.Gpu(index=0, uuid="GPU-a", name="MI", gfx_target="gfx90a",
                                 pci_bus_id=device["pci_bus_id"])
            opencl.read_devices = lambda _: tuple(opencl.identify(listed, [card]))
        else:
            opencl.read = lambda: tuple(opencl.identify(listed, []))
        try:
            with gpuselect.claim_best_gpu(backend="opencl", timeout=0) as gpu:
                input(gpu.uuid[:3] + "\\n")
        except gpuselect.GpuBusyError:
            print("busy")
    """
    for first, second, prefix in (({}, old, "GPU"), (old, {}, "OCL")):
        job = python_job(code, **first)
        assert (job.line(), python_job(code, **second).line()) == (prefix, "busy")
        job.kill()
