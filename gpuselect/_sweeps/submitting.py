"""Checking what is submitted, and queueing it. The command and `gpuselect.submit` both do this."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from gpuselect._base import features, proc
from gpuselect._base.config import JOBS_VARIABLE, jobs_root, load_settings
from gpuselect._base.errors import GpuSelectError, UsageError
from gpuselect._base.messages import say
from gpuselect._base.records import Command, Process
from gpuselect._base.settings import Settings
from gpuselect._base.units import Percent
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import Match, match_request, refuse_if_hopeless
from gpuselect._claims.site import Site
from gpuselect._claims.wording import cannot_be_paused, without_mps
from gpuselect._commands.escapes import refuse_escape
from gpuselect._commands.job import context_variables, find_command, users_environment
from gpuselect._devices.backend import find_backend
from gpuselect._devices.watchdog import timeout_for_a_look
from gpuselect._scheduling.request import WORDS, Request, parse_request, whole_number, with_mps
from gpuselect._store.folder import folder_path
from gpuselect._store.privacy import refuse_if_private
from gpuselect._sweeps.context import (
    context_name,
    enclosing_scripts,
    outside_interactive_claim,
    read_inheritance,
    with_gpus_shown,
    without_launchers,
)
from gpuselect._sweeps.folder import archive_old, own_folder
from gpuselect._sweeps.job import AUTO, Dependencies, Order
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.lines import MOST_JOBS, shell_for_lines
from gpuselect._sweeps.wake import outlast_logout, wake

_MOST_RETRIES = 1000
_WORDS_WITHOUT_GPUS = ("label", "priority", "time", "backend")

# Gives a keyword as the user wrote it, for error messages.
Spell = Callable[[str], str]


def make_order(
    words: Mapping[str, Any],
    spell: Spell,
    *,
    gpus: object,
    retries: object,
    jobs: object,
    after: Dependencies,
    after_any: Dependencies,
    requeue: bool,
    mps: bool,
    machine: str | None,
    hosts: object = None,
) -> Order:
    settings, needs_gpus = load_settings(machine), whole_number(gpus) != 0
    request = read_request(gpus if needs_gpus else None, words, settings, spell)
    request = with_mps(request, mps, spell)
    if not needs_gpus:
        refuse_gpu_words({**words, "mps": mps}, spell)
    if request.pause_idle is not None:
        raise UsageError("pause_idle: a submitted job is no notebook", "use preemptible=True")
    retry_count = read_number(retries, spell("retries"), 0, _MOST_RETRIES)
    most_at_once = read_number(jobs, spell("jobs"), 1, MOST_JOBS)
    stored = storable_words(words, request)
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        raise GpuSelectError("this folder has been deleted", "cd to another one") from None

    environment, cpus = without_launchers(with_gpus_shown(users_environment()))
    if hosts is not None:
        given = {"gpus": gpus, "machine": machine, "memory": words.get("memory")}
        hosts = features.ssh.accept(hosts, stored, given, spell, directory)
        backend = find_backend(request.backend, settings.machine)
    elif needs_gpus:
        claimant = Claimant(Command, proc.this_process(), environment, may_requeue=requeue)
        match = _match_outside_prompt(request, claimant, settings)
        _refuse_if_impossible(match, settings)
        environment = dict(match.environment)
        backend = match.machine.backend
        eligible = [gpu for gpu in match.machine.gpus if gpu.uuid in match.waiter.requires.gpus]
        if request.preemptible and not requeue and (obstacle := backend.pause_obstacle(eligible)):
            say(cannot_be_paused(obstacle))
        if mps and (obstacle := backend.mps.obstacle(eligible, environment)):
            # It is said here, and not again in every job's log.
            say(without_mps(obstacle))
            mps = False
        if backend.is_real:
            # While these GPUs' driver is away, the jobs must not go to another maker's GPU.
            stored["backend"] = backend.name
    else:
        backend = find_backend(request.backend, settings.machine)
    environment |= context_variables(Site(settings, backend))
    if environment.get(JOBS_VARIABLE):
        environment[JOBS_VARIABLE] = jobs_root(environment)
    order = Order(
        submitted=time.time(),
        gpus=None if gpus is None else str(whole_number(gpus)),
        request={"backend": None, "memory": None} | stored,
        memory=request.memory if isinstance(request.memory, int) else None,
        auto_memory=is_auto(words.get("memory")),
        retries=retry_count or 0,
        most_at_once=most_at_once,
        directory=directory,
        environment=environment,
        shell=shell_for_lines(),
        inheritance=read_inheritance() | {"cpus": cpus},
        context="",
        after=after,
        after_any=after_any,
        requeue=requeue,
        hosts=cast(Sequence[str], hosts or ()),
        mps=mps,
        scripts=enclosing_scripts(),
    )
    return order._replace(context=context_name(order, backend))


def is_auto(memory: object) -> bool:
    return isinstance(memory, str) and memory.strip().lower() == AUTO


def read_request(
    gpus: object, words: Mapping[str, Any], settings: Settings, spell: Spell
) -> Request:
    if is_auto(words.get("memory")):
        words = {**words, "memory": None}
    return parse_request(gpus, words, settings, spell)


def refuse_gpu_words(words: Mapping[str, Any], spell: Spell) -> None:
    for key, value in words.items():
        is_default = value is None or value is Request._field_defaults[key]
        if not is_default and key not in _WORDS_WITHOUT_GPUS:
            raise UsageError(f"{spell(key)} has no meaning for a job without GPUs", "leave it out")


def refuse_words_of_one_host(words: Mapping[str, Any], spell: Spell) -> None:
    if is_auto(words.get("memory")):
        raise UsageError(f"{spell('memory')} auto cannot work across hosts", "give a budget")
    for key in (each for each in ("machine", "reservation") if words.get(each) is not None):
        raise UsageError(f"{spell(key)} cannot work across hosts", "leave it out")


def storable_words(words: Mapping[str, Any], request: Request) -> dict[str, Any]:
    return {key: _storable(key, value, request) for key, value in words.items()}


def _storable(key: str, value: object, request: Request) -> object:
    """The word as JSON can hold it. Python code may give a timedelta, a Gpu and the like."""
    checked = getattr(request, key)
    if value is None or (checked is None and key == "memory"):
        return None
    if isinstance(value, str):
        return value
    if key == "policy":
        raise UsageError("policy: a function cannot be submitted", f"name one: {WORDS[key].help}")
    return str(checked) if key == "arch" or isinstance(checked, Percent) else checked


def read_number(value: object, name: str, least: int, most: int) -> int | None:
    if value is None:
        return None
    number = whole_number(value)
    if number is None or not least <= number <= most:
        raise UsageError(
            f"{name} cannot be {value!r}", f"give a whole number from {least} to {most}"
        )
    return number


def nobody() -> Process:
    """For a claimant that is inside no claim but the one that its environment names."""
    return Process(0, 0, proc.own_space())


def refuse_impossible(request: Request, claimant: Claimant, settings: Settings) -> None:
    """Raise if this machine can never meet the request."""
    _refuse_if_impossible(_match(request, claimant, settings), settings)


def _match(request: Request, claimant: Claimant, settings: Settings) -> Match:
    site = Site.of(settings, request.backend)
    machine = site.backend.read(timeout_for_a_look(request.timeout))
    site.backend.close()
    with site.visit(machine) as (folder, contents):
        return match_request(request, claimant, settings, machine, folder, contents)


def _match_outside_prompt(request: Request, claimant: Claimant, settings: Settings) -> Match:
    """Jobs that are submitted from a notebook or an interactive shell have the whole machine."""
    match = _match(request, claimant, settings)
    while (claim := match.outer) and (environment := outside_interactive_claim(match)):
        claimant = claimant._replace(process=nobody(), environment=environment)
        wider = _match(request, claimant, settings)
        requires = wider.waiter.requires
        can_join = claim.budgets is not None and requires.memory is not None
        others = set(requires.gpus).difference(() if can_join else claim.gpus)
        if len(others) < requires.gpu_count:
            # Outside the claim they could only wait for it, and a notebook may be waiting for them.
            if len(match.waiter.requires.gpus) >= requires.gpu_count:
                break
            if len(requires.gpus) >= requires.gpu_count:
                say(f"these jobs need a GPU of your claim {claim.id}, so they wait until it ends")
        match = wider
    return match


def _refuse_if_impossible(match: Match, settings: Settings) -> None:
    refuse_if_hopeless(match, settings)
    if (backend := match.machine.backend).is_real:
        refuse_if_private(folder_path(settings, backend.subfolder))


def check_programs(commands: Sequence[Sequence[str]], order: Order, shell_form: str) -> None:
    for command in {each[0]: each for each in commands}.values():
        # An earlier step may be the one that builds the program, and another host may have it.
        may_come_later = order.upstream() and "/" in command[0]
        if " " in command[0] or not (may_come_later or order.hosts):
            find_command(command, shell_form)
    for command in commands:
        refuse_escape(command, order.needs_gpus)


def queue(order: Order, commands: Sequence[str | list[str]]) -> Submission:
    outlast_logout()
    with own_folder() as folder:
        folder.create()
        archive_old(folder)
        submission = folder.add(order._replace(submitted=time.time()), commands)
        try:
            wake(folder, order.context, news=submission.name)
        except OSError as error:
            say(
                f"the jobs are queued, but could not be started ({error.strerror}); "
                "your next gpuselect command will try again"
            )
        if order.upstream():
            submission.refresh()
            if (job := next(iter(submission.jobs.values()))).is_blocked:
                say(f"{submission.id} is cancelled: {job.reason}; retrying that brings it back")
    return submission
