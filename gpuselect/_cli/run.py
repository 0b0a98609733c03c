"""Wait for GPUs, claim them, and run a command on them.

The command replaces gpuselect, so the terminal, signals and exit status are its own. The claim
lasts until the command has ended, and so has whatever it left on the GPUs.

examples:
  gpuselect run -- python train.py
  gpuselect run -g 4 --min-cc 8.0 -- torchrun --nproc-per-node 4 train.py
  gpuselect run --memory 20GiB --timeout 2h --label lr=0.1 -- python train.py
"""

import argparse
import os

from gpuselect import _processes
from gpuselect._claims.claimant import find_claimant
from gpuselect._cli import flags
from gpuselect._config import load_settings
from gpuselect._jobs.escapes import refuse_escape
from gpuselect._jobs.job import run_job
from gpuselect._records import Command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_request_flags(parser, offers_mps=True)
    flags.add_command(parser)


def main(options: argparse.Namespace) -> int:
    settings = load_settings(options.machine)
    request = flags.read_request(options, settings)
    command = flags.read_command(options, "run")
    refuse_escape(command)
    is_alone = request.gpu_count is not None
    claimant = find_claimant(Command, _processes.this_process(), os.environ, is_alone)
    run_job(request, claimant, settings, command)
