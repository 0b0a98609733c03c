"""Copies of history, for when a reboot empties the default claims folder.

Each user's files are copied into a subfolder that is named after an empty file beside them. Once
that file is gone, so are the originals, and the copy is read in their place. So no claim is in two
places that are both read.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from gpuselect._store.folder import Folder, try_flock, wait_for_lock, write_all
from gpuselect._store.history import names_of

_COPY_NAME = re.compile(r"history-([0-9]+)-[0-9]+")
# A log that begins with the same bytes is the same log.
_BEGINNING = 256
_LOCK_PATIENCE = 0.5


def save(folder: Folder, path: str, uid: int) -> None:
    """Bring the copy of this user's files up to date."""
    if _copy_name(folder, uid) is None:
        folder.touch(_stamp_name(uid))
    if (name := _copy_name(folder, uid)) is None:
        return
    with Folder(path, create=True) as saved:
        if name not in saved:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=saved.descriptor)
                os.chmod(name, 0o755, dir_fd=saved.descriptor)
                _shrink_earlier(folder, path, uid)
    with Folder(os.path.join(path, name)) as copy:
        is_own = os.fstat(copy.descriptor).st_uid == uid
        # If another process is stopped in here, the next claim's end makes up for this one.
        if is_own and wait_for_lock(try_flock, copy.descriptor, _LOCK_PATIENCE):
            originals = names_of(folder, uid)
            for each in originals:
                _update(folder, copy, each, uid)
            for each in set(names_of(copy, uid)).difference(originals):
                copy.remove(each)


def earlier_copies(
    folder: Folder, path: str, uid: int | None = None
) -> Iterator[tuple[int, Folder]]:
    """Each copy whose originals are gone, with its user. The latest comes first."""
    for name in sorted(_list(path), reverse=True):
        match = _COPY_NAME.fullmatch(name)
        owner = int(match[1]) if match else None
        if owner is not None and uid in (None, owner):
            with contextlib.suppress(OSError), Folder(os.path.join(path, name)) as copy:
                if os.fstat(copy.descriptor).st_uid == owner and name != _copy_name(folder, owner):
                    yield owner, copy


def _list(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(path)
    return []


def _stamp_name(uid: int) -> str:
    return f"history-{uid}.stamp"


def _copy_name(folder: Folder, uid: int) -> str | None:
    stamp = folder.status(_stamp_name(uid))
    return f"history-{uid}-{stamp.st_mtime_ns}" if stamp and stamp.st_uid == uid else None


def _update(folder: Folder, copy: Folder, name: str, uid: int) -> None:
    """Add to the copy what a log has gained. Any other change has the file copied whole."""
    original, earlier = folder.status(name), copy.status(name)
    if original is None or original.st_uid != uid:
        return
    is_as_large = earlier and earlier.st_size == original.st_size
    is_current = is_as_large and earlier and earlier.st_mtime_ns == original.st_mtime_ns
    if is_current or (opened := folder.open(name)) is None:
        return
    with open(opened[0], "rb") as source, contextlib.ExitStack() as stack:
        start = copy.read(name, _BEGINNING) if name.endswith(".jsonl") else None
        is_same_log = start is not None and source.read(len(start.content)) == start.content
        if is_same_log and earlier and earlier.st_size <= original.st_size:
            source.seek(earlier.st_size)
            target = os.open(name, os.O_WRONLY | os.O_APPEND, dir_fd=copy.descriptor)
            stack.callback(os.close, target)
        else:
            source.seek(0)
            target = stack.enter_context(copy.replacing(name, uid))
        write_all(target, source.read())
        os.utime(target, ns=(original.st_atime_ns, original.st_mtime_ns))


def _shrink_earlier(folder: Folder, path: str, uid: int) -> None:
    """All earlier copies together keep as many rows as a claims folder does."""
    from gpuselect._store.history_files import KEPT_SIZE, keep_only_totals

    size = 0
    for _, copy in earlier_copies(folder, path, uid):
        if size > KEPT_SIZE:
            keep_only_totals(copy, uid)
        files = filter(None, map(copy.status, names_of(copy, uid)))
        size += sum(each.st_size for each in files)
