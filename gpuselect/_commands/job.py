"""Claiming for a command, and becoming it."""

import errno
import fcntl
import os
import re
import shlex
import signal
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from gpuselect._base import features, proc
from gpuselect._base.config import FILE_VARIABLE, MACHINE_VARIABLE
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.messages import say
from gpuselect._base.proc import this_process
from gpuselect._base.settings import Settings
from gpuselect._claims.acquire import acquire
from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.fence import changed
from gpuselect._claims.job_processes import tag_process
from gpuselect._claims.site import Site
from gpuselect._pinning.variables import gpus_to_show, pin_variables, stale_variables
from gpuselect._scheduling.request import Request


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
    reporter: "features.reporter.Reporter | None" = None,
) -> NoReturn:
    path = find_command(command)
    environment = users_environment()
    claimant = claimant._replace(program=command[0])
    if request.preemptible:
        features.pausable_job.leave_parent_for_tmux()
        claimant = claimant._replace(process=this_process())
    if request.mps:
        # It is imported before the wait, during which an upgrade could replace it.
        _ = features.mps_server
    site = Site.of(settings, request.backend)
    supervisor = features.supervisor_start.NewSupervisor(site, reporter)
    grant = acquire(request, claimant, settings)
    tell = reporter.tell if reporter else say
    try:
        environment = changed(environment, stale_variables(grant, claimant))
        environment |= context_variables(site)
        to_server = _join_server(grant, claimant, reporter) if request.mps else {}
        environment |= pin_variables(grant, request, claimant, command, to_server)
        if claimant.is_rank:
            features.placement.leave_shared_core(grant, tell)
        if reporter or request.asks_for_placement():
            placement = features.placement.placement_of(grant, request, tell=tell)
            features.placement.bind_caller(placement, tell=tell)
            environment |= placement.variables
            if reporter:
                reporter.send_start(grant, placement.nics)
        supervisor.supervise(grant)
        tag_process(os.getpid(), grant.record)
        become(path, command, environment, grant.files.descriptors())
    finally:
        grant.files.release()


def _join_server(
    grant: Grant, claimant: Claimant, reporter: "features.reporter.Reporter | None"
) -> Mapping[str, str]:
    def tell(message: str) -> None:
        if reporter:
            reporter.tell(message)
        elif not grant.record.seat:
            # The first rank speaks for all those on its node.
            say(message)

    group = (grant.gang.record if grant.gang else grant.record).id
    return features.mps_server.join_server(grant, group, gpus_to_show(grant, claimant), tell)


# Replacing this process with the job's command, through exec.

# A job inherits the claim's files from this number on, above those that scripts redirect by hand.
FIRST_INHERITED_DESCRIPTOR = 50
# Python sets the first if there is no locale, and importing gpuselect sets the second.
_ADDED_AT_START = {"LC_CTYPE": "C.UTF-8", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
_SHELL_BUILTINS = ("cd", "source", ".", "export", "exec", "ulimit", "module", "time", "for")


class CommandError(GpuSelectError):
    """The command cannot be run."""

    def __init__(self, name: str, error: int, remedy: str | None = None) -> None:
        self._exit_status = 127 if error == errno.ENOENT else 126
        if error == errno.ENOENT:
            remedy = remedy or "check its name, its #! line and PATH"
            super().__init__(f"{name}: command not found", remedy)
        else:
            cause = f"{name}: cannot be run ({os.strerror(error)})"
            super().__init__(cause, "make it an executable file")


def find_command(command: Sequence[str], shell_form: str = "bash -c {}") -> str:
    """The path of its program. Call it before claiming, so that a typo does not cost a wait.

    `shell_form` says how to run a shell line, for a command that turns out to be one.
    """
    name = command[0]
    paths = [name] if "/" in name else [os.path.join(each, name) for each in os.get_exec_path()]
    for path in paths:
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    if any(map(os.path.exists if "/" in name else os.path.isfile, paths)):
        raise CommandError(name, errno.EACCES)
    raise CommandError(name, errno.ENOENT, _remedy_for_shell_syntax(command, shell_form))


def _remedy_for_shell_syntax(command: Sequence[str], shell_form: str) -> str | None:
    name = command[0]
    if len(command) > 1 and re.match(r"\w+=", name):
        return f"to set a variable, write `env {shlex.join(command)}` as the command"
    if name in _SHELL_BUILTINS or re.search(r"[\s|&;<>$*]", name):
        line = name if len(command) == 1 else shlex.join(command)
        return f"that needs a shell, so write `{shell_form.replace('{}', shlex.quote(line))}`"
    return None


def users_environment() -> dict[str, str]:
    """The environment as the user gave it."""
    environment, original = dict(os.environ), proc.environment(os.getpid())
    for name, value in _ADDED_AT_START.items() if original else ():
        if environment.get(name) == value:
            del environment[name]
            environment |= {name: original[name]} if name in original else {}
    return environment


def become(
    path: str, command: Sequence[str], environment: Mapping[str, str], descriptors: Iterable[int]
) -> NoReturn:
    for descriptor in descriptors:
        try:
            fcntl.fcntl(descriptor, fcntl.F_DUPFD, FIRST_INHERITED_DESCRIPTOR)
        except OSError:
            os.set_inheritable(descriptor, True)
    # Python ignores these signals, and the job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(path, list(command), environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC and _is_text(path):
            os.execve("/bin/sh", ["sh", path, *command[1:]], environment)
        raise CommandError(command[0], error.errno or errno.EACCES) from None


def _is_text(path: str) -> bool:
    """Shells run a script that has no #! line, but not a binary for another processor."""
    with open(path, "rb") as file:
        return b"\0" not in file.readline(256)
