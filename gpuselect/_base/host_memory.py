"""The host's memory: how much more a process can take, and from which NUMA nodes."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Collection, Iterator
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


# The calling thread's NUMA memory policy. New threads and programs that it starts inherit it.
#
# libnuma is often not installed, so this makes the two system calls itself.

# set_mempolicy and get_mempolicy, by processor.
_SYSTEM_CALLS = {"x86_64": (238, 239), "aarch64": (237, 236), "ppc64le": (261, 260)}
_DEFAULT_POLICY, _PREFERRED, _PREFERRED_MANY = 0, 1, 5
_MOST_NODES = 1024
_NodeMask = ctypes.c_ulong * (_MOST_NODES // 64)


def nodes_in_force() -> frozenset[int] | None:
    """The nodes that the present policy names, or None under the default policy."""
    mode, mask = ctypes.c_int(), _NodeMask()
    _policy_call(1, ctypes.byref(mode), mask, _MOST_NODES, 0, 0)
    if mode.value == _DEFAULT_POLICY:
        return None
    return frozenset(node for node in range(_MOST_NODES) if mask[node // 64] >> node % 64 & 1)


def prefer_nodes(nodes: Collection[int]) -> None:
    """Take memory from these nodes while they have some, and from the others after that."""
    if max(nodes) >= _MOST_NODES:
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    mask = _NodeMask()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    # The kernel reads one bit fewer than it is told to.
    _policy_call(0, _PREFERRED if len(nodes) == 1 else _PREFERRED_MANY, mask, _MOST_NODES + 1)


def reset_policy() -> None:
    _policy_call(0, _DEFAULT_POLICY, 0, 0)


def _policy_call(which: int, *arguments: object) -> None:
    numbers = _SYSTEM_CALLS.get(os.uname().machine)
    if numbers is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    words = [ctypes.c_long(n) if isinstance(n, int) else n for n in (numbers[which], *arguments)]
    if ctypes.CDLL(None, use_errno=True).syscall(*words) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
