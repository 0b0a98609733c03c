"""The jobs folder: one user's submissions and logs on one host, readable by that user alone."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Collection, Iterator, Sequence

from gpuselect._errors import GpuSelectError
from gpuselect._interrupts import unstoppable
from gpuselect._messages import say_once
from gpuselect._store.folder import replacing, write_all
from gpuselect._sweeps.location import JOBS_VARIABLE, UNFINISHED, jobs_path
from gpuselect._sweeps.order import FORMAT_2_SUFFIX, Commands, Order, first_line
from gpuselect._sweeps.submission import JOURNAL, Submission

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
            with self._writing(
                name, order, list(zip(ids[-len(commands) :], commands, strict=True))
            ):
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
        if all(map(_NAME.fullmatch, typed_ids)) and self._names():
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

    def mark_unfinished(self, context: str, name: str) -> None:
        """Call under the lock, before recording what gives the submission work."""
        # Backups and cleaners can drop a subfolder that is empty.
        _make_private_folders(self._unfinished)
        os.close(create_private(os.path.join(self._unfinished, f"{context}.{name}")))

    def mark_finished(self, context: str, name: str) -> None:
        """Call under the lock, having read the journal under it."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self._unfinished, f"{context}.{name}"))

    def unfinished_steps(self) -> Iterator[Submission]:
        """Those that may depend on others. Only format 2 can."""
        names = (each for each in self.unfinished() if each.endswith(FORMAT_2_SUFFIX))
        return filter(None, map(self.open, names))

    def old_journals(self) -> dict[str, os.stat_result]:
        """By name, those of the finished submissions that have not changed for RECENT_DAYS."""
        oldest, unfinished, old = time.time() - RECENT_DAYS * 86400, self.unfinished(), {}
        for name in self._names():
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(os.path.join(self.path, name, JOURNAL))
                if status.st_mtime < oldest and name not in unfinished:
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
