"""Other processes, as /proc shows them."""

import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

_HOST_PID_NAMESPACE = "pid:[4026531836]"
_FORKED_WITHOUT_EXEC = 0x40
# The number is the same on every processor that has GPUs.
_SYS_PIDFD_OPEN = 434


class Process(NamedTuple):
    """Names one process for good: a later process with the same PID has another start time."""

    pid: int
    start: int
    # The boot and the PID namespace in which `pid` means something.
    space: str


class _Stat(NamedTuple):
    state: str
    parent: int
    flags: int
    threads: int
    start: int


def _read(pid: int, name: str) -> bytes | None:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None


def _stat(pid: int) -> _Stat | None:
    text = _read(pid, "stat")
    if not text:
        return None
    fields = text.rpartition(b")")[2].split()
    return _Stat(fields[0].decode(), *(int(fields[at]) for at in (1, 6, 17, 19)))


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


@functools.cache
def own_space() -> str:
    """Names this boot and this PID namespace. PIDs can be compared only within one such space."""
    return f"{boot_id()}/{os.readlink('/proc/self/ns/pid')}"


os.register_at_fork(after_in_child=own_space.cache_clear)


def in_host_namespace() -> bool:
    return own_space().endswith(_HOST_PID_NAMESPACE)


def find(pid: int) -> Process | None:
    """The running process with this PID."""
    stat = _stat(pid)
    # A process shows as a zombie once its main thread has ended. While it has other threads, it
    # is still running, or still freeing its GPU memory.
    if stat is None or (stat.state in "ZX" and stat.threads <= 1):
        return None
    return Process(pid, stat.start, own_space())


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def this_process() -> Process:
    return find(os.getpid()) or Process(os.getpid(), 0, own_space())


def is_running(process: Process) -> bool | None:
    """None if that cannot be told from here: it is in another PID namespace, or /proc hides it."""
    if process.space != own_space():
        return None if process.space.startswith(boot_id()) else False
    if found := find(process.pid):
        return found == process
    return None if _stat(process.pid) is None and _exists(process.pid) else False


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return pid > 0


def open_pidfd(pid: int) -> int:
    """A descriptor that becomes readable when the process ends. Raises OSError before Linux 5.3.

    conda's and uv's builds of Python have no os.pidfd_open, so this calls the kernel itself.
    """
    import ctypes

    descriptor: int = _libc().syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def is_stopped(process: Process) -> bool:
    stat = _stat(process.pid) if process.space == own_space() else None
    return stat is not None and stat.state == "T"


def is_bare_fork(pid: int) -> bool:
    """Whether it has forked and never exec'd, as a subshell has."""
    stat = _stat(pid)
    return stat is not None and bool(stat.flags & _FORKED_WITHOUT_EXEC)


def lineage(pid: int) -> Iterator[Process]:
    """The process and then its ancestors, nearest first."""
    while pid > 0 and (stat := _stat(pid)):
        yield Process(pid, stat.start, own_space())
        pid = stat.parent


def children(pid: int, thread: int | None = None) -> list[int]:
    """The children of one thread, or of them all."""
    try:
        threads = [str(thread)] if thread else os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    lists = (_read(pid, f"task/{name}/children") or b"" for name in threads)
    return [int(child) for text in lists for child in text.split()]


def environment(pid: int) -> dict[str, str]:
    """The variables that a process started with; none if it is another user's."""
    entries = os.fsdecode(_read(pid, "environ") or b"").split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def program_name(pid: int) -> str | None:
    return os.fsdecode(_read(pid, "comm") or b"").strip() or None


def owner(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


def user_name(uid: int) -> str:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
