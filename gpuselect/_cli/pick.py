"""Show the ranking for a request, and why each GPU is passed over. Claims nothing.

It exits with 0 if the request can be met now, 75 if it would wait, and 69 if it never can be.

examples:
  gpuselect pick
  gpuselect pick -g 2 --min-cc 8.0 --min-free 30G
  gpuselect pick --memory 10G --policy pack --json
"""

import argparse
import json
import os

from gpuselect import _processes
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.look import preview
from gpuselect._claims.petition import refuse_if_hopeless
from gpuselect._cli import flags
from gpuselect._config import load_settings
from gpuselect._devices.described.saving import describe
from gpuselect._devices.gpu import Gpu, short_name
from gpuselect._errors import GpuBusyError
from gpuselect._messages import plural
from gpuselect._scheduling.choice import best_first, choose
from gpuselect._units import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    claimant = Claimant("run", _processes.this_process(), os.environ)
    look = preview(request, claimant, settings)
    candidates, count = look.admission.candidates, look.petition.need.gpu_count
    topology = look.machine.topology
    chosen = choose(candidates, count, request.policy, topology) if look.is_enough() else []
    ranked = sorted(
        best_first(candidates, request.policy, topology), key=lambda gpu: gpu not in chosen
    )
    reasons = dict.fromkeys(ranked) | look.reasons() | look.petition.unfit
    if options.json:
        gpus = [{**describe(gpu), "reason": reason} for gpu, reason in reasons.items()]
        print(json.dumps({"chosen": [gpu.uuid for gpu in chosen], "gpus": gpus}, indent=2))
    elif reasons:
        _print_ranking(reasons, chosen)
    refuse_if_hopeless(look.petition, claimant, look.machine)
    if not chosen:
        raise GpuBusyError(
            f"{plural(count, 'GPU')} needed, {len(candidates)} free now; `gpuselect run` would wait"
        )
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
