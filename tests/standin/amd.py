"""AMD's GPUs in a stand-in /sys and /dev."""

from tests.standin.sysfs import Sysroot

GIB = 2**30
KFD = "sys/class/kfd/kfd"
_CPU_NODES = 2


class AmdMachine:
    """GPUs are numbered as they are added, which is the order of their KFD nodes."""

    def __init__(self, sysroot: Sysroot):
        self.sysroot = sysroot
        self.cards = []
        sysroot.write("dev", kfd="")
        sysroot.write(f"{KFD}/proc")
        for node in range(_CPU_NODES):
            sysroot.write(f"{KFD}/topology/nodes/{node}", gpu_id=0, properties={"simd_count": 0})

    def add_card(
        self, bus, unique_id=None, gfx=90010, vram=64 * GIB, used=0, parts=1, size=None, **pci
    ):
        """`size` is what KFD gives each part, by default its share of the VRAM."""
        files = {"mem_info_vram_total": vram, "mem_info_vram_used": used, "gpu_busy_percent": 0}
        mode = {1: "SPX", 2: "DPX"}.get(parts, "CPX")
        card = self.sysroot.pci_device(bus, current_compute_partition=mode, **files, **pci)
        for part in range(parts):
            index, minor = len(self.cards), 128 + len(self.cards)
            self.cards.append(card)
            properties = {
                "simd_count": 416 // parts,
                "simd_per_cu": 4,
                "gfx_target_version": gfx,
                "location_id": bus << 8 | part,
                "domain": 0,
                "drm_render_minor": minor,
                "unique_id": 0xA0 << 56 | bus << 40 if unique_id is None else unique_id,
            }
            self.sysroot.write(self.node(index), gpu_id=1000 + index, properties=properties)
            bank = {"heap_type": 1, "size_in_bytes": size or vram // parts}
            self.sysroot.write(f"{self.node(index)}/mem_banks/0", properties=bank)
            self.sysroot.write("dev/dri", **{f"renderD{minor}": ""})
            # Partitions after the first sit under a platform device, which has none of the files.
            platform = f"sys/devices/platform/amdgpu_xcp_{index}"
            device = self.sysroot.write(platform) if part else card
            self.sysroot.link(f"sys/class/drm/renderD{minor}/device", device)

    def node(self, index):
        return f"{KFD}/topology/nodes/{index + _CPU_NODES}"

    def link(self, a, b, count=1):
        for source, target in ((a, b), (b, a)):
            link = {"type": 11, "node_to": target + _CPU_NODES, "max_bandwidth": count * 50000}
            self.sysroot.write(f"{self.node(source)}/io_links/{target}", properties=link)

    def add_process(self, pid, index, memory):
        """A process has a vram_ file for every GPU, and a queue on the one that it uses."""
        sizes = {f"vram_{1000 + each}": memory * (each == index) for each in range(len(self.cards))}
        self.sysroot.write(f"{KFD}/proc/{pid}", **sizes)
        self.sysroot.write(f"{KFD}/proc/{pid}/queues/0", gpuid=1000 + index)
        used = int((self.cards[index] / "mem_info_vram_used").read_text())
        self.sysroot.write(self.cards[index], mem_info_vram_used=used + memory)
