"""What `--hosts` shows, and the agent that answers for each host."""

import argparse
import asyncio
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from gpuselect import __version__
from gpuselect._base import proc
from gpuselect._base.config import load_settings, load_usable_settings
from gpuselect._base.errors import GpuBusyError, GpuSelectError, NoSuchGpuError, UsageError
from gpuselect._base.messages import printable
from gpuselect._base.records import Command
from gpuselect._base.settings import Settings
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import preview, refuse_if_hopeless
from gpuselect._claims.site import Site
from gpuselect._claims.wording import clock_time, describe_drain, why_waiting
from gpuselect._cli import flags, tables
from gpuselect._cli.overview import Overview, read_overview
from gpuselect._cli.status_json import status_document
from gpuselect._cli.tables import Cell, Column, print_table
from gpuselect._devices.gpu import Gpu, name_gpus, short_name
from gpuselect._hosts import ssh
from gpuselect._scheduling.forecast import start_time
from gpuselect._scheduling.plan import Start
from gpuselect._scheduling.request import parse_request
from gpuselect._sweeps.submitting import refuse_words_of_one_host
from gpuselect._sweeps.wake import dispatcher_prefix

# `status --hosts`.

_STATUS_COLUMNS = (
    *(Column("Host"), Column("GPU", right=True), Column("Name", shrinks=True)),
    *(Column(heading, right=True) for heading in ("Free", "Total", "Util")),
    *(Column("State"), Column("Users", shrinks=True)),
)


def show_hosts(options: argparse.Namespace) -> int:
    refuse_words_of_one_host(vars(options), flags.flag)
    if options.watch:
        raise UsageError("--watch cannot work across hosts", "put `watch` before this command")
    question = {"task": "status", "user": options.user, "backend": options.backend}
    answers = ssh.ask_all(ssh.parse_hosts(options.hosts), question)
    answered = {host: each for host, each in answers.items() if not isinstance(each, ssh.HostError)}
    if options.json:
        hosts = [
            {"host": host, "error": str(each), "status": None}
            if isinstance(each, ssh.HostError)
            else {"host": host, "error": None, "status": each["status"]}
            for host, each in answers.items()
        ]
        print(json.dumps({"hosts": hosts}, indent=2))
    else:
        if rows := [
            [host, *_status_row(*row)] for host, each in answered.items() for row in each["rows"]
        ]:
            print_table(_STATUS_COLUMNS, rows, "GPUs (memory in GiB)")
            print()
        for host, each in answers.items():
            for line in [str(each)] if isinstance(each, ssh.HostError) else each["summary"]:
                print(printable(f"{host}: {line}"))
    if not answered:
        raise GpuSelectError("no host has answered")
    return 0


def _status_row(number: str, name: str, *rest: str) -> list[Cell]:
    from rich.text import Text

    *figures, state, style, users = rest
    styled_state = Text(printable(state), style)
    return [number, tables.clipped(name), *figures, styled_state, tables.clipped(users)]


def describe_this_host(question: Mapping[str, Any]) -> dict[str, Any]:
    overview = read_overview(Site.of(load_usable_settings(), question["backend"]))
    if (uid := flags.read_user(argparse.Namespace(user=question["user"]))) is not None:
        overview = overview.of_user(uid)
    rows = [
        [
            short_name(load.gpu),
            tables.model(load.gpu),
            *map(tables.gibibytes, (load.gpu.memory_free, load.gpu.memory_total)),
            tables.percent(load.gpu.utilization),
            *overview.state_of(load),
            ", ".join(dict.fromkeys(_users_of(load.gpu, overview))),
        ]
        for load in overview.loads
    ]
    return {"status": status_document(overview), "rows": rows, "summary": list(_summary(overview))}


def _users_of(gpu: Gpu, overview: Overview) -> Iterator[str]:
    for holding in overview.holdings:
        claim = holding.record
        if gpu.uuid in claim.gpus and not (holding.is_paused or holding.outer):
            name = tables.UNKNOWN if claim.uid is None else proc.user_name(claim.uid)
            yield f"{name} ({claim.label})" if claim.label else name
    for stranger in (each for each in overview.strangers if each.gpu == gpu):
        yield f"{stranger.user() or tables.UNKNOWN} (no claim)"


def _summary(overview: Overview) -> Iterator[str]:
    users = ", ".join(dict.fromkeys(proc.user_name(each.record.uid) for each in overview.queue))
    counts = f"{overview.count_gpus()}; {overview.waiting_count()} waiting"
    yield counts + f" ({users})" * bool(users)
    for record, drain in overview.drains():
        yield f"GPU {overview.gpu_list(record.gpus)} is drained {describe_drain(drain)}"


# `pick --hosts`.

_PICK_COLUMNS = (Column("Host"), Column("Starts"), Column("Verdict", shrinks=True))
_UNUSABLE: dict[str, Any] = {"gpus": [], "starts_in": None, "ahead": None, "room": 0}


def pick_host(options: argparse.Namespace) -> int:
    refuse_words_of_one_host(vars(options), flags.flag)
    flags.read_request(options, Settings())
    question = {"task": "pick", "gpus": options.gpus, "words": flags.request_words(options)}
    entries = [
        {"host": host, "error": str(each), "reason": None, **_UNUSABLE}
        if isinstance(each, ssh.HostError)
        else {"host": host, "error": None, **each}
        for host, each in ssh.ask_all(ssh.parse_hosts(options.hosts), question).items()
    ]
    entries.sort(key=_soonest_first)
    best = None if entries[0]["error"] else entries[0]
    if options.json:
        hosts = [{key: each[key] for key in each if key != "room"} for each in entries]
        print(json.dumps({"chosen": best and best["host"], "hosts": hosts}, indent=2))
    else:
        print_table(_PICK_COLUMNS, (_pick_row(each, each is best) for each in entries))
    if best is None:
        raise NoSuchGpuError("no host can meet this request")
    if not best["gpus"]:
        raise GpuBusyError("no host has room now", f"the wait looks shortest on {best['host']}")
    return 0


def _soonest_first(entry: Mapping[str, Any]) -> tuple[float, ...]:
    seconds = math.inf if entry["starts_in"] is None else entry["starts_in"]
    return bool(entry["error"]), not entry["gpus"], seconds, entry["ahead"] or 0, -entry["room"]


def _pick_row(entry: Mapping[str, Any], is_chosen: bool) -> list[str]:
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
    planned = preview(request, Claimant(Command, proc.this_process(), os.environ), settings)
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


# The hidden command that ssh runs on a host. It reads one question from stdin, as JSON.

# The function that answers each question.
_QUESTIONS = {"status": describe_this_host, "pick": pick_on_this_host, "check": ssh.check_this_host}
# It carries the question over when the agent starts itself again.
_QUESTION_VARIABLE = "GPUSELECT_AGENT_QUESTION"


def run_agent() -> int:
    is_restarted = _QUESTION_VARIABLE in os.environ
    # Without a buffer, what comes after this line stays in the pipe for the tunnel.
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        question = json.loads(os.environ.pop(_QUESTION_VARIABLE, "") or stdin.readline())
    try:
        if question["version"] != __version__:
            raise GpuSelectError(
                f"it runs gpuselect {__version__}",
                f"install {question['version']} there, or that release here",
            )
        if question["task"] in _QUESTIONS:
            _answer(_QUESTIONS[question["task"]](question))
        else:
            if question["starts_jobs"] and not is_restarted:
                _leave_a_session_that_is_killed(question)
            _serve(question)
    except GpuSelectError as error:
        lacks_folder = isinstance(error, ssh.MissingFolderError)
        _answer({"error": error.cause, "remedy": error.remedy, "lacks_folder": lacks_folder})
    return 0


def _leave_a_session_that_is_killed(question: dict[str, Any]) -> None:
    if prefix := dispatcher_prefix():
        os.environ[_QUESTION_VARIABLE] = json.dumps(question)
        os.execvp(prefix[0], [*prefix, sys.executable, "-P", "-m", "gpuselect", "_agent"])


def _serve(question: dict[str, Any]) -> None:
    ssh.require_versions(question["versions"])
    # Dask would keep the driver open, and might be inside it while a supervisor is forked.
    import_module("dask").config.set({"distributed.diagnostics.nvml": False})
    from gpuselect._hosts.agents import serve

    print(ssh.ANSWER, file=sys.stderr, flush=True)
    if question["starts_jobs"]:
        from gpuselect._hosts.tasks import prepare

        prepare()
    _answer({})
    asyncio.run(serve(question))


def _answer(fields: dict[str, Any]) -> None:
    print(f"\n{ssh.ANSWER}{json.dumps(fields)}", flush=True)
