"""Old submissions: deleting their environments after a while, and their logs only on request."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from typing import NamedTuple

from gpuselect._store.folder import replacing, write_all
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.order import first_line, read_first_line
from gpuselect._sweeps.submission import Submission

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
    for submission in submissions:
        with folder.lock(), contextlib.suppress(FileNotFoundError):
            submission.refresh()
            if reason := _why_in_use(folder, submission):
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


def _why_in_use(folder: JobsFolder, submission: Submission) -> str | None:
    if not submission.is_finished():
        return "it has jobs that have not ended"
    for step in folder.unfinished_steps():
        if submission.name in step.order.upstream() and not step.is_finished():
            return f"{step.id} still waits for it"
    return None
