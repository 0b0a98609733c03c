"""The jobs folder: one user's submissions and logs on one host, readable by that user alone."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuselect._base import proc
from gpuselect._base.config import JOBS_VARIABLE, UNFINISHED, jobs_path
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.interrupts import unstoppable
from gpuselect._base.messages import say_once
from gpuselect._store.folder import replacing, write_all
from gpuselect._sweeps.job import FORMAT_2_SUFFIX, Commands, Order, first_line, read_first_line
from gpuselect._sweeps.journal import JOURNAL, Submission

# Older submissions are read only when they are asked for, and lose their environments.
RECENT_DAYS = 30
_NAME = re.compile(rf"[0-9a-f]{{8}}({re.escape(FORMAT_2_SUFFIX)})?")
# Adding an odd step visits every 32-bit number once, and this one keeps neighbours' IDs unalike.
_ID_STEP = 0x9E3779B1


class JobsFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._unfinished = os.path.join(path, UNFINISHED)

    @contextlib.contextmanager
    def explain_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, GpuSelectError):
                raise
            remedy = f"set {JOBS_VARIABLE} to another folder"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                remedy = f"free some space, or {remedy}"
            elif error.errno == errno.EFBIG:
                remedy = "use a shell without the limit `ulimit -f`"
            raise GpuSelectError(
                f"cannot use the jobs folder {self.path}: {error.strerror}", remedy
            ) from error

    def create(self) -> None:
        _make_private_folders(self._unfinished)
        self.check_owner()
        os.chmod(self.path, 0o700)

    def check_owner(self) -> None:
        """Whoever can write the folder decides which commands are run."""
        if os.stat(self.path).st_uid != os.geteuid():
            raise OSError(errno.EPERM, "it belongs to another user")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Held to add work, to declare work finished, and to start or stop a dispatcher."""
        # Over NFS, only a regular file that is open for writing can be locked.
        descriptor = create_private(os.path.join(self.path, "lock"))
        try:
            # A process that Ctrl-Z stopped inside the lock would hang all later commands.
            with unstoppable():
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                try:
                    yield
                finally:
                    # Closing would not unlock it while a forked child still has it open.
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            os.close(descriptor)

    def add(self, order: Order, commands: Sequence[str | list[str]]) -> Submission:
        """Queue all of the commands or, if this process is killed, none."""
        with self.lock():
            # A submission of one job goes by that job's ID.
            ids = self._new_ids(len(commands) + (len(commands) > 1))
            name = ids[0] + (FORMAT_2_SUFFIX if order.format == 2 else "")
            jobs = list(zip(ids[-len(commands) :], commands, strict=True))
            with self._writing(name, order, jobs):
                self.mark_unfinished(order.context, name)
        return Submission(os.path.join(self.path, name))

    def add_as(self, job_id: str, order: Order, command: str | list[str]) -> Submission:
        """Store one job that the caller itself is about to start. No dispatcher serves it."""
        with self.lock(), self._writing(job_id, order, [(job_id, command)]):
            pass
        return Submission(os.path.join(self.path, job_id))

    def open_or_forbid(self, job_id: str) -> Submission | None:
        """After None, `add_as` fails for this ID. So a job that has not started never will."""
        with self.lock():
            os.makedirs(os.path.join(self.path, job_id), 0o700, exist_ok=True)
            return self.open(job_id)

    @contextlib.contextmanager
    def _writing(self, name: str, order: Order, jobs: Commands) -> Iterator[None]:
        """The journal appears as the block ends."""
        os.mkdir(path := os.path.join(self.path, name), 0o700)
        try:
            with replacing(os.path.join(path, JOURNAL)) as descriptor:
                write_all(descriptor, first_line(order, jobs))
                os.fsync(descriptor)
                yield
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
            raise

    def submissions(self, with_old: bool = False) -> list[Submission]:
        """All that can be read, oldest first."""
        names = set(self._names()).difference(() if with_old else self.old_journals())
        return sorted(filter(None, map(self.open, names)), key=lambda each: each.order.submitted)

    def submissions_for(self, typed_ids: Collection[str]) -> list[Submission]:
        """Those among which to look for these IDs. It reads no more of them than it must."""
        if all(map(_NAME.fullmatch, typed_ids)) and os.path.exists(self.path):
            self.check_owner()
            found = [self.open(each) or self.open(each + FORMAT_2_SUFFIX) for each in typed_ids]
            if all(found):
                return list(filter(None, found))
        recent = self.submissions()
        ids = {each for submission in recent for each in (submission.id, *submission.jobs)}
        unknown = (each.lower() for each in typed_ids if each not in ids)
        is_enough = all(any(each.startswith(typed) for each in ids) for typed in unknown)
        return recent if is_enough else self.submissions(with_old=True)

    def open(self, name: str) -> Submission | None:
        """None if it was never completely written, or is damaged."""
        path = os.path.join(self.path, name)
        try:
            return Submission(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            say_once(f"cannot read the jobs in {path} ({error}); remove that folder")
            return None

    def unfinished(self) -> dict[str, str]:
        """The context of each submission that may have work left, by the submission's name."""
        try:
            names = [name.partition(".") for name in os.listdir(self._unfinished)]
        except FileNotFoundError:
            return {}
        return {each: context for context, _, each in names if _NAME.fullmatch(each)}

    def unfinished_in(self, context: str) -> list[str]:
        return [name for name, its in self.unfinished().items() if its == context]

    def is_unfinished(self, context: str, name: str) -> bool:
        return os.path.exists(os.path.join(self._unfinished, f"{context}.{name}"))

    def mark_unfinished(self, context: str, name: str) -> None:
        """Call under the lock, before recording what gives the submission work."""
        # Backups and cleaners can drop a subfolder that is empty.
        _make_private_folders(self._unfinished)
        os.close(create_private(os.path.join(self._unfinished, f"{context}.{name}")))

    def mark_finished(self, context: str, name: str) -> None:
        """Call under the lock, having read the journal under it."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self._unfinished, f"{context}.{name}"))

    def old_journals(self) -> dict[str, os.stat_result]:
        """By name, those of the finished submissions that have not changed for RECENT_DAYS."""
        oldest, old = time.time() - RECENT_DAYS * 86400, {}
        for name in set(self._names()).difference(self.unfinished()):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(os.path.join(self.path, name, JOURNAL))
                if status.st_mtime < oldest:
                    old[name] = status
        return old

    def _names(self) -> list[str]:
        try:
            self.check_owner()
        except FileNotFoundError:
            return []
        return list(filter(_NAME.fullmatch, os.listdir(self.path)))

    def _new_ids(self, count: int) -> list[str]:
        """Random IDs would collide in a few large sweeps, so they are counted off instead."""
        descriptor = create_private(os.path.join(self.path, "last-id"))
        try:
            last = int.from_bytes(os.read(descriptor, 4) or os.urandom(4))
            numbers = [(last + _ID_STEP * step) % 2**32 for step in range(1, count + 1)]
            os.pwrite(descriptor, numbers[-1].to_bytes(4), 0)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        return [f"{number:08x}" for number in numbers]


@contextlib.contextmanager
def own_folder() -> Iterator[JobsFolder]:
    folder = JobsFolder(jobs_path(os.environ))
    with folder.explain_failures():
        yield folder


def _make_private_folders(path: str) -> None:
    """`os.makedirs` would leave the folders above the last as open as the umask lets them be."""
    if not os.path.isdir(path):
        _make_private_folders(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)


def create_private(path: str, flags: int = os.O_RDWR) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def append_to_log(log: str, output: bytes) -> int:
    """Returns the log's new size."""
    with open(create_private(log, os.O_WRONLY | os.O_APPEND), "ab") as file:
        file.write(output)
        return file.tell()


# Old submissions: deleting their environments after a while, and their logs only on request.

# The mode of an archived journal, which saves opening it again and again.
_ARCHIVED = 0o400
# When many grow old at once, each command archives only for this long.
_MOST_SECONDS = 0.5


class Cleaned(NamedTuple):
    jobs: int
    size: int
    # By ID, why each of the other submissions was left.
    left: dict[str, str]


def archive_old(folder: JobsFolder) -> int:
    """An environment may hold tokens, so it is deleted once its submission is no longer recent.

    Returns how many submissions are that old.
    """
    old, deadline = folder.old_journals(), time.monotonic() + _MOST_SECONDS
    for name, status in old.items():
        if status.st_mode & 0o777 != _ARCHIVED and time.monotonic() < deadline:
            # On a full disk the next command tries again.
            with contextlib.suppress(OSError, ValueError), folder.lock():
                submission = None if name in folder.unfinished() else folder.open(name)
                if submission and submission.is_finished():
                    _archive(submission.journal)
    return len(old)


def _archive(path: str) -> None:
    with open(path, "rb") as journal, replacing(path, _ARCHIVED) as descriptor:
        order, commands = read_first_line(journal.readline())
        order = order._replace(environment={}, is_archived=True)
        write_all(descriptor, first_line(order, commands) + journal.read())
        status = os.fstat(journal.fileno())
        os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.fsync(descriptor)


def clean(folder: JobsFolder, submissions: Iterable[Submission]) -> Cleaned:
    """Delete those of these submissions that have ended, and that no step waits for."""
    jobs, size, left = 0, 0, dict[str, str]()
    dependents = _Dependents(folder)
    for submission in submissions:
        with folder.lock(), contextlib.suppress(FileNotFoundError):
            submission.refresh()
            if reason := _why_in_use(submission, dependents):
                left[submission.id] = reason
                continue
            # Without its journal, what is left of it is no submission any more.
            size += sum(each.stat().st_size for each in os.scandir(submission.path))
            os.unlink(submission.journal)
            folder.mark_finished(submission.order.context, submission.name)
            jobs += len(submission.jobs)
        if submission.id not in left:
            shutil.rmtree(submission.path, ignore_errors=True)
    return Cleaned(jobs, size, left)


class _Dependents:
    """Finds the steps that wait for a submission. Of thousands of steps, each is opened once."""

    def __init__(self, folder: JobsFolder) -> None:
        self._folder = folder
        self._opened: set[str] = set()
        self._by_upstream: dict[str, list[Submission]] = {}

    def of(self, submission: Submission) -> Iterator[Submission]:
        """Call under the folder's lock, under which steps are submitted and queued again."""
        for name in self._folder.unfinished().keys() - self._opened:
            # Only a submission of format 2 can wait for others.
            if name.endswith(FORMAT_2_SUFFIX) and (step := self._folder.open(name)):
                self._opened.add(name)
                for upstream in step.order.upstream():
                    self._by_upstream.setdefault(upstream, []).append(step)
        for step in self._by_upstream.get(submission.name, ()):
            # It may have been deleted by now.
            with contextlib.suppress(FileNotFoundError):
                step.refresh()
                if not step.is_finished():
                    yield step


def _why_in_use(submission: Submission, dependents: _Dependents) -> str | None:
    if not submission.is_finished():
        return "it has jobs that have not ended"
    step = next(dependents.of(submission), None)
    return f"{step.id} still waits for it" if step else None


# Telling a restart of this machine from another machine with the same name and home folder.
#
# Both show as another boot ID. So a dispatcher and its jobs hold a lock in the jobs folder, which a
# restart frees, and which other machines can see through the file server.

# In a dispatcher, the descriptor that holds the lock.
host_locks: list[int] = []


def hold_host_lock(folder: JobsFolder, context: str) -> None:
    # On a full disk the jobs must still be watched.
    with contextlib.suppress(OSError):
        host_locks.append(descriptor := create_private(_host_lock_path(folder, context)))
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.pwrite(descriptor, proc.boot_id().encode(), 0)


def is_held_elsewhere(folder: JobsFolder, context: str) -> bool:
    with (
        contextlib.suppress(FileNotFoundError),
        open(_host_lock_path(folder, context), "r+b") as file,
    ):
        if file.read() not in (b"", proc.boot_id().encode()):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    return False


def remove_host_lock(folder: JobsFolder, context: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_host_lock_path(folder, context))


def _host_lock_path(folder: JobsFolder, context: str) -> str:
    return os.path.join(folder.path, f"{context}.lock")
