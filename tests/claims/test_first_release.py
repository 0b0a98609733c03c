"""The real release 0.1 and this one, in one claims folder."""

import json
import sys

import pytest

from tests import releases
from tests.samples import ROOT
from tests.support import GIB, cli, holder, mask_for, output, python_job, run, status, waiter

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """The variables under which `gpuselect` is that release."""
    path = releases.extract(releases.FIRST_RELEASE, tmp_path_factory.mktemp("release"))
    if path is None:
        pytest.skip("this checkout has no git history")
    variables = {"PYTHONPATH": path, "PYTHONSAFEPATH": 1}
    assert output(cli("--version", **variables)) == "gpuselect 0.1.0"
    assert "--priority" not in output(cli("run", "--help", **variables))
    return variables


def test_each_honours_the_others_budgets_and_reservations(one_gpu, old):
    holder("--memory=10G", "--time=1h", "--priority=3")
    output(cli("reserve", "--for=1h", "--memory=4G"))
    holder("--memory=6G", **old)
    for release in ({}, old):
        assert [mask_for(f"--memory={size}G", **release) for size in (4, 5)] == ["0", 75]
        assert [each["memory"] // GIB for each in status(**release)["claims"]] == [10, 4, 6]


def test_they_wait_in_one_queue_that_priority_cannot_knot(one_gpu, old):
    job = holder()
    waiters = [waiter(), waiter(**old), waiter("--priority=5"), waiter(**old)]
    for release in ({}, old):
        assert [each["pid"] for each in status(**release)["waiting"]] == [w.pid for w in waiters]
    for each in waiters:
        job.finish()
        assert each.line() == "0"
        job = each


def test_an_old_holder_that_asks_for_more_does_not_deadlock_with_a_new_waiter(machine, old):
    machine("pcie-server")
    owner = python_job(
        """
        import gpuselect
        with gpuselect.GpuThreadPool(1):
            input("pool\\n")
            with gpuselect.claim_best_gpu(): print("one more")
        """,
        **old,
    )
    owner.line()
    everything = waiter("-g4")
    owner.tell()
    assert (owner.line(), everything.line()) == ("one more", "0,1,2,3")


def test_claims_nest_across_releases(machine, old):
    machine("pcie-server")
    inner = f"PYTHONPATH={old['PYTHONPATH']} gpuselect run -- printenv CUDA_VISIBLE_DEVICES"
    assert output(cli("run", "--only=2", "--", "sh", "-c", inner)) == "2"
    inner = inner.replace(old["PYTHONPATH"], "")
    assert output(cli("run", "--only=3", "--", "sh", "-c", inner, **old)) == "3"


def test_no_overlap_and_no_starvation_under_random_kills(old):
    options = ["--claims=60", "--kills=8", "--at-once=8", "--first-release=0.15"]
    tally = json.loads(output(run(sys.executable, "-m", "tests.stress", *options, cwd=ROOT)))
    assert tally["served"] >= 60


def test_an_amd_card_under_opencl_is_one_gpu_to_both(old):
    """That release made up a UUID for such a card. The listing stands in for an AMD driver."""
    code = """
        import gpuselect
        device = {"opencl_id": "0:0", "uuid": None, "pci_bus_id": "00000000:43:00.0", "name": "MI",
                  "vendor_id": 0x1002, "properties": {"global_memory": 2**36}}
        listed = [{"name": "ROCm", "devices": [device]}]
        try:
            from gpuselect._devices.opencl import devices
            card = gpuselect.Gpu(index=0, uuid="GPU-a", name="MI", gfx_target="gfx90a",
                                 pci_bus_id=device["pci_bus_id"])
            devices.read = lambda _: tuple(devices.identify(listed, [card]))
        except ImportError:
            from gpuselect._devices import opencl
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


def test_an_old_request_gets_the_gpu_of_a_paused_job_until_that_has_resumed(one_gpu, old):
    job = holder()
    (claim,) = status()["claims"]
    output(cli("pause", claim["id"]))
    visitor = holder(**old)
    assert cli("resume", claim["id"], "--timeout=0").returncode == 75
    visitor.finish()
    output(cli("resume", claim["id"]))
    assert mask_for(**old) == 75
    output(job.finish())
