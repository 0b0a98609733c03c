"""Reading the kernel's files about hardware, under GPUSELECT_SYSROOT if that is set."""

import os
import re

SYSROOT_VARIABLE = "GPUSELECT_SYSROOT"


def path(relative: str) -> str:
    """Where a path such as "sys/class/cxi" or "dev/kfd" is."""
    return os.path.join(os.path.expanduser(os.environ.get(SYSROOT_VARIABLE) or "/"), relative)


def read_text(file: str) -> str:
    """The file's content without surrounding space, or "" if it cannot be read."""
    try:
        with open(file, "rb", buffering=0) as opened:
            return opened.read(65536).decode(errors="replace").strip()
    except OSError:
        return ""


def read_number(file: str) -> int | None:
    """None if the file cannot be read, or holds -1, which is how the kernel says "unknown"."""
    text = read_text(file)
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None


def read_table(file: str) -> dict[str, int]:
    """A file with a name and a number on each line."""
    pairs = re.findall(r"^(\w+):?\s+([0-9]{1,20})\b", read_text(file), re.MULTILINE)
    return {name: int(number) for name, number in pairs}


def names_in(folder: str) -> list[str]:
    """The folder's entries, with 2 before 10. Empty if it cannot be read."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))


def pci_address(pci_bus_id: str) -> str:
    """The address as the kernel writes it. NVML gives the domain eight digits, not four."""
    domain, _, rest = pci_bus_id.lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}"
