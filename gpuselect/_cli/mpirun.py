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
import sys
from typing import IO

from gpuselect._cli import flags
from gpuselect._cli.commands import Parser
from gpuselect._config import load_settings
from gpuselect._devices.machine import described_machine, read_machine
from gpuselect._errors import UsageError
from gpuselect._launch.mpirun import MpiJob, find_mpirun
from gpuselect._launch.mpirun_arguments import wrap_programs
from gpuselect._launch.rank_report import print_rank_table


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
    rest = arguments[at + (arguments[at : at + 1] == ["--"]) :]
    # argparse would drop a later --, which may be the program's.
    parser.set_defaults(arguments=rest)
    return arguments[:at]


def main(options: argparse.Namespace) -> int:
    # Mistakes are told once here, not by every rank.
    flags.read_request(options, load_settings())
    flags.read_layout(options)
    machine = read_machine().description if described_machine() else None
    wrap_programs(options.arguments, [])
    mpirun = find_mpirun(options.mpirun)
    bind = [sys.executable, "-P", "-m", "gpuselect", "bind", *flags.as_flags(options)]
    bind += [f"--machine={machine}"] if machine else []

    job = MpiJob(lambda rows: print_rank_table(rows, "memory at the start"))
    with _open_report(options.report) as report:
        status = job.run(
            lambda address: [
                mpirun,
                *wrap_programs(options.arguments, [*bind, f"--report-to={address}"]),
            ]
        )
        if rows := job.rows():
            print_rank_table(rows, "memory at the start, and peak use", ("memory_peak",))
        if report:
            print(json.dumps({"ranks": rows}, indent=2), file=report)
    return status


def _open_report(path: str | None) -> contextlib.AbstractContextManager[IO[str] | None]:
    """Before the job, so that a wrong path does not lose its report."""
    try:
        return open(path, "w") if path else contextlib.nullcontext()
    except OSError as error:
        raise UsageError(
            f"--report: cannot write {path}: {error.strerror}; choose another"
        ) from None
