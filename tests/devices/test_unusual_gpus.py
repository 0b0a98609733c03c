"""MPS, MIG, superchips and integrated GPUs, through claims."""

import os
import shutil

import pytest

from tests.standin import Card
from tests.support import GIB, MIB, Job, cli, holder, mask_for, output, python, run, status, waiter

RANKS = ["gpuselect", "mpirun", "--timeout=0", "-n", 2, "--oversubscribe"]
SHOW_MASK = ["printenv", "CUDA_VISIBLE_DEVICES"]


@pytest.fixture
def mps_server(tmp_path):
    """mps_server() starts a process of that name, and returns its PID."""
    program = shutil.copy(shutil.which("sh"), tmp_path / "nvidia-cuda-mps-server")

    def start(**environment):
        job = Job(program, "-c", "echo; read _", **environment)
        job.line()
        return job.pid

    return start


def test_an_idle_mps_server_lets_claims_and_ranks_share_an_exclusive_card(driver, mps_server):
    card = driver([Card(compute_mode=3, processes=[(mps_server(), 600 * MIB)])]).cards[0]
    assert (mask_for("--idle"), status()["unclaimed"]) == (card.uuid, [])
    assert output(run(*RANKS, *SHOW_MASK)).split() == [card.uuid] * 2
    holder("--memory=30G")
    assert (mask_for("--memory=30G"), mask_for("--memory=50G")) == (card.uuid, 75)


@pytest.mark.parametrize("listed", ["twice", "only as a client", "and credited to the server"])
def test_an_mps_clients_memory_counts_once_and_as_its_own(driver, mps_server, listed):
    card = Card(compute_mode=3, processes=[(server := mps_server(), 66 * MIB)])
    machine = driver([card])
    card.mps_clients = [(holder("--memory=40G").pid, 39 * GIB)]
    if listed == "twice":
        card.processes += card.mps_clients
    elif listed == "and credited to the server":
        card.processes, card.used = [(server, 39 * GIB + 66 * MIB)], -39 * GIB
    machine.save()
    (gpu,) = status()["gpus"]
    assert [(each["pid"], each["memory"]) for each in gpu["processes"]] == card.mps_clients
    assert mask_for("--memory=39G") == card.uuid


def test_an_mps_server_with_another_pipe_is_a_stranger(driver, mps_server):
    server = mps_server(CUDA_MPS_PIPE_DIRECTORY="/its/own")
    card = driver([Card(compute_mode=3, processes=[(server, 66 * MIB)])]).cards[0]
    assert (mask_for(), mask_for(CUDA_MPS_PIPE_DIRECTORY="/its/own")) == (75, card.uuid)


def test_before_r570_one_process_gets_one_slice(driver):
    slices = [Card(total=20 * GIB) for _ in range(2)]
    driver([Card(slices=slices)], version="550.54.15")
    result = cli("run", "-g2", "--", "true")
    assert (result.returncode, "R570" in result.stderr) == (69, True)
    assert set(output(run(*RANKS, *SHOW_MASK)).split()) == {each.uuid for each in slices}


def test_from_r570_one_process_gets_slices_of_different_gpu_instances(driver):
    driver([Card(slices=[Card(gpu_instance=each) for each in (1, 1, 2)])])
    code = "from gpuselect._devices.nvidia import cuda; print(len(cuda.visible_devices()))"
    assert output(cli("run", "-g2", "--", "python", "-c", code)) == "2"
    assert mask_for("-g3") == 69


@pytest.fixture
def shared_instance(driver):
    slices = [Card(total=40 * GIB, reserved=0, gpu_instance=1) for _ in range(2)]
    return driver([Card(slices=slices)]), slices


def test_budgets_on_one_gpu_instance_fit_in_it_together(shared_instance):
    machine, slices = shared_instance
    assert run(*RANKS[:2], "--memory=30G", *RANKS[2:], "true").returncode == 69
    first = holder("--memory=30G", "--only=0:0")
    slices[0].processes = [(first.pid, 25 * GIB)]
    machine.save()
    assert [mask_for("--only=0:1", *more) for more in ([], ["--memory=11G"], ["--memory=10G"])] == [
        75,
        75,
        slices[1].uuid,
    ]
    second = waiter("--memory=30G", "--only=0:1")
    slices[0].processes = []
    machine.save()
    first.finish()
    assert second.line() == slices[1].uuid


def test_exclusive_claims_on_one_gpu_instance_count_as_equal_parts(shared_instance):
    holder()
    assert mask_for("--memory=21G") == mask_for("--min-free=21G") == 75
    assert mask_for() == shared_instance[1][1].uuid


@pytest.mark.parametrize("name", ["NVIDIA GH200 480GB", "NVIDIA GB200"])
def test_a_superchips_leftover_memory_blocks_nobody(driver, name):
    machine = driver([Card(name=name, used=70 * GIB)])
    assert mask_for("--idle") == mask_for("--memory=60G") == mask_for("--min-free=60G") == "0"
    available = python("import gpuselect; print(gpuselect.read_memory().available)")
    assert int(output(available)) == 80 * GIB - 512 * MIB
    machine.cards = [Card(name=name, used=70 * GIB, utilization=90)]
    machine.cards += [Card(name=name, processes=[(os.getpid(), 70 * GIB)]), Card(used=70 * GIB)]
    machine.save()
    assert mask_for() == 75


@pytest.mark.parametrize("kind", [{"name": "NVIDIA GB10"}, {"capability": (8, 7)}])
def test_an_integrated_gpu_is_shared_by_the_hosts_memory(driver, kind):
    driver([Card(unsupported={"memory"}, **kind)])
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert status()["gpus"][0]["memory_total"] == host
    assert (mask_for("--idle"), mask_for(f"--memory={host + GIB}B")) == ("0", 69)
    holder("--memory=64M")
    assert (mask_for("--memory=64M"), mask_for(f"--memory={host}B")) == ("0", 75)
