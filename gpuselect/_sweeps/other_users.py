"""Root's way to another user's submitted jobs, which it needs in order to cancel them."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from gpuselect import _processes
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.location import jobs_path
from gpuselect._sweeps.submission import Submission


def submissions_behind(requests: Sequence[ClaimRecord | Waiter]) -> list[Submission]:
    """The unfinished submissions of these requests' owners.

    The environment of a job, or that of its dispatcher, says where the owner's jobs are kept.
    """
    places = {
        (request.uid, jobs_path(environment))
        for request in requests
        if request.uid and request.process and _processes.is_running(request.process)
        for each in _processes.lineage(request.process.pid)
        if _processes.owner(each.pid) == request.uid
        and (environment := _processes.environment(each.pid))
    }
    submissions: list[Submission] = []
    for uid, path in places:
        with contextlib.suppress(OSError), acting_as(uid):
            folder = JobsFolder(path)
            folder.check_owner()
            submissions += filter(None, map(folder.open, folder.unfinished()))
    return submissions


@contextlib.contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """Root must not write where a user points it, and on NFS it cannot read their home folder."""
    if uid == os.geteuid():
        yield
        return
    groups, gid = os.getgroups(), os.getegid()
    try:
        os.setgroups([])
        os.setegid(_primary_group(uid))
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def _primary_group(uid: int) -> int:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_gid
    except KeyError:
        return uid
