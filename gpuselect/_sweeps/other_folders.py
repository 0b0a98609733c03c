"""Finding submitted jobs outside the caller's jobs folder: other users', or another shell's."""

import contextlib
import os
import pwd
from collections.abc import Sequence

from gpuselect import _processes
from gpuselect._accounts import acting_as
from gpuselect._claims.job_processes import DISPATCHER_NAME
from gpuselect._config import FILE_VARIABLE, MACHINE_VARIABLE, VARIABLES
from gpuselect._records import ClaimRecord, Waiter
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.location import jobs_path
from gpuselect._sweeps.submission import Submission

# A dispatcher with other values of these works on other GPUs, or in another claims folder.
_SAME_CLAIMS = (VARIABLES["dir"], FILE_VARIABLE, MACHINE_VARIABLE)


def submissions_elsewhere(requests: Sequence[ClaimRecord | Waiter], user: int) -> list[Submission]:
    """The unfinished submissions of this user, and of the folders that these requests come from.

    The environment of a job, or that of its dispatcher, says where its folder is.
    """
    places = {
        (request.uid, jobs_path(environment))
        for request in requests
        if request.uid is not None and request.process and _processes.is_running(request.process)
        for each in _processes.lineage(request.process.pid)
        if _processes.owner(each.pid) == request.uid
        and (environment := _processes.environment(each.pid))
    }
    served = {(user, path) for path in folders_in_use(user)}
    if user != os.geteuid():
        # After a reboot no dispatcher runs, and their next command would start one.
        with contextlib.suppress(KeyError):
            served.add((user, jobs_path({"HOME": pwd.getpwuid(user).pw_dir})))
    ids = {request.id for request in requests}
    submissions: list[Submission] = []
    for uid, path in (places | served) - {(os.geteuid(), jobs_path(os.environ))}:
        with contextlib.suppress(OSError), acting_as(uid):
            folder = JobsFolder(path)
            folder.check_owner()
            found = list(filter(None, map(folder.open, folder.unfinished())))
            if (uid, path) in served or any(ids & each.jobs.keys() for each in found):
                submissions += found
    return submissions


def folders_in_use(uid: int) -> set[str]:
    """The jobs folders of this user's running dispatchers."""
    environments = (
        _processes.environment(pid)
        for pid in _processes.all_pids()
        if _processes.program_name(pid) == DISPATCHER_NAME and _processes.owner(pid) == uid
    )
    # Another user may have read another site file.
    names = _SAME_CLAIMS if uid == os.geteuid() else (VARIABLES["dir"],)
    return {
        jobs_path(each)
        for each in environments
        if each and all(each.get(name) == os.environ.get(name) for name in names)
    }
