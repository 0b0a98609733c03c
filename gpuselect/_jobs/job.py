"""Claiming for a command, and becoming it."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._config import FILE_VARIABLE, MACHINE_VARIABLE, Settings
from gpuselect._devices.backend import Backend, find_backend
from gpuselect._jobs.become import become, find_command, users_environment
from gpuselect._jobs.watcher import Watcher
from gpuselect._messages import say
from gpuselect._pinning.pin import pin_variables
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._scheduling.request import Request

if TYPE_CHECKING:
    from gpuselect._ranks.reporter import Reporter


def context_variables(grant: Grant, settings: Settings) -> dict[str, str]:
    """What a job needs to find the same machine and folder, from any directory."""
    variables = {}
    if grant.machine.description:
        variables[MACHINE_VARIABLE] = grant.machine.description
    if not os.path.isabs(settings.dir):
        variables["GPUSELECT_DIR"] = os.path.abspath(settings.dir)
    if FILE_VARIABLE in os.environ:
        variables[FILE_VARIABLE] = settings.file
    return variables


def run_job(
    request: Request,
    claimant: Claimant,
    settings: Settings,
    command: Sequence[str],
    reporter: "Reporter | None" = None,
) -> NoReturn:
    path = find_command(command[0])
    environment = users_environment()
    backend = find_backend(request.backend, settings.machine)
    watcher = start_watcher(backend, reporter)
    keeper = None
    if request.preemptible:
        from gpuselect._pausing.start import ForkedKeeper

        keeper = ForkedKeeper(backend, settings)
    grant = acquire(request, claimant, settings)
    try:
        environment |= context_variables(grant, settings)
        environment |= pin_variables(grant, request, claimant, command)
        tell = reporter.tell if reporter else say
        placement = placement_of(grant, request, tell=tell)
        bind_caller(placement, tell=tell)
        environment |= placement.variables
        if reporter:
            reporter.send_start(grant, placement)
        watcher.watch(grant)
        if keeper:
            keeper.keep_own_job(grant.record.id)
        become(path, command, environment, grant.lease.descriptors())
    finally:
        grant.lease.release()


def start_watcher(backend: Backend, reporter: "Reporter | None" = None) -> Watcher:
    # Imported once for both processes; the driver itself starts only after the fork.
    backend.prepare()
    return Watcher(reporter)
