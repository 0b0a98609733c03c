"""Noticing a claims folder that other containers, services, jobs or users cannot see."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.errors import Problem, UsageError
from gpuselect._base.messages import say
from gpuselect._store.folder import Folder

_CONTAINER_MARKERS = (
    "/.dockerenv",
    "/run/.containerenv",
    "/.singularity.d",
    "/run/secrets/kubernetes.io",
)
# Slurm sets one of these in a job to which it has given GPUs.
_SLURM_GPUS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
# And one of these if what it gave is only a part of a GPU.
_SLURM_SHARES = ("SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
_WARNED = "warned-private"

_checked: set[str] = set()


class Mount(NamedTuple):
    point: str
    # The part of its file system that is mounted: not "/" for a bind mount.
    root: str
    kind: str
    device: str = ""


def mount_of(path: str) -> Mount:
    return _mount_for("self", path)


def _mount_for(pid: str, path: str) -> Mount:
    path = os.path.realpath(path)
    found = Mount("", "/", "unknown")
    for mount in _mounts(pid):
        is_above = f"{path}/".startswith(mount.point.rstrip("/") + "/")
        if is_above and len(mount.point) >= len(found.point):
            found = mount
    return found


def _mounts(pid: str) -> list[Mount]:
    mounts = []
    for line in filter(None, proc.read(pid, "mountinfo").split("\n")):
        device, root, point = (field.replace("\\040", " ") for field in line.split(" ")[2:5])
        mounts.append(Mount(point, root, line.partition(" - ")[2].split()[0], device))
    return mounts


def refuse_if_private(path: str) -> None:
    """Jobs elsewhere on this machine use the same GPUs, and would not see claims in this folder."""
    mount = mount_of(path)
    if mount.point == "/" or has_own_gpus(os.environ):
        return
    remedy = (
        "have everyone use a local folder that all can see, such as /var/lib/gpuselect, through "
        "dir in the site file or GPUSELECT_DIR"
    )
    user = (proc.user_name(os.geteuid()), str(os.geteuid()))
    if "/systemd-private-" in mount.root:
        whose, remedy = "service", f"set PrivateTmp=no, or BindPaths={path}"
    elif _belongs_to_slurm_job(mount):
        whose, remedy = "Slurm job", f"ask Slurm for whole GPUs (--gpus), or {remedy}"
    elif os.path.basename(mount.point) == "tmp" and os.path.basename(mount.root) in user:
        whose = "user"
    elif _is_unknown_to_init(path, mount):
        whose = "job or login"
    else:
        return
    raise UsageError(
        f"{path} is private to this {whose}, so a claim there would keep no other job off its GPU",
        remedy,
    )


def container_notice(path: str) -> Problem | None:
    """Nothing shows whether a container's GPUs are its own, so it is told and not refused."""
    mount, marked = mount_of(path), any(map(os.path.exists, _CONTAINER_MARKERS))
    contained = "overlay" in mount_of("/").kind if proc.in_host_namespace() else True
    own_disk = mount.point == "/" and (marked or "overlay" in mount.kind)
    own_tmpfs = marked and mount.kind == "tmpfs" and mount.root == "/" and mount.point != path
    if contained and (own_disk or own_tmpfs):
        return Problem(
            f"{path} seems private to this container, so its claims exclude nobody outside",
            f"share the host's folder with -v /tmp/gpuselect:{path}",
        )
    return None


def has_own_gpus(environment: Mapping[str, str]) -> bool:
    """Whether Slurm has given this job whole GPUs, which no other job can have."""
    return any(map(environment.get, _SLURM_GPUS)) and not any(map(environment.get, _SLURM_SHARES))


def _belongs_to_slurm_job(mount: Mount) -> bool:
    """job_container/tmpfs and most plugins mount a folder that is named after the job."""
    job = os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    return job in re.findall(r"\d+", mount.root)


def _is_unknown_to_init(path: str, mount: Mount) -> bool:
    """Whether the machine's first process has our root folder, but another folder at this path."""
    if _source("/", "1") != _source("/", "self") or _source(path, "1") == _source(path, "self"):
        return False
    # A folder of the machine's may have been mounted here on purpose, from another path.
    is_new_disk = mount.device not in {each.device for each in _mounts("1")}
    return is_new_disk or (os.path.basename(mount.point) == "tmp" and mount.root != "/tmp")


def _source(path: str, pid: str) -> tuple[str, str]:
    """The device, and the path on it, to which a path leads for this process."""
    mount = _mount_for(pid, path)
    inside = os.path.realpath(path).removeprefix(mount.point)
    return mount.device, os.path.normpath(os.path.join(mount.root, inside.lstrip("/")))


def check_if_private(folder: Folder) -> None:
    if folder.path in _checked:
        return
    refuse_if_private(folder.path)
    _checked.add(folder.path)
    if notice := container_notice(folder.path):
        with contextlib.suppress(OSError):
            os.close(folder.create(_WARNED))
            say(str(notice))
