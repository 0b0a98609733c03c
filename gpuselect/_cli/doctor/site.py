"""Checks of the configuration file and the claims folder."""

import os
import shlex
import stat
from collections.abc import Iterator
from pathlib import Path

from gpuselect import _processes
from gpuselect._claims import fence
from gpuselect._claims.planning import Site
from gpuselect._claims.wording import lost_record_warning
from gpuselect._cli.doctor.rules import check_limits
from gpuselect._config import config_file, load_settings, unknown_key_warnings
from gpuselect._devices.backend import Backend
from gpuselect._errors import Finding, UsageError, fault, ok, warning
from gpuselect._scheduling.request import never_offered, selects
from gpuselect._settings import Settings
from gpuselect._store.container import container_notice, mount_of, refuse_if_private
from gpuselect._store.folder import Folder, FolderLockedError, explain_failures, folder_path
from gpuselect._store.scan import lost_records, scan
from gpuselect._units import format_size

_DIR_VARIABLE = "GPUSELECT_DIR"
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "fuse.sshfs")
# A claim holds the lock for milliseconds.
_LOCK_PATIENCE = 1.0


def check_configuration() -> Iterator[Finding]:
    settings, path = load_settings(), config_file()
    exists = os.path.exists(path)
    source = path if exists else f"there is no {path}"
    threshold = format_size(settings.threshold)
    yield ok(f"{source}: policy {settings.policy}, threshold {threshold}, queue {settings.queue}")
    yield from check_limits()
    for unknown in unknown_key_warnings():
        yield warning(*unknown)
    if exists and not os.stat(path).st_mode & stat.S_IROTH:
        yield warning(f"other users cannot read {path}", f"run `chmod 644 {shlex.quote(path)}`")


def check_stale_mask(backend: Backend) -> Iterator[Finding]:
    if fence.VARIABLE not in os.environ:
        return
    with Site(load_settings(), backend).visit() as (folder, contents):
        meant = fence.without_stale_masks(os.environ, folder, contents) if folder else os.environ
    stale = sorted(fence.differences(os.environ, meant).keys() - {fence.VARIABLE})
    if stale:
        yield warning(
            f"this shell still has {', '.join(stale)} from a claim that has ended. New claims "
            "ignore that, but a program started without a claim may land on someone else's GPU",
            "start jobs with `gpuselect run`, or open a shell that did not inherit the claim",
        )


def check_exclusions(backend: Backend) -> Iterator[Finding]:
    words = never_offered(load_settings())
    gpus = backend.read().gpus if words else ()
    if unmatched := [word for word in words if not any(selects(word, gpu) for gpu in gpus)]:
        # The GPU that the administrator meant to keep out of use is being handed out.
        yield fault(
            f"exclude names {','.join(unmatched)}, which is no GPU here",
            f"in {config_file()}, give indices or UUIDs from `nvidia-smi -L`",
        )
    elif words:
        yield ok(f"never offered: GPU {','.join(words)}")


def check_folder(backend: Backend) -> Iterator[Finding]:
    try:
        settings = load_settings()
    except UsageError:
        # The configuration's own check reports that.
        settings = Settings(os.environ.get(_DIR_VARIABLE) or Settings().dir)
    path = folder_path(settings, backend.subfolder)
    if (kind := mount_of(path).kind).startswith(_NETWORK_FILE_SYSTEMS):
        yield fault(
            f"{path} is on {kind}, where locks are unreliable and other machines' claims mix in",
            f'set dir to a local folder, such as "/var/tmp/gpuselect", in {config_file()}',
        )
    if backend.is_real:
        yield from _check_privacy(path)
    with explain_failures(path):
        yield from _check_sharing(path)
        if os.path.lexists(path):
            yield _check_use(path)
            yield from _check_records(path)
        else:
            yield _check_creation(path)


def _check_privacy(path: str) -> Iterator[Finding]:
    try:
        refuse_if_private(path)
    except UsageError as error:
        yield fault(error.cause, error.remedy)
    else:
        if notice := container_notice(path):
            yield warning(*notice)


def _check_records(path: str) -> Iterator[Finding]:
    with Folder(path) as folder:
        for record in lost_records(folder, scan(folder)):
            yield warning(*lost_record_warning(record))


def _check_sharing(path: str) -> Iterator[Finding]:
    folder = Path(path).resolve()
    # A folder in GPUSELECT_DIR may be private on purpose, but the site's must work for everyone.
    report = warning if os.environ.get(_DIR_VARIABLE) else fault
    for parent in folder.parents:
        if parent.exists() and not parent.stat().st_mode & (stat.S_IXOTH | stat.S_IXGRP):
            yield report(
                f"other users cannot reach {path}, because {parent} is closed to them",
                f"use a folder that everyone can reach, such as {Settings().dir}",
            )
            return
    if not folder.is_dir():
        return
    mode = stat.S_IMODE(folder.stat().st_mode)
    remedy = f"run `chmod 1777 {shlex.quote(path)}` as its owner or root"
    if mode & stat.S_IRWXO != stat.S_IRWXO:
        by_group = mode & stat.S_IRWXG == stat.S_IRWXG
        yield (warning if by_group else report)(
            f"{path} has mode {mode:o}, so not every user can claim", remedy
        )
    elif not mode & stat.S_ISVTX:
        yield warning(f"{path} is not sticky, so users can delete each other's claims", remedy)


def _check_creation(path: str) -> Finding:
    parent = next(parent for parent in Path(path).parents if parent.exists())
    if parent.is_dir() and os.access(parent, os.W_OK | os.X_OK):
        return ok(f"{path} will be made by the first claim")
    return fault(
        f"{path} does not exist, and cannot be made in {parent}",
        f"run `install -d -m 1777 {shlex.quote(path)}` as root, or choose another folder",
    )


def _check_use(path: str) -> Finding:
    with Folder(path) as folder:
        name = f"doctor-{os.urandom(4).hex()}"
        try:
            with open(folder.create(name), "wb") as trial:
                trial.write(b"\n")
        finally:
            folder.remove(name)
        try:
            with folder.lock(_LOCK_PATIENCE):
                return ok(f"{path} can be written and locked")
        except FolderLockedError:
            return _locked(path, folder.lock_holder())


def _locked(path: str, holder: _processes.Process | None) -> Finding:
    if holder is None:
        return fault(
            f"{path} is locked by a process that cannot be seen from here, so nobody can claim",
            "find it with `lslocks` on the host, and resume or end it",
        )
    uid = _processes.owner(holder.pid)
    who = f"process {holder.pid}" + ("" if uid is None else f" of {_processes.user_name(uid)}")
    if _processes.is_stopped(holder):
        return fault(
            f"{path} is locked by {who}, which is stopped, so nobody can claim",
            f"resume it with `kill -CONT {holder.pid}`, or end it",
        )
    return fault(f"{path} is locked by {who}, so nobody can claim", "if that lasts, end it")
