"""Keeping submitted jobs alive where systemd would kill them at the user's logout.

They are safe under the user's own service manager, provided that it lingers after the logout.
"""

import contextlib
import os
import re

from gpuselect import _processes
from gpuselect._errors import GpuSelectError, Problem
from gpuselect._messages import say_once

_LINGER_FOLDER = "/var/lib/systemd/linger"
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_IN_OWN_SCOPE = ["systemd-run", "--user", "--scope", "--quiet", "--"]
_PATIENCE = 5.0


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
    if not re.search(r"/(slurm|slurmstepd\.scope)/", _processes.read("self", "cgroup")):
        return None
    return Problem(
        "Slurm ends submitted jobs together with this allocation",
        "keep the allocation until they are done, with `gpuselect wait`",
    )


def _must_begin_to_linger(is_session_killed: bool) -> bool:
    return (is_session_killed or _is_under_manager()) and not _lingers()


def _lingers() -> bool:
    return os.path.exists(os.path.join(_LINGER_FOLDER, _processes.user_name(os.geteuid())))


def _is_under_manager() -> bool:
    return bool(re.search(r"/user@\d+\.service", _processes.read("self", "cgroup")))


def _is_session_killed() -> bool:
    """Whether logind has KillUserProcesses set. By default it spares root."""
    is_in_session = re.search(r"/session-\w+\.scope", _processes.read("self", "cgroup"))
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
