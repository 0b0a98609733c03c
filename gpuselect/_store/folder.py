"""The claims folder, which everyone can write: its place, its lock, and safe file access."""

import contextlib
import errno
import os
import signal
import stat
import time
from collections.abc import Iterator
from typing import Self

from filelock import lock_descriptor, unlock_descriptor

from gpuselect import _processes
from gpuselect._config import Settings
from gpuselect._errors import GpuSelectError
from gpuselect._store.marks import Marked

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_STOP_SIGNALS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)

# A forked child must not keep the folder locked after its parent has died.
_DESCRIBED = "/described"
_lock_descriptors: set[int] = set()


def _drop_inherited_locks() -> None:
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


class FolderLockedError(Exception):
    """Another process kept the folder's lock for longer than the caller's patience."""


def folder_path(settings: Settings, subfolder: str) -> str:
    return os.path.abspath(os.path.join(settings.dir, subfolder))


@contextlib.contextmanager
def explain_failures(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, GpuSelectError):
            raise
        remedy = "make it a local directory with mode 1777, or set GPUSELECT_DIR alike for everyone"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "free some space on its disk"
        elif error.errno in (errno.EMFILE, errno.ENFILE):
            remedy = "close some files, or raise `ulimit -n`"
        raise GpuSelectError(
            f"cannot use the claims folder {path}: {error.strerror}; {remedy}"
        ) from error


class Folder:
    """An open claims folder. It stays the same directory, whatever happens to the path."""

    def __init__(self, path: str, create: bool = False) -> None:
        self.path = path
        for each in {path, path.removesuffix(_DESCRIBED)}:
            if os.path.islink(each) and os.lstat(each).st_uid not in (0, os.geteuid()):
                raise OSError(errno.ELOOP, "it is another user's symbolic link")
        try:
            self.descriptor = os.open(path, _DIRECTORY)
        except FileNotFoundError:
            if not create:
                raise
            _make_shared_directory(path)
            self.descriptor = os.open(path, _DIRECTORY)
        self.marked = [Marked(self.descriptor, "")]
        with contextlib.suppress(OSError):
            parent = os.open("..", _DIRECTORY, dir_fd=self.descriptor)
            self.marked.append(Marked(parent, os.path.basename(os.path.realpath(path))))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self.marked:
            os.close(self.marked.pop().descriptor)

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(self.descriptor))
        except FileNotFoundError:
            return False

    def __contains__(self, name: str) -> bool:
        return os.access(name, os.F_OK, dir_fd=self.descriptor)

    def names(self) -> list[str]:
        return os.listdir(self.descriptor)

    def open(
        self, name: str, flags: int = os.O_RDONLY, kind: int = stat.S_IFREG
    ) -> tuple[int, os.stat_result] | None:
        """Open a file of the expected kind, following no link and never blocking."""
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        try:
            descriptor = os.open(name, flags, dir_fd=self.descriptor)
        except OSError as error:
            # Any other failure says nothing about the file, which may be a live claim.
            if error.errno in (errno.ENOENT, errno.ELOOP, errno.EACCES, errno.ENXIO, errno.EISDIR):
                return None
            raise
        status = os.fstat(descriptor)
        # A second link could pass off any file of another user as their claim.
        if stat.S_IFMT(status.st_mode) == kind and status.st_nlink <= 1:
            return descriptor, status
        os.close(descriptor)
        return None

    def create(self, name: str, flags: int = os.O_RDWR) -> int:
        """A new file that only its owner can open until `publish` is called."""
        return os.open(name, flags | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.descriptor)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self.descriptor)

    @contextlib.contextmanager
    def lock(self, patience: float) -> Iterator[None]:
        """Make choosing and claiming one step. A directory's lock has no file to delete."""
        descriptor = os.open(".", _DIRECTORY, dir_fd=self.descriptor)
        _lock_descriptors.add(descriptor)
        # Ctrl-Z takes effect after the lock is given back, or it would stop the whole machine.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            deadline, pause = time.monotonic() + patience, 0.0003
            while not lock_descriptor(descriptor, blocking=False):
                if time.monotonic() > deadline:
                    raise FolderLockedError
                time.sleep(pause)
                pause = min(pause * 1.5, 0.03)
            yield
        finally:
            _lock_descriptors.discard(descriptor)
            with contextlib.suppress(OSError):
                unlock_descriptor(descriptor)
            os.close(descriptor)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def lock_holder(self) -> _processes.Process | None:
        inode = str(os.fstat(self.descriptor).st_ino)
        with contextlib.suppress(OSError, ValueError), open("/proc/locks") as locks:
            for line in locks:
                _, kind, _, _, pid, place = line.split()[:6]
                if kind == "FLOCK" and place.rpartition(":")[2] == inode:
                    return _processes.find(int(pid))
        return None


def publish(descriptor: int) -> None:
    """Let everyone read a file, whatever the umask. systemd-tmpfiles spares sticky files."""
    os.fchmod(descriptor, stat.S_ISVTX | 0o644)


def _make_shared_directory(path: str) -> None:
    parent = os.path.dirname(path)
    if not os.path.exists(parent):
        _make_shared_directory(parent)
    # Under its own name it appears with its final mode, whatever the umask or a kill does.
    draft = f"{path}.{os.urandom(4).hex()}"
    os.mkdir(draft)
    try:
        os.chmod(draft, 0o1777)
        if not os.path.exists(path):
            os.rename(draft, path)
    except OSError:
        if not os.path.exists(path):
            raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(draft)
