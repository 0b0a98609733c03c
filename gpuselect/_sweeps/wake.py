"""Telling a dispatcher that there is news, and starting one where none is running.

A dispatcher listens on a Unix socket in the jobs folder. A caller sends the name of a new
submission, or ALL_JOURNALS, and the dispatcher closes the connection once it has read that and
acted on it. A socket that refuses the connection shows that its dispatcher has died.
"""

import contextlib
import functools
import os
import re
import select
import shutil
import socket
import sys
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module

from gpuselect._base import proc
from gpuselect._base.config import CLAIM_VARIABLE, JOBS_VARIABLE, jobs_path
from gpuselect._base.errors import GpuSelectError, Problem
from gpuselect._base.helpers import detach, reap
from gpuselect._base.messages import say_once
from gpuselect._claims.job_processes import DISPATCHER_NAME, tag_process
from gpuselect._store.folder import open_directory
from gpuselect._sweeps.context import obstacle_to_starting
from gpuselect._sweeps.folder import JobsFolder, create_private, is_held_elsewhere
from gpuselect._sweeps.journal import Submission

# A dispatcher answers within a second, unless the machine or the driver is in trouble.
_PATIENCE = 5.0
_BACKLOG = 1024
# A dispatcher uses its caller's Python and SSH agent, since the submitter's may be gone.
_CALLERS_VARIABLES = ("PYTHONHOME", "PYTHONUTF8", "SSH_AUTH_SOCK")
# systemd-run finds the user's service manager through these, which differ from login to login.
_MANAGER_VARIABLES = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
# The module of each kind of dispatcher.
_OF_THIS_MACHINE, _OF_HOSTS = "gpuselect._sweeps.dispatcher", "gpuselect._hosts.dispatcher"
# The descriptor on which a dispatcher gets its listening socket.
LISTENER = 0
ALL_JOURNALS = "*"


def revive_dispatchers() -> None:
    """Restart the caller's dispatchers that were killed. This never fails the calling command."""
    folder = JobsFolder(jobs_path(os.environ))
    try:
        with folder.explain_failures():
            folder.check_owner()
            for context in set(folder.unfinished().values()):
                if connection := _connect(folder, context):
                    connection.close()
                else:
                    wake(folder, context)
    except GpuSelectError as error:
        say_once(f"your submitted jobs could not be resumed: {error}")


def wake(
    folder: JobsFolder, context: str, may_start: bool = True, news: str = ALL_JOURNALS
) -> None:
    """Return once the dispatcher of this context has acted on what has been recorded."""
    connection, is_new = _connect(folder, context), False
    if connection is None and may_start:
        with folder.lock():
            connection = _connect(folder, context)
            if is_new := connection is None and _needs_dispatcher(folder, context):
                connection = _start(folder, context)
    if connection:
        with connection:
            with contextlib.suppress(OSError):
                connection.send(news.encode(), socket.MSG_NOSIGNAL)
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            events = poller.poll(1000 * _PATIENCE)
        # A connection that was never accepted is reset when its listener ends.
        if is_new and events and events[0][1] & select.POLLERR:
            say_once(
                f"the process that runs your submitted jobs could not start; see "
                f"{error_log(folder)}, and your next gpuselect command will try again"
            )


def ask_hosts_again(submission: Submission) -> None:
    """Release 0.3 stored a list as finished although its lost jobs might still be running."""
    if submission.in_doubt and submission.uid == os.geteuid():
        folder = JobsFolder(os.path.dirname(submission.path))
        with contextlib.suppress(OSError), folder.lock():
            folder.mark_unfinished(submission.order.context, submission.name)


def _needs_dispatcher(folder: JobsFolder, context: str) -> bool:
    """Call under the folder's lock, having found none running."""
    mine = folder.unfinished_in(context)
    if mine and is_held_elsewhere(folder, context):
        say_once(
            f"some of your jobs run on another machine that is also named {os.uname().nodename}; "
            f"to keep the two apart, give each its own {JOBS_VARIABLE}"
        )
        return False
    obstacle = None
    for submission in map(folder.open, mine):
        obstacle = obstacle_to_starting(submission) if submission and submission.queued else None
        if not obstacle:
            return True
    if obstacle:
        say_once(f"no job can start for now: {obstacle}")
    return False


def remove_socket(folder: JobsFolder, context: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(folder.path, f"{context}.socket"))


def error_log(folder: JobsFolder) -> str:
    return os.path.join(folder.path, "dispatcher.log")


@contextlib.contextmanager
def _address(folder: JobsFolder, context: str) -> Iterator[str]:
    """A socket's path may have only 107 bytes, so it is reached through the open folder."""
    with open_directory(folder.path) as descriptor:
        yield f"/proc/self/fd/{descriptor}/{context}.socket"


def _connect(folder: JobsFolder, context: str) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        # A full backlog means a dispatcher that is alive, and has been told already.
        with _address(folder, context) as address, contextlib.suppress(BlockingIOError):
            connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        connection.close()
        return None
    return connection


def _start(folder: JobsFolder, context: str) -> socket.socket | None:
    """Call under the folder's lock. Listening begins here, so that no second one is started."""
    submission = next(filter(None, map(folder.open, folder.unfinished_in(context))), None)
    environment = submission.order.environment if submission else os.environ
    module = _OF_HOSTS if submission and submission.order.hosts else _OF_THIS_MACHINE
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    remove_socket(folder, context)
    with socket.socket(socket.AF_UNIX) as listener:
        with _address(folder, context) as address:
            listener.bind(address)
        os.chmod(os.path.join(folder.path, f"{context}.socket"), 0o600)
        listener.listen(_BACKLOG)
        become = functools.partial(
            _become_dispatcher, module, folder, context, listener.fileno(), environment, search_path
        )
        # Python warns of a fork beside threads, but this one only goes on to execute a program.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            reap(detach(DISPATCHER_NAME, become, [listener.fileno()]))
        return _connect(folder, context)


def _become_dispatcher(
    module: str,
    folder: JobsFolder,
    context: str,
    listener: int,
    submitted: Mapping[str, str],
    search_path: str,
) -> None:
    """Keep nothing of a claim that the caller is in."""
    os.dup2(listener, LISTENER)
    log = create_private(error_log(folder), os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    for descriptor in (LISTENER, 1, 2):
        os.set_inheritable(descriptor, True)
    tag_process(0, None)
    environment = {
        name: value
        for name, value in submitted.items()
        if name and name != CLAIM_VARIABLE and not name.startswith("PYTHON")
    }
    for name in os.environ.keys() & {*_CALLERS_VARIABLES, *_MANAGER_VARIABLES}:
        environment[name] = os.environ[name]
    environment["PYTHONPATH"] = search_path
    environment[JOBS_VARIABLE] = os.path.dirname(folder.path)
    # A new program, so that `ps` does not show the submitted command for as long as this runs.
    arguments = [*dispatcher_prefix(), sys.executable, "-P", "-m", module, folder.path, context]
    with contextlib.suppress(OSError):
        os.execve(shutil.which(arguments[0]) or arguments[0], arguments, environment)
    # The interpreter has been removed or is not this user's to run, but it is loaded here.
    main = import_module(module).main
    os.environ.clear()
    os.environ.update(environment)
    main([folder.path, context])


# Keeping submitted jobs alive where systemd would kill them at the user's logout.
#
# They are safe under the user's own service manager, provided that it lingers after the logout.

_LINGER_FOLDER = "/var/lib/systemd/linger"
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_IN_OWN_SCOPE = ["systemd-run", "--user", "--scope", "--quiet", "--"]


def outlast_logout() -> None:
    """Make sure that jobs which are submitted now will outlast a logout, or refuse them."""
    if threat := threat_of_slurm():
        say_once(str(threat))
    is_session_killed = _is_session_killed()
    if _must_begin_to_linger(is_session_killed):
        if _output("loginctl", "--no-ask-password", "enable-linger") is None:
            raise GpuSelectError(
                "this system would kill the jobs when you log out, and `loginctl enable-linger` "
                "has failed",
                "ask an administrator to run that with your name, or stay logged in and use "
                "`gpuselect run`",
            )
        say_once(
            "this system would kill the jobs when you log out, so lingering is now on for your "
            "account; `loginctl disable-linger` turns it off"
        )
    if is_session_killed and not dispatcher_prefix():
        raise GpuSelectError(
            "this system would kill the jobs when you log out, and `systemd-run --user --scope "
            "true` has failed",
            "see what that says, or stay logged in and use `gpuselect run`",
        )


def refuse_if_killed_at_logout() -> None:
    """For jobs that another machine sends here. They must outlast the ssh session."""
    is_session_killed = _is_session_killed()
    if _must_begin_to_linger(is_session_killed) or (is_session_killed and not dispatcher_prefix()):
        raise GpuSelectError(
            "it would kill the jobs when ssh disconnects",
            "run `loginctl enable-linger` there, and see that `systemd-run --user --scope true` "
            "works",
        )


def dispatcher_prefix() -> list[str]:
    """What takes a dispatcher's command out of a session that will be killed."""
    is_needed = _is_session_killed() and _output(*_IN_OWN_SCOPE, "true") is not None
    return _IN_OWN_SCOPE if is_needed else []


def threat_of_slurm() -> Problem | None:
    if not re.search(r"/(slurm|slurmstepd\.scope)/", proc.read("self", "cgroup")):
        return None
    return Problem(
        "Slurm ends submitted jobs together with this allocation",
        "keep the allocation until they are done, with `gpuselect wait`",
    )


def _must_begin_to_linger(is_session_killed: bool) -> bool:
    is_under_manager = re.search(r"/user@\d+\.service", proc.read("self", "cgroup"))
    if not (is_session_killed or is_under_manager):
        return False
    return not os.path.exists(os.path.join(_LINGER_FOLDER, proc.user_name(os.geteuid())))


def _is_session_killed() -> bool:
    """Whether logind has KillUserProcesses set. By default it spares root."""
    is_in_session = re.search(r"/session-\w+\.scope", proc.read("self", "cgroup"))
    question = ("busctl", "get-property", *_LOGIND, "KillUserProcesses")
    return bool(is_in_session and os.geteuid()) and _output(*question) == b"b true\n"


def _output(*command: str) -> bytes | None:
    """None if it fails."""
    import subprocess

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE, check=True
        ).stdout
    return None
