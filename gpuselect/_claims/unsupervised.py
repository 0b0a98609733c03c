"""Giving a command its time limit back after its supervisor has been killed."""

import contextlib
import os
from collections.abc import Iterable

from gpuselect._config import MACHINE_VARIABLE
from gpuselect._detaching import python_command
from gpuselect._devices.backend import Backend
from gpuselect._records import ClaimRecord
from gpuselect._store import names
from gpuselect._store.folder import Folder
from gpuselect._store.wakeup import is_abandoned

# Tells the new supervisor that it takes another's place.
RESTART = "--restart"


def needs_restart(claim: ClaimRecord) -> bool:
    """A submitted job gets its new supervisor from its dispatcher."""
    return bool(claim.time_limit and claim.time_limit.is_enforced and not claim.sweep)


def restart_command(folder: Folder, claim: ClaimRecord, backend: Backend) -> list[str]:
    claims_dir = os.path.dirname(folder.path) if backend.subfolder else folder.path
    variables = (f"GPUSELECT_DIR={claims_dir}", f"{MACHINE_VARIABLE}={backend.description or ''}")
    arguments = [claim.id, RESTART, "--backend", backend.name]
    return ["env", *variables, *python_command("gpuselect._supervisor.start", arguments)]


def restart_supervisors(folder: Folder, claims: Iterable[ClaimRecord], backend: Backend) -> None:
    """For this user's jobs whose supervisors were killed together with their deputies."""
    for claim in filter(needs_restart, claims):
        if claim.uid == os.geteuid() and is_abandoned(folder, claim.id + names.WATCH):
            from subprocess import DEVNULL, run

            with contextlib.suppress(OSError):
                command = restart_command(folder, claim, backend)
                run(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, check=False)
