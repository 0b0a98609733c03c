"""--bind-cpu, --bind-memory and --bind-nic, on machines whose sysfs the tests write."""

import json
import os
import re
import sys

import pytest

from gpuselect._base import host_memory
from gpuselect._devices.backend import find_backend
from gpuselect._pinning.placement import choose_nics, nic_variables
from tests.ranks.launches import RANK, brief_rank, by_rank, open_mpi, own_cpus, tables
from tests.standin import Card
from tests.standin.sysfs import write_juwels_booster, write_polaris
from tests.support import cli, output, python, run

ALL = ["--bind-cpu", "--bind-memory", "--bind-nic"]
# Says the process's memory policy and its card.
SHOW = 'echo $(head -1 /proc/self/numa_maps | cut -d" " -f2) ${UCX_NET_DEVICES-none}'


@pytest.fixture(autouse=True)
def no_chosen_card(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)


@pytest.fixture
def two_cards(sysroot, driver):
    """Two GPUs on NUMA node 0, which every machine has, and a card on each one's switch."""
    try:
        is_free = host_memory.nodes_in_force() is None
    except OSError:
        is_free = False
    if not is_free:
        pytest.skip("this process may not choose its memory policy")
    driver([Card(cpus=own_cpus()), Card(cpus=own_cpus())])
    for index in range(2):
        sysroot.pci_device(0x10 + index, host=index, bridges=(1, 2), node=0)
        card = sysroot.pci_device(0x20 + index, host=index, bridges=(1, 3), node=0)
        sysroot.infiniband(f"mlx5_{index}", card)


def dry_run(*flags):
    if len(own_cpus()) < os.cpu_count():
        pytest.skip("the tests themselves are bound")
    lines = output(cli("bind", "--dry-run", *ALL, *flags))
    return re.findall(r"GPU (\d), sees \d, CPUs (\S+), NUMA (\d), NIC (\S+)", lines)


def test_the_table_of_polaris(sysroot, driver):
    driver([Card() for _ in range(4)])
    write_polaris(sysroot)
    # The published table has a card beside GPUs 1 and 3. The other two take one each.
    assert dry_run("--local-size=4") == [
        ("0", "24-31,56-63", "3", "mlx5_0"),
        ("1", "16-23,48-55", "2", "mlx5_1"),
        ("2", "8-15,40-47", "1", "mlx5_1"),
        ("3", "0-7,32-39", "0", "mlx5_0"),
    ]
    assert dry_run("--local-size=4", "--machine=polaris")[1] == ("1", "16-23", "2", "mlx5_1")


def test_the_table_of_juwels_booster(sysroot, driver):
    driver([Card() for _ in range(4)])
    write_juwels_booster(sysroot)
    assert dry_run("--local-size=4") == [
        ("0", "18-23,66-71", "3", "mlx5_0"),
        ("1", "6-11,54-59", "1", "mlx5_1"),
        ("2", "42-47,90-95", "7", "mlx5_2"),
        ("3", "30-35,78-83", "5", "mlx5_3"),
    ]
    for core in range(48):
        for cpu in (core, core + 48):
            folder = f"sys/devices/system/cpu/cpu{cpu}/topology"
            sysroot.write(folder, thread_siblings_list=f"{core},{core + 48}")
    halves = [cpus for _, cpus, _, _ in dry_run("--local-size=8", "--ranks-per-gpu=2")[:2]]
    assert halves == ["18-20,66-68", "21-23,69-71"]


def test_ranks_are_bound_and_the_table_and_report_say_how(ompi, two_cards, two_cpus, tmp_path):
    script = f'echo {RANK} $({SHOW}) $(env | grep -c "^NCCL")'
    result = ompi.wrap(*ALL, "--report", tmp_path / "r.json", "-n", 2, "sh", "-c", script)
    assert by_rank(output(result).splitlines()) == ["prefer:0 mlx5_0:1 0", "prefer:0 mlx5_1:1 0"]
    ranks = json.loads((tmp_path / "r.json").read_text())["ranks"]
    assert [(rank["numa_nodes"], rank["nic"]) for rank in ranks] == [
        ([0], "mlx5_0"),
        ([0], "mlx5_1"),
    ]
    assert sorted(ranks[0]["cpus"] + ranks[1]["cpus"]) == own_cpus()
    first = tables(result.stderr)["memory at the start"]
    assert [row[-2:] for row in first] == [["0", "mlx5_0"], ["0", "mlx5_1"]]


def test_each_is_off_unless_asked_for(two_cards):
    flags = [[], ["--bind-memory"], ["--bind-nic"], ["--bind-nic", "-g2"]]
    assert [output(cli("run", *each, "sh", "-c", SHOW)) for each in flags] == [
        "default none",
        "prefer:0 none",
        "default mlx5_0:1",
        "default mlx5_0:1,mlx5_1:1",
    ]


def test_what_the_user_set_stays(two_cards):
    result = cli("run", "--bind-nic", "sh", "-c", SHOW, UCX_NET_DEVICES="eth0")
    assert (output(result), "UCX_NET_DEVICES is already set" in result.stderr) == (
        "default eth0",
        True,
    )


def test_where_the_machine_does_not_say_nothing_changes_and_it_is_said_once(ompi, sysroot, driver):
    driver([Card(unsupported={"affinity"})])
    result = ompi.wrap(*ALL, "--ranks-per-gpu=2", "-n", 2, "sh", "-c", SHOW)
    assert output(result).splitlines() == [output(run("sh", "-c", SHOW))] * 2
    assert re.findall(r"(\S+) changes nothing: the machine does not say", result.stderr) == ALL


def test_a_node_and_cpus_that_are_out_of_reach_are_said(sysroot, driver):
    driver([Card(unsupported={"affinity"})])
    sysroot.pci_device(0x10, node=1000, local_cpulist="1023")
    result = brief_rank(open_mpi(0, 1), "--bind-cpu", "--bind-memory")
    assert output(result) == "0"
    assert ("may not use CPUs 1023" in result.stderr, "node 1000" in result.stderr) == (True, True)


def test_a_shell_gets_its_card_until_it_releases_and_is_told_about_memory(two_cards):
    claim = 'eval "$(gpuselect env --bind-nic --bind-memory --only $0)"'
    second = claim.replace("$0", "0")
    result = run(
        "bash", "-c", f'{claim}; {SHOW}; {second}; {SHOW}; eval "$(gpuselect release)"; {SHOW}', 1
    )
    assert output(result).splitlines() == ["default mlx5_1:1", "default mlx5_0:1", "default none"]
    assert "numactl --preferred=0" in result.stderr


def test_a_python_claim_is_placed_until_it_ends(two_cards):
    code = f"""
        import os, gpuselect
        with gpuselect.claim_best_gpu(only=1, bind_memory=True, bind_nic=True):
            os.system({SHOW!r})
        os.system({SHOW!r})
    """
    assert output(python(code)).splitlines() == ["prefer:0 mlx5_1:1", "default none"]


@pytest.mark.parametrize(
    ("pool", "cards"), [("GpuProcessPool", "mlx5_1:1"), ("GpuThreadPool", "none")]
)
def test_a_pools_workers_are_placed(two_cards, pool, cards):
    code = f"""
        import subprocess, gpuselect
        with gpuselect.{pool}(only=1, bind_memory=True, bind_nic=True) as pool:
            print(pool.submit(subprocess.getoutput, {SHOW!r}).result())
        print(subprocess.getoutput({SHOW!r}))
    """
    result = python(code)
    assert output(result).splitlines() == [f"prefer:0 {cards}", "default none"]
    assert ("all threads share one MPI" in result.stderr) == (cards == "none")


def test_after_mpi_has_started_it_is_too_late_for_a_card(ompi, two_cards):
    code = (
        "from mpi4py import MPI; import os, gpuselect; "
        "gpuselect.claim_rank_gpu(MPI.COMM_WORLD, bind_nic=True).acquire(); "
        "print('UCX_NET_DEVICES' in os.environ)"
    )
    result = run(ompi.path, "-n", 1, sys.executable, "-c", code)
    assert (output(result), "MPI has started" in result.stderr) == ("False", True)


def test_ranks_and_separate_jobs_take_turns_among_equally_near_cards(tmp_path):
    gpu = {"memory_total": "24G", "nics": ["mlx5_0:1", "mlx5_1:1"]}
    path = tmp_path / "m.json"
    path.write_text(json.dumps({"gpus": [gpu | {"uuid": f"GPU-{n}"} for n in range(4)]}))
    machine = find_backend(None, str(path)).read()

    def cards(*indices, machine=machine):
        ranks = [[machine.gpus[index]] for index in indices]
        return "".join(choose_nics(machine, ranks, n)[0][5] for n in range(len(ranks)))

    assert (cards(0, 2), cards(1, 1, 1), cards(2), cards(3)) == ("01", "101", "0", "1")
    # Card 0 is the only one near GPU 3, so GPU 0 takes the other of its two.
    assert cards(0, 3, machine=find_backend(None, "polaris").read()) == "10"


@pytest.mark.parametrize(
    ("nic", "launcher", "variables"),
    [
        ("cxi2", "PALS_RANKID", {"MPICH_OFI_NIC_POLICY": "GPU"}),
        ("cxi2", "OMPI_COMM_WORLD_RANK", {"OMPI_MCA_opal_common_ofi_accelerator_rank": "0"}),
        ("mlx5_2:1", "PMI_RANK", {"UCX_NET_DEVICES": "mlx5_2:1"}),
        (
            "mlx5_2:1",
            "MV2_COMM_WORLD_RANK",
            {"UCX_NET_DEVICES": "mlx5_2:1", "MV2_IBA_HCA": "mlx5_2"},
        ),
    ],
)
def test_each_mpi_gets_the_variables_that_it_reads(nic, launcher, variables):
    assert nic_variables([nic], {launcher: "0"}) == variables


def test_open_mpis_ranks_are_spread_over_equally_near_slingshot_cards(ompi, machine, tmp_path):
    gpu = {"memory_total": "24G", "nics": ["cxi2", "cxi3"]}
    path = tmp_path / "m.json"
    path.write_text(json.dumps({"gpus": [gpu | {"uuid": f"GPU-{n}"} for n in range(2)]}))
    machine(path)
    show = ["printenv", "OMPI_MCA_opal_common_ofi_accelerator_rank"]
    shown = output(run(ompi.path, "-n", 2, "gpuselect", "bind", "--bind-nic", "--", *show))
    assert sorted(shown.split()) == ["0", "1"]


def test_a_submitted_job_is_placed(two_cards):
    flags = ["--wait", "--only=1", "--bind-memory", "--bind-nic"]
    job_id = output(cli("submit", *flags, "--", "sh", "-c", SHOW))
    assert output(cli("logs", job_id)).splitlines()[-1] == "prefer:0 mlx5_1:1"
