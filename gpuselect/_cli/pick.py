"""Show the ranking for a request, and why each GPU is passed over. Claims nothing.

It exits with 0 if the request can be met now, 75 if it would wait, and 69 if it never can be.

examples:
  gpuselect pick
  gpuselect pick -g 2 --min-cc 8.0 --min-free 30G
  gpuselect pick --memory 10G --policy pack --json
  gpuselect pick --hosts a,b,c -g 4
"""

import argparse
import json
import os

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.matching import refuse_if_hopeless
from gpuselect._claims.planning import preview
from gpuselect._claims.wording import busy_reasons
from gpuselect._cli import flags
from gpuselect._config import load_settings
from gpuselect._devices.described.saving import describe
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._errors import GpuBusyError, NoSuchGpuError
from gpuselect._messages import plural
from gpuselect._records import Command
from gpuselect._scheduling.choice import best_first
from gpuselect._scheduling.plan import Start
from gpuselect._units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser)
    flags.add_hosts(parser, "say on which of these machines it would start soonest")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    if options.hosts:
        from gpuselect._cli.hosts.pick import pick_host

        return pick_host(options)
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    claimant = Claimant(Command, _processes.this_process(), os.environ)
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
    from gpuselect._tables import Column, print_table

    columns = [Column("GPU", right=True), Column("Name", shrinks=True), Column("CC", right=True)]
    columns += [
        Column("Free", right=True),
        Column("Total", right=True),
        Column("Verdict", shrinks=True),
    ]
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
    print_table(columns, rows)
