"""A stand-in for /sys and /dev, laid out and linked as the kernel does it."""

import os
from pathlib import Path


class Sysroot:
    """A folder for GPUSELECT_SYSROOT."""

    def __init__(self, root: Path):
        self.root = root
        root.mkdir(exist_ok=True)

    def write(self, folder, **files):
        folder = self.root / folder
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            if isinstance(value, dict):
                value = "\n".join(f"{key} {number}" for key, number in value.items())
            (folder / name).write_text(f"{value}\n")
        return folder

    def link(self, name, target):
        link = self.root / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))

    def numa_nodes(self, cpulists, distance=lambda a, b: 12):
        for node, cpus in enumerate(cpulists):
            row = (10 if node == other else distance(node, other) for other in range(len(cpulists)))
            folder = f"sys/devices/system/node/node{node}"
            self.write(folder, cpulist=cpus, distance=" ".join(map(str, row)))

    def pci_device(self, bus, host=0, bridges=(), node=-1, **files):
        """Device 0 of a bus, below the host bridge and the bridges on these buses."""
        address = f"0000:{bus:02x}:00.0"
        path = [f"pci0000:{host:02x}", *(f"0000:{each:02x}:01.0" for each in bridges), address]
        folder = self.write(Path("sys/devices", *path), numa_node=node, **files)
        self.link(f"sys/bus/pci/devices/{address}", folder)
        return folder

    def infiniband(self, name, device, state="4: ACTIVE", rate="200 Gb/sec (4X HDR)"):
        self.write(device / f"infiniband/{name}/ports/1", state=state, rate=rate)
        self._class_device("infiniband", name, device)

    def slingshot(self, name, device, state="up"):
        self.write(device / f"net/hsn{name[3:]}", operstate=state)
        self._class_device("cxi", name, device)

    def _class_device(self, kind, name, device):
        self.link(device / kind / name / "device", device)
        self.link(f"sys/class/{kind}/{name}", device / kind / name)


def write_polaris(sysroot):
    """For four cards of the stand-in driver."""
    cpus = ["0-7,32-39", "8-15,40-47", "16-23,48-55", "24-31,56-63"]
    sysroot.numa_nodes(cpus)
    for index, node in enumerate([3, 2, 1, 0]):
        sysroot.pci_device(0x10 + index, host=node, node=node, local_cpulist=cpus[node])
    sysroot.infiniband("mlx5_0", sysroot.pci_device(0x20, host=0, node=0))
    sysroot.infiniband("mlx5_1", sysroot.pci_device(0x21, host=2, node=2))


def write_juwels_booster(sysroot):
    """For four cards of the stand-in driver."""
    sysroot.numa_nodes([f"{6 * n}-{6 * n + 5},{6 * n + 48}-{6 * n + 53}" for n in range(8)])
    for index, node in enumerate([3, 1, 7, 5]):
        switch = {"host": node, "node": node}
        sysroot.pci_device(0x10 + index, bridges=(1, 2, 3), **switch)
        card = sysroot.pci_device(0x20 + index, bridges=(1, 2, 4), **switch)
        sysroot.infiniband(f"mlx5_{index}", card)
