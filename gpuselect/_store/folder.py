"""The claims folder, which everyone can write: its place, its lock, and safe file access."""

import contextlib
import errno
import fcntl
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from gpuselect._base import proc
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.interrupts import uninterrupted, unstoppable
from gpuselect._base.records import Process
from gpuselect._base.settings import Settings
from gpuselect._store import names
from gpuselect._store.marks import Marked

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_DESCRIBED = "/described"
_SAVED = "/var/tmp/gpuselect-saved"
_LARGEST_RECORD = 2**20
_LOCK_PATIENCE = 10.0

# A forked child must not keep the folder locked after its parent has died.
_lock_descriptors: set[int] = set()


def _drop_inherited_locks() -> None:
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


os.register_at_fork(after_in_child=_drop_inherited_locks)


class File(NamedTuple):
    content: bytes
    uid: int
    modified: float
    is_locked: bool


class FolderLockedError(Exception):
    """Another process kept the folder's lock for longer than the caller's patience."""


def folder_path(settings: Settings, subfolder: str) -> str:
    return os.path.abspath(os.path.join(settings.dir, subfolder))


@contextlib.contextmanager
def explain_failures(path: str) -> Iterator[None]:
    try:
        yield
    except FolderLockedError:
        raise GpuSelectError(f"{path} stays locked", "run `gpuselect doctor`") from None
    except OSError as error:
        if isinstance(error, GpuSelectError):
            raise
        remedy = "make it a local directory with mode 1777, or set GPUSELECT_DIR alike for everyone"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "free some space on its disk"
        elif error.errno in (errno.EMFILE, errno.ENFILE):
            remedy = "close some files, or raise `ulimit -n`"
        raise GpuSelectError(
            f"cannot use the claims folder {path}: {error.strerror}", remedy
        ) from error


@contextlib.contextmanager
def open_directory(path: str) -> Iterator[int]:
    descriptor = os.open(path, _DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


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
            # After a reboot, what was saved is read through a new folder.
            if not (create or os.path.isdir(self.saved_path() or "")):
                raise
            _make_shared_directory(path)
            self.descriptor = os.open(path, _DIRECTORY)
        status = os.fstat(self.descriptor)
        self.identity = (status.st_dev, status.st_ino)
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

    def saved_path(self) -> str | None:
        """Where its reservations, drains and history outlast a reboot. A site's own folder does."""
        base = self.path.removesuffix(_DESCRIBED)
        return _SAVED + self.path.removeprefix(base) if base == Settings().dir else None

    def is_of_real_gpus(self) -> bool:
        return not self.path.endswith(_DESCRIBED)

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(self.descriptor))
        except FileNotFoundError:
            return False

    def make_anew(self) -> None:
        """Go on with the directory that is at its path now, after this one was deleted."""
        with Folder(self.path, create=True) as new:
            os.dup2(new.descriptor, self.descriptor, inheritable=False)
            self.identity = new.identity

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
            # After any other error the file may still be a live claim, so that error is raised.
            if error.errno in (errno.ENOENT, errno.ELOOP, errno.EACCES, errno.ENXIO, errno.EISDIR):
                return None
            raise
        status = os.fstat(descriptor)
        # A hard link is refused, since it could pass off any file of another user as their claim.
        if stat.S_IFMT(status.st_mode) == kind and status.st_nlink <= 1:
            return descriptor, status
        os.close(descriptor)
        return None

    def create(self, name: str, flags: int = os.O_RDWR) -> int:
        """A new file that only its owner can open until `publish` is called."""
        return os.open(name, flags | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.descriptor)

    def status(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(name, dir_fd=self.descriptor, follow_symlinks=False)
        except FileNotFoundError:
            return None

    def read(self, name: str, limit: int = _LARGEST_RECORD) -> File | None:
        """None if there is no such plain file, or it cannot be opened."""
        if (opened := self.open(name)) is None:
            return None
        descriptor, status = opened
        try:
            content = os.read(descriptor, min(status.st_size, limit))
            # An empty file is not tested, which could get in the way of the process making it.
            # The test takes a shared lock, so that two readers do not take each other for holders.
            is_locked = bool(content) and not try_flock(descriptor, fcntl.LOCK_SH)
            return File(content, status.st_uid, status.st_mtime, is_locked)
        finally:
            os.close(descriptor)

    def create_locked(self, name: str, content: bytes) -> int:
        """A new file that everyone can read, and the descriptor that holds its lock."""
        descriptor = self.create(name)
        try:
            if not try_lock(descriptor):
                raise OSError(errno.EAGAIN, "a new record was locked by another process")
            write_all(descriptor, content)
            publish(descriptor)
        except BaseException:
            self.remove(name)
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, 0)
            os.close(descriptor)
            raise
        return descriptor

    def touch(self, name: str, owner: int | None = None) -> None:
        """Make an empty file, unless there is one."""
        with contextlib.suppress(FileExistsError), open(self.create(name), "wb") as file:
            _hand_over(file.fileno(), owner)

    @contextlib.contextmanager
    def replacing(self, name: str, owner: int | None) -> Iterator[int]:
        """Like the function `replacing`, for a file that everyone can read."""
        with replacing(name, dir_fd=self.descriptor) as descriptor:
            _hand_over(descriptor, owner)
            yield descriptor

    def make_fifo(self, name: str, mode: int) -> int | None:
        """A new FIFO, open at both ends. None if it cannot be made."""
        descriptor = None
        with contextlib.suppress(OSError):
            self.remove(name)
            os.mkfifo(name, 0o600, dir_fd=self.descriptor)
            if opened := self.open(name, os.O_RDWR, stat.S_IFIFO):
                descriptor = opened[0]
                publish(descriptor, mode)
        return descriptor

    def rename(self, name: str, new_name: str) -> bool:
        """False if there is no such file."""
        try:
            os.rename(name, new_name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)
        except FileNotFoundError:
            return False
        return True

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self.descriptor)

    @contextlib.contextmanager
    def lock(self, patience: float = _LOCK_PATIENCE) -> Iterator[None]:
        """Lock the directory itself, which unlike a lock file no cleaner can delete.

        A process that was stopped inside the lock would stop everyone's claims, so Ctrl-Z and
        Ctrl-C take effect only after it.
        """
        with uninterrupted(), unstoppable():
            descriptor = os.open(".", _DIRECTORY, dir_fd=self.descriptor)
            _lock_descriptors.add(descriptor)
            try:
                if not wait_for_lock(try_lock, descriptor, patience):
                    raise FolderLockedError
                yield
            finally:
                _lock_descriptors.discard(descriptor)
                unlock(descriptor)
                os.close(descriptor)

    def is_locked(self) -> bool:
        with contextlib.suppress(FolderLockedError), self.lock(0):
            return False
        return True

    def lock_holder(self) -> Process | None:
        return proc.lock_holder(self.identity[1])


@contextlib.contextmanager
def replacing(path: str, mode: int = 0o600, dir_fd: int | None = None) -> Iterator[int]:
    """Gives a descriptor to write to. That file then replaces `path` in one step."""
    draft = f"{path}.{os.urandom(4).hex()}{names.DRAFT}"
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=dir_fd)
    try:
        os.fchmod(descriptor, mode)
        yield descriptor
        os.rename(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=dir_fd)
        raise
    finally:
        os.close(descriptor)


def publish(descriptor: int, mode: int = 0o644) -> None:
    """Let everyone read a file, whatever the umask. systemd-tmpfiles spares sticky files."""
    os.fchmod(descriptor, stat.S_ISVTX | mode)


def write_all(descriptor: int, content: bytes) -> None:
    # After a short write, the next one raises the cause.
    while content:
        content = content[os.write(descriptor, content) :]


def _hand_over(descriptor: int, owner: int | None) -> None:
    """Publish a new file. If root made it for another user, that user must be able to delete it."""
    if owner not in (None, os.geteuid()):
        os.fchown(descriptor, owner or 0, -1)
    publish(descriptor)


def try_lock(descriptor: int) -> bool:
    """Take the lock of a claim, a waiter or the folder. Commands that only look never do."""
    from filelock import lock_descriptor

    return lock_descriptor(descriptor, blocking=False)


def try_flock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """For a shared lock, which filelock lacks, and for history, which every supervisor writes."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(take: Callable[[int], bool], descriptor: int, patience: float) -> bool:
    """False if someone else keeps the lock for longer than `patience` seconds."""
    deadline, pause = time.monotonic() + patience, 0.0003
    while not take(descriptor):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.5, 0.03)
    return True


def unlock(descriptor: int) -> None:
    """Unlike closing the file, this also ends the lock for forked children that share it."""
    from filelock import unlock_descriptor

    with contextlib.suppress(OSError):
        unlock_descriptor(descriptor)


@contextlib.contextmanager
def _turn_in(parent: str) -> Iterator[None]:
    """A rename would replace an empty folder that another process has just made and opened."""
    with contextlib.ExitStack() as stack:
        # Anyone can lock a folder such as /tmp, so a turn that does not come is done without.
        with contextlib.suppress(OSError):
            descriptor = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            wait_for_lock(try_flock, descriptor, patience=1.0)
        yield


def _make_shared_directory(path: str) -> None:
    parent = os.path.dirname(path)
    if not os.path.exists(parent):
        _make_shared_directory(parent)
    # It is made under another name first, so that nobody ever finds it with the wrong mode.
    draft = f"{path}.{os.urandom(4).hex()}"
    os.mkdir(draft)
    try:
        os.chmod(draft, 0o1777)
        with _turn_in(parent):
            if not os.path.exists(path):
                os.rename(draft, path)
    except OSError:
        if not os.path.exists(path):
            raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(draft)
