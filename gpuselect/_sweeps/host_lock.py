"""Telling a restart of this machine from another machine with the same name and home folder.

Both show as another boot ID. So a dispatcher and its jobs hold a lock in the jobs folder, which a
restart frees, and which other machines can see through the file server.
"""

import contextlib
import fcntl
import os

from gpuselect import _processes
from gpuselect._sweeps.folder import JobsFolder, create_private

# In a dispatcher, the descriptor that holds the lock.
held: list[int] = []


def hold(folder: JobsFolder, context: str) -> None:
    # On a full disk the jobs must still be watched.
    with contextlib.suppress(OSError):
        held.append(descriptor := create_private(_path(folder, context)))
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.pwrite(descriptor, _processes.boot_id().encode(), 0)


def is_held_elsewhere(folder: JobsFolder, context: str) -> bool:
    with contextlib.suppress(FileNotFoundError), open(_path(folder, context), "r+b") as file:
        if file.read() not in (b"", _processes.boot_id().encode()):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def remove(folder: JobsFolder, context: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_path(folder, context))


def _path(folder: JobsFolder, context: str) -> str:
    return os.path.join(folder.path, f"{context}.lock")
