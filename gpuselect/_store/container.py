"""Noticing a claims folder that no other container, service or Slurm job can see."""

import contextlib
import os
import re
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
    path = os.path.realpath(path)
    found = Mount("", "/", "unknown")
    for mount in _mounts("self"):
        is_above = f"{path}/".startswith(mount.point.rstrip("/") + "/")
        if is_above and len(mount.point) >= len(found.point):
            found = mount
    return found


def _mounts(pid: str) -> list[Mount]:
    mounts = []
    for line in filter(None, _processes.read(pid, "mountinfo").split("\n")):
        device, root, point = (field.replace("\\040", " ") for field in line.split(" ")[2:5])
        mounts.append(Mount(point, root, line.partition(" - ")[2].split()[0], device))
    return mounts


def private_folder_warning(path: str) -> str | None:
    """What to say if jobs elsewhere on this machine cannot see the claims in this folder."""
    mount = mount_of(path)
    if "/systemd-private-" in mount.root:
        return (
            f"{path} is private to this service, so its claims exclude nobody outside; "
            f"set PrivateTmp=no, or BindPaths={path}"
        )
    if _belongs_to_slurm_job(mount) and _slurm_jobs_share_gpus():
        return (
            f"{path} is private to this Slurm job, so its claims exclude nobody outside; "
            "ask Slurm for whole GPUs (--gpus), or set dir in the site file to a local folder "
            "that all jobs share, such as /var/lib/gpuselect"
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


def _belongs_to_slurm_job(mount: Mount) -> bool:
    job = os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    if not job:
        return False
    # job_container/tmpfs and most plugins mount a folder that is named after the job.
    if job in re.findall(r"\d+", mount.root):
        return True
    # Others mount a new tmpfs, which the machine's first process does not have.
    hosts_devices = {each.device for each in _mounts("1")} if mount.kind == "tmpfs" else set()
    return bool(hosts_devices) and mount.root == "/" and mount.device not in hosts_devices


def _slurm_jobs_share_gpus() -> bool:
    """Where Slurm gives each job GPUs of its own, a private folder does no harm."""
    return any(map(os.environ.get, _SLURM_SHARES)) or not any(map(os.environ.get, _SLURM_GPUS))


def warn_once_if_private(folder: Folder) -> None:
    if folder.path in _checked:
        return
    _checked.add(folder.path)
    if warning := private_folder_warning(folder.path):
        with contextlib.suppress(OSError):
            os.close(folder.create(_WARNED))
            say(warning)
