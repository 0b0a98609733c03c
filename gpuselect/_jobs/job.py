"""Claiming for a command, and becoming it."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.fence import changed
from gpuselect._claims.job_processes import tag_process
from gpuselect._claims.planning import Site
from gpuselect._config import FILE_VARIABLE, MACHINE_VARIABLE
from gpuselect._jobs.become import become, find_command, users_environment
from gpuselect._messages import say
from gpuselect._pinning.pin import gpus_to_show, pin_variables, stale_variables
from gpuselect._processes import this_process
from gpuselect._scheduling.request import Request
from gpuselect._settings import Settings
from gpuselect._supervisor.start import NewSupervisor

if TYPE_CHECKING:
    from gpuselect._ranks.reporter import Reporter


def context_variables(site: Site) -> dict[str, str]:
    """What a job needs to find the same machine and folder, from any directory."""
    (settings, backend), variables = site, {}
    if backend.description:
        variables[MACHINE_VARIABLE] = backend.description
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
    path = find_command(command)
    environment = users_environment()
    claimant = claimant._replace(program=command[0])
    if request.preemptible:
        from gpuselect._pausing.tmux import leave_parent_for_tmux

        leave_parent_for_tmux()
        claimant = claimant._replace(process=this_process())
    site = Site.of(settings, request.backend)
    supervisor = NewSupervisor(site, reporter)
    grant = acquire(request, claimant, settings)
    try:
        environment = changed(environment, stale_variables(grant, claimant))
        environment |= context_variables(site)
        to_server = _join_server(grant, claimant, reporter) if request.mps else {}
        environment |= pin_variables(grant, request, claimant, command, to_server)
        if reporter or request.asks_for_placement():
            environment |= _place(grant, request, reporter)
        supervisor.supervise(grant)
        tag_process(os.getpid(), grant.record)
        become(path, command, environment, grant.files.descriptors())
    finally:
        grant.files.release()


def _join_server(
    grant: Grant, claimant: Claimant, reporter: "Reporter | None"
) -> Mapping[str, str]:
    from gpuselect._supervisor.mps.joining import join_server

    def tell(message: str) -> None:
        if reporter:
            reporter.tell(message)
        elif not grant.record.seat:
            # The first rank speaks for all those on its node.
            say(message)

    group = (grant.gang.record if grant.gang else grant.record).id
    return join_server(grant, group, gpus_to_show(grant, claimant), tell)


def _place(grant: Grant, request: Request, reporter: "Reporter | None") -> Mapping[str, str]:
    from gpuselect._pinning.placement import bind_caller, placement_of

    tell = reporter.tell if reporter else say
    placement = placement_of(grant, request, tell=tell)
    bind_caller(placement, tell=tell)
    if reporter:
        reporter.send_start(grant, placement.nics)
    return placement.variables
