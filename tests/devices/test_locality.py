"""The CPUs, NUMA node and network card beside each GPU, from sysfs."""

import json

from gpuselect._devices.gpu import PCIE_PATHS, Gpu
from gpuselect._devices.locality import SysfsTopology
from tests.standin import Card
from tests.standin.sysfs import write_juwels_booster, write_polaris
from tests.support import status

TOPOLOGY = SysfsTopology()
GPU = Gpu(index=0, uuid="GPU-0", name="", pci_bus_id="00000000:1A:00.0")


def table(**environment):
    return [(gpu["cpus"], gpu["numa_nodes"], gpu["nics"]) for gpu in status(**environment)["gpus"]]


def test_polaris_as_published_and_as_saved(sysroot, driver, tmp_path):
    driver([Card() for _ in range(4)])
    write_polaris(sysroot)
    both = ["mlx5_0:1", "mlx5_1:1"]
    published = [
        ("24-31,56-63", [3], both),
        ("16-23,48-55", [2], ["mlx5_1:1"]),
        ("8-15,40-47", [1], both),
        ("0-7,32-39", [0], ["mlx5_0:1"]),
    ]
    (tmp_path / "saved.json").write_text(json.dumps(status()))
    assert table() == table(GPUSELECT_MACHINE=tmp_path / "saved.json") == published
    assert [row[1:] for row in table(GPUSELECT_MACHINE="polaris")] == [row[1:] for row in published]


def test_juwels_booster_as_published(sysroot, driver):
    driver([Card() for _ in range(4)])
    write_juwels_booster(sysroot)
    assert table() == [
        ("18-23,66-71", [3], ["mlx5_0:1"]),
        ("6-11,54-59", [1], ["mlx5_1:1"]),
        ("42-47,90-95", [7], ["mlx5_2:1"]),
        ("30-35,78-83", [5], ["mlx5_3:1"]),
    ]


def test_cards_give_way_in_order_of_nearness_as_their_ports_go_down(sysroot):
    sysroot.numa_nodes(["0", "1", "2"], lambda a, b: 32 if 2 in (a, b) else 12)
    sysroot.pci_device(0x1A, bridges=(1, 2, 3), node=0)
    places = [
        {"bridges": (1, 2, 4), "node": 0},
        {"bridges": (5,), "node": 0},
        {"host": 1, "node": 0},
        {"host": 2, "node": 1},
        {"host": 3, "node": 2},
    ]
    for number, place in enumerate(places):
        sysroot.infiniband(f"mlx5_{9 - number}", sysroot.pci_device(0x20 + number, **place))
    for number in range(9, 4, -1):
        assert TOPOLOGY.nics(GPU) == (f"mlx5_{number}:1",)
        sysroot.write(f"sys/class/infiniband/mlx5_{number}/ports/1", state="1: DOWN")
    assert TOPOLOGY.nics(GPU) == ()


def test_ties_are_in_numerical_order_and_leave_out_slower_cards(sysroot):
    sysroot.pci_device(0x1A, node=0)
    for number, rate in {10: "200 Gb/sec", 2: "200 Gb/sec", 1: "2.5 Gb/sec"}.items():
        sysroot.infiniband(f"mlx5_{number}", sysroot.pci_device(number, node=0), rate=rate)
    assert TOPOLOGY.nics(GPU) == ("mlx5_2:1", "mlx5_10:1")


def test_slingshot_cards(sysroot):
    sysroot.pci_device(0x1A, host=1, node=1)
    for number, (node, state) in enumerate([(0, "up"), (1, "down"), (1, "up")]):
        sysroot.slingshot(f"cxi{number}", sysroot.pci_device(number, host=node, node=node), state)
    assert TOPOLOGY.nics(GPU) == ("cxi2",)


def test_a_flat_virtual_machine_says_nothing(sysroot):
    sysroot.numa_nodes(["0-3", "4-7"])
    folder = sysroot.pci_device(0x1A, local_cpulist="0-7")
    for number in range(2):
        sysroot.infiniband(f"mlx5_{number}", sysroot.pci_device(number))
    assert (TOPOLOGY.numa_nodes(GPU), TOPOLOGY.nics(GPU)) == ((), ())
    sysroot.write(folder, local_cpulist="4-7")
    assert (TOPOLOGY.numa_nodes(GPU), TOPOLOGY.nics(GPU)) == ((1,), ())


def test_pcie_paths(sysroot):
    sysroot.pci_device(0x1A, bridges=(1, 2, 3), node=0)
    places = {
        "PIX": {"bridges": (1, 2, 4)},
        "PXB": {"bridges": (1, 2, 5, 6, 7)},
        "PHB": {"bridges": (8,)},
        "NODE": {"host": 1, "node": 0},
        "SYS": {"host": 2, "node": 1},
    }
    for bus, (path, place) in enumerate(places.items(), 0x20):
        other = Gpu(index=1, uuid="", name="", pci_bus_id=sysroot.pci_device(bus, **place).name)
        assert PCIE_PATHS[TOPOLOGY.pcie_distance(GPU, other)] == path
