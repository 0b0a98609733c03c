"""`status --hosts`."""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

from rich.text import Text

from gpuselect._claims.overview import Overview, read_overview
from gpuselect._claims.planning import Site
from gpuselect._claims.wording import describe_drain
from gpuselect._cli import cells
from gpuselect._cli.flags import flag
from gpuselect._cli.status.document import status_document
from gpuselect._cli.status.gpus import FREE, state_of
from gpuselect._cli.users import read_user
from gpuselect._config import load_usable_settings
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._errors import GpuSelectError, UsageError
from gpuselect._hosts.ssh import HostError, ask_all, parse_hosts
from gpuselect._messages import plural, printable
from gpuselect._processes import user_name
from gpuselect._sweeps.submitting import refuse_words_of_one_host
from gpuselect._tables import Column, print_table

_COLUMNS = (
    *(Column("Host"), Column("GPU", right=True), Column("Name", shrinks=True)),
    *(Column(heading, right=True) for heading in ("Free", "Total", "Util")),
    *(Column("State"), Column("Users", shrinks=True)),
)


def show_hosts(options: argparse.Namespace) -> int:
    refuse_words_of_one_host(vars(options), flag)
    if options.watch:
        raise UsageError("--watch cannot work across hosts", "put `watch` before this command")
    question = {"task": "status", "user": options.user, "backend": options.backend}
    answers = ask_all(parse_hosts(options.hosts), question)
    answered = {host: each for host, each in answers.items() if not isinstance(each, HostError)}
    if options.json:
        hosts = [
            {"host": host, "error": str(each), "status": None}
            if isinstance(each, HostError)
            else {"host": host, "error": None, "status": each["status"]}
            for host, each in answers.items()
        ]
        print(json.dumps({"hosts": hosts}, indent=2))
    else:
        if rows := [[host, *_row(*row)] for host, each in answered.items() for row in each["rows"]]:
            print_table(_COLUMNS, rows, "GPUs (memory in GiB)")
            print()
        for host, each in answers.items():
            for line in [str(each)] if isinstance(each, HostError) else each["summary"]:
                print(printable(f"{host}: {line}"))
    if not answered:
        raise GpuSelectError("no host has answered")
    return 0


def _row(number: str, name: str, *rest: str) -> list[str | Text]:
    *figures, state, style, users = rest
    return [
        number,
        cells.clipped(name),
        *figures,
        Text(printable(state), style),
        cells.clipped(users),
    ]


def describe_this_host(question: Mapping[str, Any]) -> dict[str, Any]:
    overview = read_overview(Site.of(load_usable_settings(), question["backend"]))
    if (uid := read_user(argparse.Namespace(user=question["user"]))) is not None:
        overview = overview.of_user(uid)
    rows = [
        [
            short_name(load.gpu),
            load.gpu.name.removeprefix("NVIDIA ").removeprefix("GeForce "),
            *map(cells.gibibytes, (load.gpu.memory_free, load.gpu.memory_total)),
            cells.UNKNOWN if load.gpu.utilization is None else f"{load.gpu.utilization}%",
            *state_of(load, overview),
            ", ".join(dict.fromkeys(_users_of(load.gpu, overview))),
        ]
        for load in overview.loads
    ]
    return {"status": status_document(overview), "rows": rows, "summary": list(_summary(overview))}


def _users_of(gpu: Gpu, overview: Overview) -> Iterator[str]:
    for holding in overview.holdings:
        claim = holding.record
        if gpu.uuid in claim.gpus and not (holding.is_paused or holding.outer):
            name = cells.UNKNOWN if claim.uid is None else user_name(claim.uid)
            yield f"{name} ({claim.label})" if claim.label else name
    for stranger in (each for each in overview.strangers if each.gpu == gpu):
        yield f"{stranger.user() or cells.UNKNOWN} (no claim)"


def _summary(overview: Overview) -> Iterator[str]:
    free = sum(state_of(load, overview)[0] == FREE for load in overview.loads)
    users = ", ".join(dict.fromkeys(user_name(each.record.uid) for each in overview.queue))
    counts = (
        f"{plural(len(overview.loads), 'GPU')}, {free} free; {overview.waiting_count()} waiting"
    )
    yield counts + f" ({users})" * bool(users)
    for record, drain in overview.drains():
        gpus = cells.gpu_list(record.gpus, overview.plan.snapshot.gpus())
        yield f"GPU {gpus} is drained {describe_drain(drain)}"
