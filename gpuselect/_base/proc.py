"""Processes and their accounts. Whatever cannot be read in /proc comes back empty."""

import contextlib
import ctypes
import functools
import grp
import os
import pwd
import re
import signal
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuselect._base.records import Process

_HOST_PID_NAMESPACE = "pid:[4026531836]"
# On the host, this PID is the parent of all the kernel's threads.
_KTHREADD = 2
_FORKED_WITHOUT_EXEC = 0x40
# The number is the same on every processor that has GPUs.
_SYS_PIDFD_OPEN = 434
# A process's tag is kept in its limit on file locks. Every child inherits that limit, anyone can
# read it, and Linux has not enforced it since 2.4.
TAG_LIMIT = 10
_PR_SET_CHILD_SUBREAPER = 36
_SHELL = r"(r?ba|da|a|z|k|mk|ya|tc|c|fi)?sh([-\d.].*| \(deleted\))?|busybox"


class Stat(NamedTuple):
    name: str
    # The letter that `ps` shows.
    state: str
    parent: int
    flags: int
    user_ticks: int
    system_ticks: int
    threads: int
    start: int


def read(pid: int | str, name: str) -> str:
    """One of a process's files. `pid` may be "self"."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return ""


def link(pid: int | str, name: str) -> str:
    """Where one of a process's links leads, such as "exe" or "fd/2"."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except OSError:
        return ""


def stat(pid: int | str) -> Stat | None:
    name, _, rest = read(pid, "stat").partition("(")[2].rpartition(")")
    if not (fields := rest.split()):
        return None
    return Stat(name, fields[0], *(int(fields[at]) for at in (1, 6, 11, 12, 17, 19)))


def values(pid: int, file: str, key: str) -> list[str]:
    """The words after `key` on its line of a file such as "status"."""
    return read(pid, file).partition(f"\n{key}")[2].partition("\n")[0].split()


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def all_pids() -> list[int]:
    """Without the kernel's own threads, of which a large machine has thousands."""
    pids = _numbered("/proc")
    of_kernel = {_KTHREADD, *children(_KTHREADD)} if in_host_namespace() else set()
    return [pid for pid in pids if pid not in of_kernel]


def threads(pid: int | str) -> list[int]:
    return _numbered(f"/proc/{pid}/task")


def open_files(pid: int | str) -> dict[int, str]:
    """What each of its descriptors leads to."""
    return {each: link(pid, f"fd/{each}") for each in _numbered(f"/proc/{pid}/fd")}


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
    found = stat(pid)
    # A process shows as a zombie once its main thread has ended. While it has other threads, it
    # is still running, or still freeing its GPU memory.
    if found is None or (found.state in "ZX" and found.threads <= 1):
        return None
    return Process(pid, found.start, own_space())


def this_process() -> Process:
    return find(os.getpid()) or Process(os.getpid(), 0, own_space())


def is_running(process: Process) -> bool | None:
    """None if that cannot be told from here: it is in another PID namespace, or /proc hides it."""
    if process.space != own_space():
        return None if process.space.startswith(boot_id()) else False
    if found := find(process.pid):
        return found == process
    return None if stat(process.pid) is None and _exists(process.pid) else False


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return pid > 0


def send_signal(process: Process, number: int) -> bool:
    """Signal the process, unless its PID has since gone to another. False if that failed."""
    with contextlib.suppress(OSError):
        if is_running(process):
            os.kill(process.pid, number)
            return True
    return False


def has_signal(pid: int, number: int, *masks: str) -> bool:
    """Whether any of these masks in the process's status, such as "SigCgt", has this signal."""
    found = (each for mask in masks for each in values(pid, "status", f"{mask}:"))
    return any(int(each, 16) >> (number - 1) & 1 for each in found)


def open_pidfd(pid: int) -> int:
    """A descriptor that becomes readable when the process ends. Raises OSError before Linux 5.3.

    conda's and uv's builds of Python have no os.pidfd_open, so this calls the kernel itself.
    """
    descriptor: int = libc().syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@functools.cache
def libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    """From now on, descendants whose parents end become children of this process."""
    libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def state(process: Process) -> str | None:
    """The letter that `ps` shows, if the process can be seen from here."""
    found = stat(process.pid) if process.space == own_space() else None
    return found.state if found else None


def is_stopped(process: Process) -> bool:
    return state(process) == "T"


def is_bare_fork(pid: int) -> bool:
    """Whether it has forked and never exec'd, as a subshell has."""
    found = stat(pid)
    return found is not None and bool(found.flags & _FORKED_WITHOUT_EXEC)


def is_shell(pid: int) -> bool:
    return bool(re.fullmatch(_SHELL, os.path.basename(link(pid, "exe"))))


def has_job_control(shell: int) -> bool:
    """Such a shell is interactive. It shows in that the shell ignores Ctrl-Z itself."""
    return has_signal(shell, signal.SIGTSTP, "SigIgn")


def session(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(pid)
    return None


def is_daemon(pid: int) -> bool:
    """Whether it has left its session, its folder and its output, as ssh-agent does."""
    # ssh-agent also hides its links.
    has_left = link(pid, "cwd") in ("/", "") and link(pid, "fd/1") in (os.devnull, "")
    return has_left and session(pid) == pid


def has_loaded_cuda(pid: int) -> bool:
    return "/libcuda.so" in read(pid, "maps")


def lineage(pid: int) -> Iterator[Process]:
    """The process and then its ancestors, nearest first."""
    while pid > 0 and (found := stat(pid)):
        yield Process(pid, found.start, own_space())
        pid = found.parent


def started_before(start: int, uptime: float) -> bool:
    """Whether a process with this `start` is surely older than that moment of the boot clock."""
    return (start + 1) / os.sysconf("SC_CLK_TCK") <= uptime


def descendants(pid: int) -> list[int]:
    """The process and all below it."""
    found = [pid]
    for each in found:
        found += children(each)
    return found


def children(pid: int, thread: int | None = None) -> list[int]:
    """The children of one thread, or of them all."""
    lists = (read(pid, f"task/{each}/children") for each in ([thread] if thread else threads(pid)))
    return [int(child) for text in lists for child in text.split()]


def environment(pid: int) -> dict[str, str]:
    """The variables that a process started with; none if it is another user's."""
    entries = read(pid, "environ").split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def tag(pid: int) -> int:
    """Zero if it has none."""
    limit = "".join(values(pid, "limits", "Max file locks")[:1])
    return int(limit) if limit.isdigit() else 0


def program_name(pid: int) -> str | None:
    return read(pid, "comm").strip() or None


def owner(pid: int) -> int | None:
    """The user who started it, even if its program is setuid."""
    return next(map(int, values(pid, "status", "Uid:")), None)


def lock_holder(inode: int) -> Process | None:
    """The process that has a `flock` on this file."""
    with contextlib.suppress(OSError, ValueError), open("/proc/locks") as locks:
        for line in locks:
            _, kind, _, _, pid, place = line.split()[:6]
            if kind == "FLOCK" and place.rpartition(":")[2] == str(inode):
                return find(int(pid))
    return None


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


# Other accounts: their names and groups, and acting as one of them.

# Asking a directory server takes time, and a long-lived process must still notice changes.
_SECONDS_REMEMBERED = 60


def names_of(uid: int) -> tuple[set[str], set[str]]:
    """The user's name and number, and those of the user's groups.

    The system's database decides, not a process's own groups, so that everyone agrees on them.
    """
    return _look_up(uid, time.monotonic() // _SECONDS_REMEMBERED)


@functools.lru_cache(maxsize=1024)
def _look_up(uid: int, _period: float) -> tuple[set[str], set[str]]:
    user, groups = {str(uid)}, set()
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(uid)
        user.add(account.pw_name)
        for gid in os.getgrouplist(account.pw_name, account.pw_gid):
            groups.add(str(gid))
            with contextlib.suppress(KeyError):
                groups.add(grp.getgrgid(gid).gr_name)
    return user, groups


@contextlib.contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """Root must not write where a user points it, and on NFS it cannot read their home folder."""
    if uid == os.geteuid():
        yield
        return
    groups, gid = os.getgroups(), os.getegid()
    try:
        os.setgroups([])
        os.setegid(primary_group(uid))
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def as_user(uid: int) -> dict[str, Any]:
    """The keywords with which `subprocess` runs a program as this user."""
    if uid == os.geteuid():
        return {}
    return {"user": uid, "group": primary_group(uid), "extra_groups": []}


def primary_group(uid: int) -> int:
    try:
        return pwd.getpwuid(uid).pw_gid
    except KeyError:
        return uid
