"""`pick --hosts`."""

import argparse
import json
import math
import os
import time
from collections.abc import Mapping
from typing import Any

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import refuse_if_hopeless
from gpuselect._claims.planning import preview
from gpuselect._claims.wording import clock_time, why_waiting
from gpuselect._cli import flags
from gpuselect._config import load_settings
from gpuselect._devices.gpu import name_gpus
from gpuselect._errors import GpuBusyError, NoSuchGpuError
from gpuselect._hosts.ssh import HostError, ask_all, parse_hosts
from gpuselect._records import Command
from gpuselect._scheduling.forecast import start_time
from gpuselect._scheduling.plan import Start
from gpuselect._scheduling.request import parse_request
from gpuselect._settings import Settings
from gpuselect._sweeps.submitting import refuse_words_of_one_host
from gpuselect._tables import Column, print_table

_COLUMNS = (Column("Host"), Column("Starts"), Column("Verdict", shrinks=True))
_UNUSABLE: dict[str, Any] = {"gpus": [], "starts_in": None, "ahead": None, "room": 0}


def pick_host(options: argparse.Namespace) -> int:
    refuse_words_of_one_host(vars(options), flags.flag)
    flags.read_request(options, Settings())
    question = {"task": "pick", "gpus": options.gpus, "words": flags.request_words(options)}
    entries = [
        {"host": host, "error": str(each), "reason": None, **_UNUSABLE}
        if isinstance(each, HostError)
        else {"host": host, "error": None, **each}
        for host, each in ask_all(parse_hosts(options.hosts), question).items()
    ]
    entries.sort(key=_soonest_first)
    best = None if entries[0]["error"] else entries[0]
    if options.json:
        hosts = [{key: each[key] for key in each if key != "room"} for each in entries]
        print(json.dumps({"chosen": best and best["host"], "hosts": hosts}, indent=2))
    else:
        print_table(_COLUMNS, (_row(each, each is best) for each in entries))
    if best is None:
        raise NoSuchGpuError("no host can meet this request")
    if not best["gpus"]:
        raise GpuBusyError("no host has room now", f"the wait looks shortest on {best['host']}")
    return 0


def _soonest_first(entry: Mapping[str, Any]) -> tuple[float, ...]:
    seconds = math.inf if entry["starts_in"] is None else entry["starts_in"]
    return bool(entry["error"]), not entry["gpus"], seconds, entry["ahead"] or 0, -entry["room"]


def _row(entry: Mapping[str, Any], is_chosen: bool) -> list[str]:
    if entry["error"]:
        return [entry["host"], "", entry["error"]]
    if entry["gpus"]:
        start = "now"
    elif entry["starts_in"] is None:
        start = f"at place {entry['ahead'] + 1}"
    else:
        start = f"by {clock_time(time.time() + entry['starts_in'])}"
    return [entry["host"], start, "chosen: " * is_chosen + entry["reason"]]


def pick_on_this_host(question: Mapping[str, Any]) -> dict[str, Any]:
    """It gives a time to wait rather than a moment, since the hosts' clocks may differ."""
    settings = load_settings()
    request = parse_request(question["gpus"], question["words"], settings)
    planned = preview(request, Claimant(Command, _processes.this_process(), os.environ), settings)
    refuse_if_hopeless(planned.match, settings)
    plan, verdict, waiter = planned.plan, planned.verdict, planned.waiter
    uuids = verdict.claim.gpus if isinstance(verdict, Start) else ()
    start, gpus = start_time(plan, waiter), plan.snapshot.gpus()
    return {
        "gpus": uuids,
        "starts_in": None if start is None else start - plan.snapshot.now.wall,
        "ahead": 0 if uuids else len(plan.ahead_of(waiter)),
        "room": sum(each.gpu.memory_free or 0 for each in verdict.candidates),
        "reason": f"GPU {name_gpus(map(gpus.__getitem__, uuids))}"
        if uuids
        else why_waiting(plan, waiter),
    }
