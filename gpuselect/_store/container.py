"""Noticing a claims folder that no other container or service can see."""

import contextlib
import os
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._messages import say
from gpuselect._store.folder import Folder

_CONTAINER_MARKERS = (
    "/.dockerenv",
    "/run/.containerenv",
    "/.singularity.d",
    "/run/secrets/kubernetes.io",
)
_WARNED = "warned-private"

_checked: set[str] = set()


class Mount(NamedTuple):
    point: str
    # The part of its file system that is mounted: not "/" for a bind mount.
    root: str
    kind: str


def mount_of(path: str) -> Mount:
    path = os.path.realpath(path)
    found = Mount("", "/", "unknown")
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            root, point = (field.replace("\\040", " ") for field in line.split()[3:5])
            if f"{path}/".startswith(point.rstrip("/") + "/") and len(point) >= len(found.point):
                found = Mount(point, root, line.partition(" - ")[2].split()[0])
    return found


def private_folder_warning(path: str) -> str | None:
    """What to say if claims in this folder exclude nobody outside."""
    mount = mount_of(path)
    if "/systemd-private-" in mount.root:
        return (
            f"{path} is private to this service, so its claims exclude nobody outside; "
            f"set PrivateTmp=no, or BindPaths={path}"
        )
    marked = any(map(os.path.exists, _CONTAINER_MARKERS))
    contained = "overlay" in mount_of("/").kind if _processes.in_host_namespace() else True
    own_disk = mount.point == "/" and (marked or "overlay" in mount.kind)
    own_tmpfs = marked and mount.kind == "tmpfs" and mount.root == "/" and mount.point != path
    if contained and (own_disk or own_tmpfs):
        return (
            f"{path} seems private to this container, so its claims exclude nobody outside; "
            f"share the host's folder with -v /tmp/gpuselect:{path}"
        )
    return None


def warn_once_if_private(folder: Folder) -> None:
    if folder.path in _checked:
        return
    _checked.add(folder.path)
    if warning := private_folder_warning(folder.path):
        with contextlib.suppress(OSError):
            os.close(folder.create(_WARNED))
            say(warning)
