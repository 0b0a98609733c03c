"""Attaching a supervisor to a running claim by its ID, as when its own has been killed."""

import contextlib
import os
from collections.abc import Iterable
from typing import Literal

from gpuselect._base import features
from gpuselect._base.config import MACHINE_VARIABLE
from gpuselect._base.helpers import python_command
from gpuselect._base.records import ClaimRecord
from gpuselect._devices.backend import Backend
from gpuselect._store import names
from gpuselect._store.folder import Folder

# What it is attached for.
Purpose = Literal["limits", "pausing", "paused by hand", "replacing"]
# For these, Python code attaches one to its own claim, and lends it its stderr.
OWN_PURPOSES = ("limits", "pausing")


def attach_command(
    folder: Folder, claim: ClaimRecord, backend: Backend, purpose: Purpose
) -> list[str]:
    """The command ends as soon as the supervisor has its claim."""
    claims_dir = os.path.dirname(folder.path) if backend.subfolder else folder.path
    variables = (f"GPUSELECT_DIR={claims_dir}", f"{MACHINE_VARIABLE}={backend.description or ''}")
    arguments = [claim.id, purpose, backend.name]
    return ["/usr/bin/env", *variables, *python_command("gpuselect._supervisor.start", arguments)]


def attach(folder: Folder, claim: ClaimRecord, backend: Backend, purpose: Purpose) -> None:
    from subprocess import DEVNULL, run

    command = attach_command(folder, claim, backend, purpose)
    stderr = None if purpose in OWN_PURPOSES else DEVNULL
    with contextlib.suppress(OSError):
        run(
            command,
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=stderr,
            start_new_session=True,
            check=False,
        )


def needs_restart(claim: ClaimRecord) -> bool:
    """A submitted job gets its new supervisor from its dispatcher."""
    return bool(claim.time_limit and claim.time_limit.is_enforced and not claim.is_submitted)


def restart_supervisors(folder: Folder, claims: Iterable[ClaimRecord], backend: Backend) -> None:
    """For this user's jobs whose supervisors were killed together with their deputies."""
    for claim in filter(needs_restart, claims):
        if claim.uid == os.geteuid() and features.waiters.is_abandoned(
            folder, claim.id + names.WATCH
        ):
            attach(folder, claim, backend, "replacing")
