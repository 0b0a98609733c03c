"""The commands that show GPUs and claim none: `pick` and `query`."""

import argparse
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

from gpuselect._base import proc
from gpuselect._base.config import load_settings
from gpuselect._base.errors import GpuBusyError, NoSuchGpuError
from gpuselect._base.messages import plural, printable, say
from gpuselect._base.records import Command
from gpuselect._base.units import KIB, format_size
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import preview, refuse_if_hopeless
from gpuselect._claims.wording import busy_reasons
from gpuselect._cli import flags
from gpuselect._cli.tables import Column, print_table
from gpuselect._devices.backend import query_gpus
from gpuselect._devices.described import describe
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._devices.properties import GpuProperties, Query
from gpuselect._scheduling.choice import best_first
from gpuselect._scheduling.plan import Start

_PICK_HELP = """\
Show the ranking for a request, and why each GPU is passed over. Claims nothing.

It exits with 0 if the request can be met now, 75 if it would wait, and 69 if it never can be.

examples:
  gpuselect pick
  gpuselect pick -g 2 --min-cc 8.0 --min-free 30G
  gpuselect pick --memory 10G --policy pack --json
  gpuselect pick --hosts a,b,c -g 4
"""

_COLUMNS = (
    Column("GPU", right=True),
    Column("Name", shrinks=True),
    *(Column(heading, right=True) for heading in ("CC", "Free", "Total")),
    Column("Verdict", shrinks=True),
)


def _add_pick_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser)
    flags.add_hosts(parser, "say on which of these machines it would start soonest")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _pick_command(options: argparse.Namespace) -> int:
    if options.hosts:
        from gpuselect._cli.hosts import pick_host

        return pick_host(options)
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    claimant = Claimant(Command, proc.this_process(), os.environ)
    planned = preview(request, claimant, settings)
    verdict, waiter, gpus = planned.verdict, planned.waiter, planned.plan.snapshot.gpus()
    chosen = [gpus[uuid] for uuid in verdict.claim.gpus] if isinstance(verdict, Start) else []
    ranked = best_first(verdict.candidates, waiter.prefers, planned.match.machine.topology)
    ranked.sort(key=lambda gpu: gpu not in chosen)
    reasons = dict.fromkeys(ranked) | busy_reasons(planned.plan, waiter) | planned.match.unfit
    refusal = None
    try:
        refuse_if_hopeless(planned.match, settings)
    except NoSuchGpuError as error:
        refusal, chosen = error, []
    if options.json:
        rows = [{**describe(gpu), "reason": reason} for gpu, reason in reasons.items()]
        print(json.dumps({"chosen": [gpu.uuid for gpu in chosen], "gpus": rows}, indent=2))
    elif reasons:
        _print_ranking(reasons, chosen)
    if refusal:
        raise refusal
    if not chosen:
        needed, free = plural(waiter.requires.gpu_count, "GPU"), len(verdict.candidates)
        raise GpuBusyError(f"{needed} needed, {free} free now", "`gpuselect run` would wait")
    return 0


def _print_ranking(reasons: dict[Gpu, str | None], chosen: list[Gpu]) -> None:
    rows = (
        [
            short_name(gpu),
            gpu.name,
            str(gpu.compute_capability or "unknown"),
            format_size(gpu.memory_free),
            format_size(gpu.memory_total),
            "chosen" if gpu in chosen else reason or "eligible",
        ]
        for gpu, reason in reasons.items()
    )
    print_table(_COLUMNS, rows)


# gpuselect query

_QUERY_HELP = """\
Show every property of each device.

examples:
  gpuselect query
  gpuselect query --short
  gpuselect query --json | jq '.gpus[].multiprocessors'
  gpuselect query --backend opencl
"""

_LABEL_WIDTH = 34


def _add_query_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--short", action="store_true", help="print one line for each device")
    parser.add_argument("--json", action="store_true", help="print every property as JSON")


def _query_command(options: argparse.Namespace) -> int:
    query = query_gpus(machine=options.machine, backend=options.backend)
    if options.json:
        print(json.dumps(query.as_dict(), indent=2))
    else:
        for line in map(_summary, query.gpus) if options.short else _report(query):
            print(printable(line))
    if query.note:
        say(query.note)
    return 0


def _title(gpu: GpuProperties) -> str:
    part = "" if gpu.mig_index is None else f":{gpu.mig_index}"
    return f"GPU {gpu.index}{part}: {gpu.name}"


def _summary(gpu: GpuProperties) -> str:
    memory = gpu.memory_total or gpu.global_memory
    unit = "SM" if gpu.compute_capability and not gpu.opencl_id else "compute unit"
    parts = [
        _title(gpu),
        gpu.fault,
        _generation(gpu),
        memory and format_size(memory),
        gpu.multiprocessors and plural(gpu.multiprocessors, unit),
        gpu.cores and plural(gpu.cores, "core"),
        gpu.opencl_id and f"OpenCL device {gpu.opencl_id}",
        gpu.uuid,
    ]
    return ", ".join(str(part) for part in parts if part)


def _generation(gpu: GpuProperties) -> str | None:
    if gpu.compute_capability:
        return f"{gpu.compute_capability} ({gpu.architecture})"
    return None if gpu.architecture == "unknown" else gpu.architecture


def _report(query: Query) -> Iterator[str]:
    if query.driver_version:
        yield (
            f"Driver {query.driver_version}, "
            f"CUDA driver {query.cuda_driver_version or 'unknown'}, "
            f"CUDA runtime {query.cuda_runtime_version or 'unknown'}"
        )
    for number, platform in enumerate(query.platforms):
        yield f"Platform {number}: {platform.name}"
        yield _row("Vendor", platform.vendor)
        yield _row("Version", platform.version)
        yield _row("Devices", platform.devices)
    if query.default_device:
        yield f"Default device: {query.default_device}"
    for gpu in query.gpus:
        yield from ("", _title(gpu))
        for field in dataclasses.fields(gpu):
            value = getattr(gpu, field.name)
            if field.metadata and value is not None:
                yield _row(field.metadata["label"], value, field.metadata["unit"])


def _row(label: str, value: Any, unit: str = "") -> str:
    return f"  {label:<{_LABEL_WIDTH}}{_format(value, unit)}"


def _format(value: Any, unit: str) -> str:
    if unit == "flag":
        return "yes" if value else "no"
    if unit == "bytes":
        return f"{format_size(value)} ({value} bytes)" if value >= KIB else f"{value} bytes"
    if unit == "kHz":
        return f"{value / 1000:.0f} MHz"
    # A Capability is a tuple too, but prints itself.
    if type(value) is tuple:
        return (" x " if unit == "extent" else ", ").join(map(str, value)) or "none"
    return f"{value} {unit}".rstrip()


SUBCOMMANDS = {
    "pick": flags.Subcommand(_PICK_HELP, _add_pick_arguments, _pick_command),
    "query": flags.Subcommand(_QUERY_HELP, _add_query_arguments, _query_command),
}
