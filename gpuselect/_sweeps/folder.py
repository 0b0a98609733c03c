"""The jobs folder: one user's submissions and logs on one host, readable by that user alone."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence

from gpuselect._errors import GpuSelectError
from gpuselect._messages import say_once
from gpuselect._store.folder import replacing, write_all
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.location import JOBS_VARIABLE, UNFINISHED
from gpuselect._sweeps.submission import JOURNAL, Order, Submission, first_line

KEPT_DAYS = 30
_ID = re.compile(r"[0-9a-f]{8}")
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
                f"cannot use the jobs folder {self.path}: {error.strerror}; {remedy}"
            ) from error

    def create(self) -> None:
        # With a mode alone, the folders above the last would be as open as the umask lets them be.
        umask = os.umask(0o077)
        try:
            os.makedirs(self._unfinished, exist_ok=True)
        finally:
            os.umask(umask)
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
            path = os.path.join(self.path, ids[0])
            os.mkdir(path, 0o700)
            try:
                jobs = list(zip(ids[-len(commands) :], commands, strict=True))
                with replacing(os.path.join(path, JOURNAL)) as descriptor:
                    write_all(descriptor, first_line(order, jobs))
                    os.fsync(descriptor)
                    self._mark_unfinished(order.context, ids[0])
            except OSError:
                shutil.rmtree(path, ignore_errors=True)
                raise
        return Submission(path)

    def queue_again(self, submission: Submission, jobs: Sequence[Job]) -> None:
        # Backups and cleaners can drop a subfolder that is empty.
        self.create()
        with self.lock():
            self._mark_unfinished(submission.order.context, submission.id)
            submission.record("retry", jobs=[job.id for job in jobs])

    def submissions(self) -> list[Submission]:
        """All that can be read, oldest first."""
        try:
            self.check_owner()
        except FileNotFoundError:
            return []
        found = filter(None, map(self.open, filter(_ID.fullmatch, os.listdir(self.path))))
        return sorted(found, key=lambda submission: submission.order.submitted)

    def open(self, submission_id: str) -> Submission | None:
        """None if it was never completely written, or is damaged."""
        path = os.path.join(self.path, submission_id)
        try:
            return Submission(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            say_once(f"cannot read the jobs in {path} ({error}); remove that folder")
            return None

    def unfinished(self) -> dict[str, str]:
        """The context of each submission that may have work left, by the submission's ID."""
        try:
            names = [name.partition(".") for name in os.listdir(self._unfinished)]
        except FileNotFoundError:
            return {}
        return {each: context for context, _, each in names if _ID.fullmatch(each)}

    def mark_finished(self, context: str, submission_id: str) -> None:
        """Call under the lock, having read the journal under it."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self._unfinished, f"{context}.{submission_id}"))

    def clear_old(self) -> None:
        """Remove the submissions, logs included, whose last job ended KEPT_DAYS ago."""
        oldest = time.time() - KEPT_DAYS * 86400

        def is_old(submission_id: str) -> bool:
            path = os.path.join(self.path, submission_id)
            for each in (os.path.join(path, JOURNAL), path):
                with contextlib.suppress(FileNotFoundError):
                    return os.stat(each).st_mtime < oldest
            return False

        for each in filter(is_old, filter(_ID.fullmatch, os.listdir(self.path))):
            with self.lock():
                if is_old(each) and each not in self.unfinished():
                    shutil.rmtree(os.path.join(self.path, each), ignore_errors=True)

    def _mark_unfinished(self, context: str, submission_id: str) -> None:
        os.close(create_private(os.path.join(self._unfinished, f"{context}.{submission_id}")))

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


def create_private(path: str, flags: int = os.O_RDWR) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
