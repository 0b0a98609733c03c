"""`gpuselect mpirun`."""

import argparse
import gc
import os
import re
import signal
import sys

from gpuselect._base.config import load_settings
from gpuselect._base.errors import UsageError
from gpuselect._base.settings import Settings
from gpuselect._base.units import format_ranges, parse_ranges
from gpuselect._cli import flags
from gpuselect._cli.flags import Parser, Subcommand
from gpuselect._devices.backend import find_backend
from gpuselect._ranks.monitor import Monitor, parse_warn_at
from gpuselect._ranks.mpirun import MpiJob, find_mpirun, launcher_options, wrap_programs
from gpuselect._ranks.outputs import Outputs
from gpuselect._scheduling.request import parse_count

_MPIRUN_HELP = """\
Run mpirun with each rank pinned to its own claimed GPU, and print per-rank memory.

gpuselect's flags come first, and -- may end them. All the rest goes to mpirun. --memory is the
budget of each rank.

examples:
  gpuselect mpirun -n 4 ./app
  gpuselect mpirun --ranks-per-gpu 2 --memory 10G --report ranks.json -n 8 ./app
  gpuselect mpirun --trace memory.csv --plot memory.png --warn-at 90% -n 4 ./app
  gpuselect mpirun --no-gpu-ranks 0-1 -n 2 ./io : -n 4 ./app
  gpuselect mpirun --dry-run -n 4 --map-by socket ./app
"""

# These variables decide where a rank claims and among which GPUs. mpirun may not pass them on, so
# they also go on each rank's command line. The masks are matched by a pattern, because asking the
# back ends for their names would import them all and delay every launch.
_INHERITED = r"GPUSELECT_\w+|\w+_VISIBLE_DEVICES|\w+_DEVICE_(ORDER|ORDINAL)|PYOPENCL_CTX"


def _add_mpirun_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser, flags.GPUS_OF_A_LAUNCH, offers_mps=True)
    flags.add_layout_flags(parser).add_argument(
        "--no-gpu-ranks",
        action="append",
        metavar="RANKS",
        help="these ranks of the whole job get no GPU: 0-1,7",
    )
    group = parser.add_argument_group("each rank's memory")
    group.add_argument("--no-tables", action="store_true", help="print only warnings and errors")
    group.add_argument("--report", metavar="FILE", help="write the last table as JSON too")
    group.add_argument("--trace", metavar="FILE", help="write memory over time as CSV, live")
    group.add_argument("--plot", metavar="FILE", help="draw memory over time: .png, .svg or .pdf")
    group.add_argument(
        "--warn-at", metavar="90%", help="name a rank that reaches this much of its budget or GPU"
    )
    parser.add_argument("--mpirun", metavar="PATH", help="the launcher (default: mpirun on PATH)")
    parser.add_argument("arguments", nargs="*", metavar="MPIRUN-ARGS", help="as for mpirun itself")


def separate(arguments: list[str], parser: Parser) -> list[str]:
    """Put -- after our own flags, so that mpirun's are never read as ours."""
    own, at = parser.flags(), 0
    while at < len(arguments) and (name := arguments[at].partition("=")[0]) in own:
        at += 2 if own[name] and name == arguments[at] else 1
    ended = arguments[at : at + 1] == ["--"]
    # argparse would drop a later --, which may be the program's.
    parser.set_defaults(arguments=arguments[at + ended :], own_flags=() if ended else own)
    return arguments[:at]


def _mpirun_command(options: argparse.Namespace) -> int:
    # The job goes on when nobody reads our stderr any more.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    # Everything is checked here, so that a mistake is reported once and not by every rank.
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    flags.read_layout(options)
    if options.local_size is not None:
        parse_count(options.local_size, "--local-size")
    warn_at = None if options.warn_at is None else parse_warn_at(options.warn_at)
    wrap_programs(options.arguments, [], set(options.own_flags) - {"--help"})
    mpirun = find_mpirun(options.mpirun)

    # The same as --no-transfer, in case mpirun is a site's script around Cray PALS.
    os.environ["PALS_TRANSFER"] = "false"
    _make_paths_absolute(settings)
    bind = _bind_command(options, settings)

    def command_for(address: str) -> list[str]:
        wrapped = wrap_programs(options.arguments, [*bind, f"--report-to={address}"])
        return [mpirun, *launcher_options(mpirun), *wrapped]

    # A dry run has nothing to write, and must not empty the files of an earlier run.
    paths = (options.report, options.trace, options.plot)
    files = Outputs(*(None if options.dry_run else path for path in paths))
    monitor = Monitor(files.trace, warn_at, request.asks_for_placement(), not options.no_tables)
    status = MpiJob(monitor).run(command_for)
    monitor.finish(failed=status != 0)
    is_written = files.finish(monitor.rows(), monitor.timeline)
    # Python would otherwise collect garbage as it exits, which takes milliseconds.
    gc.freeze()
    return status or (0 if is_written else UsageError._exit_status)


def _bind_command(options: argparse.Namespace, settings: Settings) -> list[str]:
    """What each rank runs before its program."""
    command = [sys.executable, "-P", "-m", "gpuselect", "bind", *flags.as_flags(options)]
    if settings.machine:
        machine = find_backend(options.backend, settings.machine).read()
        command.append(f"--machine={machine.description}")
    if options.no_gpu_ranks:
        command.append(f"--no-gpu-ranks={_read_ranks(options.no_gpu_ranks)}")
    if options.report:
        command.append("--report-numa")
    inherited = filter(re.compile(_INHERITED).fullmatch, os.environ)
    return command + [f"--inherit={name}={os.environ[name]}" for name in inherited]


def _read_ranks(texts: list[str]) -> str:
    try:
        return format_ranges(set(parse_ranges(",".join(texts))))
    except UsageError as error:
        raise UsageError(f"--no-gpu-ranks: {error.cause}", error.remedy) from None


def _make_paths_absolute(settings: Settings) -> None:
    """Ranks may start in another directory, and must still use the same claims folder."""
    if not os.path.isabs(settings.dir):
        os.environ["GPUSELECT_DIR"] = os.path.abspath(settings.dir)
    if config := os.environ.get("GPUSELECT_CONFIG"):
        os.environ["GPUSELECT_CONFIG"] = os.path.abspath(config)


SUBCOMMANDS = {"mpirun": Subcommand(_MPIRUN_HELP, _add_mpirun_arguments, _mpirun_command, separate)}
