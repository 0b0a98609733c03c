"""`gpuselect status`."""

import argparse
import json

from gpuselect._base.config import load_usable_settings, refreshed
from gpuselect._base.errors import UsageError
from gpuselect._base.units import parse_duration
from gpuselect._claims.site import Site
from gpuselect._cli.flags import Subcommand, add_hosts, add_user_flag, read_user
from gpuselect._cli.overview import Overview, read_overview
from gpuselect._cli.status_json import status_document
from gpuselect._cli.tables import console

_STATUS_HELP = """\
Show the GPUs, who holds them, who uses them without a claim, and who waits.

examples:
  gpuselect
  gpuselect status --watch --user alice
  gpuselect status --hosts a,b,c
  gpuselect status --json > machine.json
"""

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.05, 86400


def _add_status_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, which --machine can read")
    parser.add_argument(
        "--watch", action="store_true", help="redraw until q is pressed; in a pipe, print changes"
    )
    parser.add_argument("--interval", metavar="TIME", help="how often --watch looks (default: 1s)")
    add_hosts(parser, "show these machines instead")
    add_user_flag(parser, "claims, requests and processes")


def _status_command(options: argparse.Namespace) -> int:
    interval = _read_interval(options)
    if options.hosts:
        from gpuselect._cli.hosts import show_hosts

        return show_hosts(options)
    uid, settings = read_user(options), load_usable_settings(options.machine)

    def read() -> Overview:
        # A watch goes on while the site file is being edited.
        overview = read_overview(Site.of(refreshed(settings), options.backend))
        return overview if uid is None else overview.of_user(uid)

    if options.watch:
        from gpuselect._cli.watch import watch_json, watch_text

        (watch_json if options.json else watch_text)(read, interval)
    elif options.json:
        print(json.dumps(status_document(read()), indent=2))
    else:
        from gpuselect._cli.status_text import StatusText

        print(*StatusText(read(), console()).lines(), sep="\n")
    return 0


def _read_interval(options: argparse.Namespace) -> float:
    if options.interval is None:
        return 1.0
    if not options.watch:
        raise UsageError("--interval has no meaning alone", "add --watch")
    interval = parse_duration(options.interval)
    if not _SHORTEST_INTERVAL <= interval <= _LONGEST_INTERVAL:
        raise UsageError(f"--interval: {options.interval} is out of range", "give 50ms to 1d")
    return interval


SUBCOMMANDS = {"status": Subcommand(_STATUS_HELP, _add_status_arguments, _status_command)}
