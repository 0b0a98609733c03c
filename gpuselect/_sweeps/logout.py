"""Whether the system will kill this user's processes, submitted jobs included, at logout."""

import contextlib
import os
import re
from typing import NamedTuple

from gpuselect import _processes

_LINGER_FOLDER = "/var/lib/systemd/linger"
_LOGIND = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")


class Threat(NamedTuple):
    cause: str
    remedy: str


def threat_at_logout() -> Threat | None:
    cgroups = _processes.read("self", "cgroup")
    if re.search(r"/(slurm|slurmstepd\.scope)/", cgroups):
        return Threat(
            "Slurm ends submitted jobs together with this allocation",
            "keep the allocation until they are done, with `gpuselect wait`",
        )
    lingers = os.path.exists(os.path.join(_LINGER_FOLDER, _processes.user_name(os.geteuid())))
    if re.search(r"/user@\d+\.service", cgroups) and not lingers:
        return Threat(
            "systemd ends submitted jobs at your last logout", "run `loginctl enable-linger` once"
        )
    if re.search(r"/session-\w+\.scope", cgroups) and os.geteuid() and _logind_kills():
        return Threat(
            "this system kills submitted jobs when you log out (KillUserProcesses in logind.conf)",
            "run `loginctl enable-linger` once, and submit with "
            "`systemd-run --user --scope gpuselect submit ...`",
        )
    return None


def _logind_kills() -> bool:
    import subprocess

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["busctl", "get-property", *_LOGIND, "KillUserProcesses"]
        return subprocess.run(command, capture_output=True, timeout=1).stdout == b"b true\n"
    return False
