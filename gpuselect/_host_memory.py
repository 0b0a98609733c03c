"""How much more host memory a process can take before the kernel kills something."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class HostRoom(NamedTuple):
    size: int
    # Whether a control group's limit is tighter than the machine's free memory.
    is_cgroup: bool = False


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    # The keys in memory.stat for the file cache, which the kernel drops to make room.
    cache: tuple[str, ...]


# Past memory.high nothing is killed, but the job would be slowed to a standstill.
_VERSION_2 = _CgroupFiles(
    ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
)
_VERSION_1 = _CgroupFiles(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def host_room(pid: int, root: Path = Path("/")) -> HostRoom:
    available = 1024 * read_table(root / "proc/meminfo").get("MemAvailable:", 0)
    return min([HostRoom(available), *(HostRoom(size, True) for size in _cgroup_rooms(pid, root))])


def _cgroup_rooms(pid: int, root: Path) -> Iterator[int]:
    """The room under each limit of the process's control group and of that group's ancestors."""
    for folder, is_version_1 in cgroups(pid, "memory", root):
        files = _VERSION_1 if is_version_1 else _VERSION_2
        if limits := [
            text for each in files.limits if (text := read_text(folder / each)).isdigit()
        ]:
            counts = read_table(folder / "memory.stat")
            cache = sum(counts.get(key, 0) for key in files.cache)
            used = int(read_text(folder / files.usage) or 0) - cache
            yield max(0, min(map(int, limits)) - used)


def cgroups(pid: int, controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folders of the process's group and its ancestors, and whether each is of version 1."""
    for line in read_text(root / f"proc/{pid}/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group, top = (
                Path(name.lstrip("/")),
                root / "sys/fs/cgroup" / (controllers and controller),
            )
            # In a container only the top may exist, and it is then the container's own group.
            yield from ((top / each, bool(controllers)) for each in (group, *group.parents))


def read_text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""


def read_table(path: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_ in map(str.split, read_text(path).splitlines())}
