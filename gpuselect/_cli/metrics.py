"""`gpuselect metrics`."""

import argparse
import os
import sys
from collections.abc import Sequence

from gpuselect._base.errors import GpuSelectError, UsageError
from gpuselect._claims.site import Site
from gpuselect._cli.flags import Subcommand, read_site
from gpuselect._cli.overview import read_overview
from gpuselect._devices.gpu import Gpu
from gpuselect._history.logs import build_report, read_claims
from gpuselect._history.totals import Period
from gpuselect._store.folder import replacing, write_all

_METRICS_HELP = """\
Print the GPUs, claims and queue as Prometheus text.

A reading that the driver does not give is left out.

examples:
  gpuselect metrics
  gpuselect metrics --output /var/lib/prometheus/node-exporter/gpuselect.prom
"""


def _add_metrics_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="FILE", help="replace this file in one step, for node_exporter"
    )


def _metrics_command(options: argparse.Namespace) -> int:
    try:
        from gpuselect._cli.prometheus import exposition
    except ModuleNotFoundError as error:
        raise GpuSelectError(
            f"metrics need prometheus-client ({error})", "run `pip install prometheus-client`"
        ) from None
    site = read_site(options)
    overview = read_overview(site)
    text = exposition(overview, _gpu_seconds(site, overview.machine.gpus))
    if options.output is None:
        sys.stdout.buffer.write(text)
    else:
        _replace(options.output, text)
    return 0


def _gpu_seconds(site: Site, gpus: Sequence[Gpu]) -> dict[int, float]:
    """By user ID. Prometheus would take any decrease for a restart from zero."""
    past, live = read_claims(site.path, only_as_seen=True)
    totals = build_report(past, live, gpus, Period(), None).by_user
    seconds = {uid: older.expired_gpu_seconds for uid, older in past.older.items()}
    return seconds | {uid: seconds.get(uid, 0) + each.gpu_seconds for uid, each in totals.items()}


def _replace(path: str, content: bytes) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"--output: {path} is not a plain file", "name one, like gpuselect.prom")
    try:
        # node_exporter runs as a user of its own. It reads only *.prom, and so never the draft.
        with replacing(path, 0o644) as descriptor:
            write_all(descriptor, content)
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}",
            "give --output a file in a folder you can write",
        ) from None


SUBCOMMANDS = {"metrics": Subcommand(_METRICS_HELP, _add_metrics_arguments, _metrics_command)}
