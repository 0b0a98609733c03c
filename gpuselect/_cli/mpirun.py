"""Run mpirun with each rank pinned to its own claimed GPU, and print per-rank memory.

Its own flags are long ones and come first; -- may end them. All the rest goes to mpirun.

examples:
  gpuselect mpirun -n 4 ./app
  gpuselect mpirun --ranks-per-gpu 2 --memory 10G --report ranks.json -n 8 ./app
  gpuselect mpirun --dry-run -n 4 --map-by socket ./app
"""

import argparse
import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import IO

from gpuselect._claims.usage import CLAIM_VARIABLE
from gpuselect._cli import flags
from gpuselect._cli.commands import Parser
from gpuselect._config import VARIABLES, Settings, load_settings
from gpuselect._devices.backend import find_backend
from gpuselect._errors import UsageError
from gpuselect._messages import say
from gpuselect._ranks.mpirun import MpiJob, find_mpirun
from gpuselect._ranks.mpirun_arguments import launcher_options, wrap_programs
from gpuselect._ranks.rank_report import RankRow, print_rank_table
from gpuselect._scheduling.request import parse_count

# What decides where a rank claims, and among which GPUs.
_CONTEXT = (*VARIABLES.values(), "GPUSELECT_CONFIG", CLAIM_VARIABLE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser)
    flags.add_layout_flags(parser)
    parser.add_argument("--report", metavar="FILE", help="write the per-rank table as JSON too")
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


def main(options: argparse.Namespace) -> int:
    # The job goes on when nobody reads our stderr any more.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    # Mistakes are told once here, not by every rank.
    settings = load_settings(options.machine)
    flags.read_request(options, settings)
    flags.read_layout(options)
    if options.local_size is not None:
        parse_count(options.local_size, "--local-size")
    wrap_programs(options.arguments, [], set(options.own_flags) - {"--help"})
    mpirun = find_mpirun(options.mpirun)
    backend = find_backend(options.backend, settings.machine)
    machine = backend.description and backend.read().description
    # The same as --no-transfer, for a Cray PALS that a site's script hides from us.
    os.environ["PALS_TRANSFER"] = "false"
    _make_paths_absolute(settings)
    bind = [sys.executable, "-P", "-m", "gpuselect", "bind", *flags.as_flags(options)]
    bind += [f"--machine={machine}"] if machine else []
    context = (*_CONTEXT, *backend.mask_names)
    bind += [f"--inherit={name}={os.environ[name]}" for name in context if name in os.environ]

    job = MpiJob(lambda rows: _show(rows, "memory at the start"))
    with _open_report(options.report) as report:
        status = job.run(
            lambda address: [
                mpirun,
                *launcher_options(mpirun),
                *wrap_programs(options.arguments, [*bind, f"--report-to={address}"]),
            ]
        )
        if rows := job.rows():
            _show(rows, "memory at the start, and peak use", ("memory_peak",))
        try:
            if report:
                with report:
                    print(json.dumps({"ranks": rows}, indent=2), file=report)
        except OSError as error:
            say(f"--report: cannot write {options.report}: {error.strerror}")
            return status or UsageError._exit_status
    return status


def _make_paths_absolute(settings: Settings) -> None:
    """Ranks may start in another directory, and must still use the same claims folder."""
    if not os.path.isabs(settings.dir):
        os.environ["GPUSELECT_DIR"] = os.path.abspath(settings.dir)
    if config := os.environ.get("GPUSELECT_CONFIG"):
        os.environ["GPUSELECT_CONFIG"] = os.path.abspath(config)


def _show(rows: Sequence[RankRow], title: str, columns: Sequence[str] = ()) -> None:
    # A closed log must not cost the job its report or its exit status.
    with contextlib.suppress(OSError):
        print_rank_table(rows, title, columns)


def _open_report(path: str | None) -> contextlib.AbstractContextManager[IO[str] | None]:
    """Before the job, so that a wrong path does not lose its report."""
    try:
        return open(path, "w") if path else contextlib.nullcontext()
    except OSError as error:
        raise UsageError(
            f"--report: cannot write {path}: {error.strerror}; choose another"
        ) from None
