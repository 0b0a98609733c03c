"""`gpuselect run`."""

import argparse
import os

from gpuselect._base import proc
from gpuselect._base.config import load_settings
from gpuselect._base.records import Command
from gpuselect._claims.claimant import find_claimant
from gpuselect._cli import flags
from gpuselect._commands.escapes import refuse_escape
from gpuselect._commands.job import run_job

_RUN_HELP = """\
Wait for GPUs, claim them, and run a command on them.

The command replaces gpuselect, so the terminal, signals and exit status are its own. The claim
lasts until the command has ended, and so has whatever it left on the GPUs.

examples:
  gpuselect run -- python train.py
  gpuselect run -g 4 --min-cc 8.0 -- torchrun --nproc-per-node 4 train.py
  gpuselect run --memory 20GiB --timeout 2h --label lr=0.1 -- python train.py
"""


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser, offers_mps=True)
    flags.add_command(parser)


def _run_command(options: argparse.Namespace) -> int:
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    command = flags.read_command(options, "run")
    refuse_escape(command)
    is_alone = request.gpu_count is not None
    claimant = find_claimant(Command, proc.this_process(), os.environ, is_alone)
    run_job(request, claimant, settings, command)


SUBCOMMANDS = {"run": flags.Subcommand(_RUN_HELP, _add_run_arguments, _run_command)}
