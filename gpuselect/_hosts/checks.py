"""Checking, before any work is queued, that the hosts can do it."""

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._config import load_settings
from gpuselect._errors import GpuSelectError, NoSuchGpuError, UsageError
from gpuselect._hosts.environment import active_paths
from gpuselect._hosts.ssh import HostError, MissingFolderError, ask_all, parse_hosts
from gpuselect._messages import say_once
from gpuselect._records import Command
from gpuselect._scheduling.request import parse_request, whole_number
from gpuselect._sweeps.logout import refuse_if_killed_at_logout
from gpuselect._sweeps.submitting import Spell, refuse_impossible, refuse_words_of_one_host


@functools.cache
def own_versions(with_python: bool) -> dict[str, str]:
    """What a host must have alike. Only a cluster's tasks travel as Python's own byte code."""
    try:
        version("cryptography")
        found = {name: version(name) for name in ("dask", "distributed")}
    except PackageNotFoundError:
        raise GpuSelectError(
            "work on several machines needs the dask extra",
            "run `pip install distributed cryptography`",
        ) from None
    return found | ({"Python": "{}.{}".format(*sys.version_info)} if with_python else {})


def require_versions(wanted: Mapping[str, str]) -> None:
    for name, own in own_versions("Python" in wanted).items():
        if own != wanted[name]:
            raise GpuSelectError(f"it has {name} {own}", f"install {name} {wanted[name]} there")


def require_place(folder: str, paths: Sequence[str]) -> None:
    """Raise unless a job finds its folder and its active environment on this host."""
    if not (os.path.isdir(folder) and os.access(folder, os.X_OK)):
        raise MissingFolderError(
            f"{folder} is missing there", "make that folder, or submit from one that all hosts have"
        )
    for path in (each for each in paths if not os.path.exists(each)):
        raise NoSuchGpuError(
            f"{path} is missing there, so the jobs might use another Python or other modules",
            "install it there, or submit from an environment that all hosts have",
        )


def accept(
    typed: object, words: Mapping[str, Any], others: Mapping[str, Any], spell: Spell, folder: str
) -> list[str]:
    """The hosts of a submission. `others` has its `gpus`, `machine` and `memory` as given."""
    hosts, gpus = parse_hosts(typed, spell("hosts")), others["gpus"]
    if whole_number(gpus) == 0:
        raise UsageError("a job without GPUs runs on this machine", f"leave out {spell('hosts')}")
    refuse_words_of_one_host({**words, **others}, spell)
    place = (folder, active_paths(os.environ))
    check_hosts(hosts, own_versions(False), gpus=gpus and str(gpus), words=words, place=place)
    return hosts


def check_hosts(hosts: Sequence[str], versions: Mapping[str, str], **work: Any) -> list[str]:
    """Name the hosts that cannot do the work, and return the addresses of the others."""
    answers = ask_all(hosts, {"task": "check", "versions": versions, **work})
    faults = {host: each for host, each in answers.items() if isinstance(each, HostError)}
    if lacking := [host for host in faults if isinstance(faults[host], MissingFolderError)]:
        raise UsageError(f"{', '.join(lacking)}: {faults[lacking[0]]}")
    leave_out(faults, hosts)
    return [each["address"] for each in answers.values() if not isinstance(each, HostError)]


def leave_out(faults: Mapping[str, BaseException], hosts: Sequence[str]) -> None:
    """Name the hosts that have a fault. Raise if that leaves none."""
    if len(faults) == len(hosts):
        causes = " ".join(f"{host}: {fault}." for host, fault in faults.items())
        raise NoSuchGpuError(f"no host can do this work. {causes}")
    name_faults(faults)


def name_faults(faults: Mapping[str, BaseException]) -> None:
    for host, fault in faults.items():
        say_once(f"{host} is not used for now: {fault}")


def check_this_host(question: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's part."""
    if "place" in question:
        require_place(*question["place"])
        refuse_if_killed_at_logout()
    require_versions(question["versions"])
    settings = load_settings()
    request = parse_request(question["gpus"], question["words"], settings)
    refuse_impossible(request, Claimant(Command, _processes.this_process(), os.environ), settings)
    # The third word is the address at which ssh has reached this host.
    return {"address": [*os.environ.get("SSH_CONNECTION", "").split()[2:], os.uname().nodename][0]}
