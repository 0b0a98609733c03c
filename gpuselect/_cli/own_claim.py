"""Finding the claim that `gpuselect pause` or `gpuselect resume` is to act on."""

import os
import time

from gpuselect._claims.lookup import matching_id
from gpuselect._claims.planning import Site
from gpuselect._claims.wording import name_holder
from gpuselect._errors import UsageError
from gpuselect._records import ClaimRecord

_SECONDS_TO_PUT_BACK = 1.0


def find_own_claim(typed: str, action: str, site: Site) -> ClaimRecord:
    # If a cleaner has just taken a paused job's files, its supervisor is about to put them back.
    deadline = time.monotonic() + _SECONDS_TO_PUT_BACK * (action == "resume")
    while (found := site.find(typed)) is None or found.uid is None:
        if time.monotonic() >= deadline:
            break
        time.sleep(0.1)
    if found is None:
        raise UsageError(_why_not_found(typed, action))
    if found.uid != os.geteuid():
        raise UsageError(
            f"{found.id} belongs to {name_holder(found)}", f"only they can {action} it"
        )
    if not isinstance(found, ClaimRecord):
        raise UsageError(
            f"{found.id} is a waiting request, and has not started",
            f"to withdraw it, use `gpuselect cancel {found.id}`",
        )
    return found


def _why_not_found(typed: str, action: str) -> str:
    from gpuselect._sweeps.folder import own_folder
    from gpuselect._sweeps.selection import Index

    with own_folder() as folder:
        submissions = folder.submissions()
    if found := matching_id(typed, Index(submissions).ids):
        if any(found in each.jobs for each in submissions):
            return f"{found} is a submitted job that has no claim now; see `gpuselect jobs`"
        return f"{found} is a sweep; {action} its jobs, whose IDs `gpuselect jobs` lists"
    return f"there is no claim {typed!r}; it may have ended, see `gpuselect status`"
