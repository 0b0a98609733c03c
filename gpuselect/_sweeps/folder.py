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
from gpuselect._messages import say_once
from gpuselect._store.folder import replacing, write_all
from gpuselect._sweeps.location import JOBS_VARIABLE, UNFINISHED, jobs_path
from gpuselect._sweeps.order import FORMAT_2_SUFFIX, Commands, Order, first_line
from gpuselect._sweeps.submission import JOURNAL, Submission

KEPT_DAYS = 30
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
                f"cannot use the jobs folder {self.path}: {error.strerror}; {remedy}"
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

    def submissions(self) -> list[Submission]:
        """All that can be read, oldest first."""
        try:
            self.check_owner()
        except FileNotFoundError:
            return []
        found = filter(None, map(self.open, filter(_NAME.fullmatch, os.listdir(self.path))))
        return sorted(found, key=lambda submission: submission.order.submitted)

    def submissions_for(self, typed_ids: Collection[str]) -> list[Submission]:
        """Those among which to look for these IDs. Whole IDs of submissions save reading all."""
        if not all(map(_NAME.fullmatch, typed_ids)) or not os.path.isdir(self.path):
            return self.submissions()
        self.check_owner()
        found = []
        for each in typed_ids:
            if not (submission := self.open(each) or self.open(each + FORMAT_2_SUFFIX)):
                return self.submissions()
            found.append(submission)
        return found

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

    def clear_old(self, but: Collection[str] = ()) -> None:
        """Remove the submissions, logs included, whose last job ended KEPT_DAYS ago."""
        oldest = time.time() - KEPT_DAYS * 86400

        def is_old(name: str) -> bool:
            path = os.path.join(self.path, name)
            for each in (os.path.join(path, JOURNAL), path):
                with contextlib.suppress(FileNotFoundError):
                    return os.stat(each).st_mtime < oldest
            return False

        old = set(filter(is_old, filter(_NAME.fullmatch, os.listdir(self.path))))
        for name in old.difference(self.unfinished(), but):
            with self.lock():
                if is_old(name) and not self._is_in_use(name):
                    shutil.rmtree(os.path.join(self.path, name), ignore_errors=True)

    def _is_in_use(self, name: str) -> bool:
        """Whether it has work left, or a submission that has work left depends on it."""
        unfinished = self.unfinished()
        if name in unfinished or ((own := self.open(name)) and not own.is_finished()):
            return True
        steps = (self.open(each) for each in unfinished if each.endswith(FORMAT_2_SUFFIX))
        return any(step and name in step.order.upstream() for step in steps)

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
