"""Checking, before any work is queued, that the hosts can do it."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._config import load_settings
from gpuselect._errors import GpuSelectError, NoSuchGpuError, UsageError
from gpuselect._hosts.ssh import HostError, MissingFolderError, ask_all, parse_hosts
from gpuselect._messages import say_once
from gpuselect._records import Command
from gpuselect._scheduling.request import parse_request, whole_number
from gpuselect._sweeps.submitting import Spell, refuse_impossible, refuse_words_of_one_host


def require_dask() -> None:
    if not (find_spec("distributed") and find_spec("cryptography")):
        raise GpuSelectError(
            "work on several machines needs the dask extra; "
            "run `pip install distributed cryptography`"
        )


def require_folder(path: str) -> None:
    if not (os.path.isdir(path) and os.access(path, os.X_OK)):
        raise MissingFolderError(
            f"{path} is missing there; make that folder, or submit from one that all hosts have"
        )


def accept(
    typed: object, words: Mapping[str, Any], others: Mapping[str, Any], spell: Spell, folder: str
) -> list[str]:
    """The hosts of a submission. `others` has its `gpus`, `machine` and `memory` as given."""
    hosts, gpus = parse_hosts(typed, spell("hosts")), others["gpus"]
    if whole_number(gpus) == 0:
        raise UsageError(f"a job without GPUs runs on this machine; leave out {spell('hosts')}")
    refuse_words_of_one_host({**words, **others}, spell)
    check_hosts(hosts, gpus and str(gpus), words, folder)
    return hosts


def check_hosts(
    hosts: Sequence[str], gpus: object, words: Mapping[str, Any], folder: str | None
) -> None:
    """Raise if a host lacks the folder, or none can be used. Tell of those that cannot."""
    require_dask()
    answers = ask_all(hosts, {"task": "check", "gpus": gpus, "words": words, "folder": folder})
    faults = {host: each for host, each in answers.items() if isinstance(each, HostError)}
    if lacking := [host for host in faults if isinstance(faults[host], MissingFolderError)]:
        raise UsageError(f"{', '.join(lacking)}: {faults[lacking[0]]}")
    if len(faults) == len(hosts):
        causes = " ".join(f"{host}: {fault}." for host, fault in faults.items())
        raise NoSuchGpuError(f"no host can do this work. {causes}")
    for host, fault in faults.items():
        say_once(f"{host} is not used for now: {fault}")


def check_this_host(question: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's part."""
    if question["folder"]:
        require_folder(question["folder"])
    require_dask()
    settings = load_settings()
    request = parse_request(question["gpus"], question["words"], settings)
    refuse_impossible(request, Claimant(Command, _processes.this_process(), os.environ), settings)
    return {}
