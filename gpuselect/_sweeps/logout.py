"""Whether the system will kill this user's processes, submitted jobs included, at logout."""

import configparser
import contextlib
import glob
import os
import re
from typing import NamedTuple

from gpuselect import _processes
from gpuselect._sweeps.context import own_cgroups

# Where systemd looks, from the lowest precedence to the highest.
_SYSTEMD_FOLDERS = ("/usr/lib/systemd", "/usr/local/lib/systemd", "/run/systemd", "/etc/systemd")
_LINGER_FOLDER = "/var/lib/systemd/linger"


class Threat(NamedTuple):
    cause: str
    remedy: str


def threat_at_logout() -> Threat | None:
    user = _processes.user_name(os.geteuid())
    lingers = os.path.exists(os.path.join(_LINGER_FOLDER, user))
    return judge(user, own_cgroups(), read_logind_settings(_SYSTEMD_FOLDERS), lingers)


def judge(user: str, cgroups: str, logind: dict[str, str], lingers: bool) -> Threat | None:
    if re.search(r"/(slurm|slurmstepd\.scope)/", cgroups):
        return Threat(
            "Slurm ends submitted jobs together with this allocation",
            "keep the allocation until they are done, with `gpuselect wait`",
        )
    if re.search(r"/user@\d+\.service", cgroups):
        if lingers:
            return None
        return Threat(
            "systemd ends submitted jobs at your last logout", "run `loginctl enable-linger` once"
        )
    is_in_session = bool(re.search(r"/session-\w+\.scope", cgroups))
    if "/system.slice/" in cgroups or (lingers and not is_in_session):
        return None
    if not _kills_sessions_of(user, logind):
        return None
    return Threat(
        "this system kills submitted jobs when you log out (KillUserProcesses in logind.conf)",
        "run `loginctl enable-linger` once, and submit with "
        "`systemd-run --user --scope gpuselect submit ...`",
    )


def read_logind_settings(folders: tuple[str, ...]) -> dict[str, str]:
    """The [Login] section, with lower-case keys: the main file, then the drop-ins by name."""
    mains = [path for each in folders if os.path.exists(path := f"{each}/logind.conf")]
    drop_ins = {
        os.path.basename(path): path
        for each in folders
        for path in glob.glob(f"{each}/logind.conf.d/*.conf")
    }
    parser = configparser.ConfigParser(strict=False, interpolation=None)
    for path in (*mains[-1:], *(drop_ins[name] for name in sorted(drop_ins))):
        with contextlib.suppress(configparser.Error, ValueError):
            parser.read(path, encoding="utf-8")
    return dict(parser["Login"]) if parser.has_section("Login") else {}


def _kills_sessions_of(user: str, logind: dict[str, str]) -> bool:
    only = logind.get("killonlyusers", "").split()
    if user in logind.get("killexcludeusers", "root").split():
        return False
    if only:
        return user in only
    return logind.get("killuserprocesses", "no").lower() in ("yes", "y", "true", "t", "on", "1")
