"""Where a user's submitted jobs are kept. Every command loads this module, so it is tiny."""

import os
from collections.abc import Mapping

JOBS_VARIABLE = "GPUSELECT_JOBS_DIR"
# The subfolder with an empty file, CONTEXT.SUBMISSION, for each submission that has work left.
UNFINISHED = "unfinished"
# The jobs folder, inside this one, of the jobs that other machines have sent here.
FROM_OTHER_HOSTS = "from-other-hosts"


def jobs_root(environment: Mapping[str, str]) -> str:
    if chosen := environment.get(JOBS_VARIABLE):
        return os.path.abspath(os.path.expanduser(chosen))
    state = environment.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.join(environment.get("HOME") or os.path.expanduser("~"), ".local", "state")
    return os.path.join(state, "gpuselect")


def jobs_path(environment: Mapping[str, str]) -> str:
    """Hosts often share a home folder, so each has its own subfolder."""
    return os.path.join(jobs_root(environment), os.uname().nodename.replace("/", "_") or "host")


def has_unfinished_jobs() -> bool:
    path = os.path.join(jobs_path(os.environ), UNFINISHED)
    try:
        # Under `sudo`, HOME may still be another user's, whose jobs must not run as root.
        return os.stat(path).st_uid == os.geteuid() and bool(os.listdir(path))
    except OSError:
        return False
