"""Runs gpuselect commands in forks of itself, which is much cheaper than starting each afresh.

Each line of stdin is a JSON list: the arguments, the environment, and a number N. If N is not 0,
the command is killed before its Nth action. The answer is its exit status, stdout and stderr.
"""

import gc
import importlib
import itertools
import json
import os
import signal
import sys
import tempfile

from gpuselect._cli.main import main
from gpuselect._devices.nvidia import cuda
from gpuselect._pausing import stopping, transfer
from gpuselect._store import notes
from gpuselect._store.folder import Folder

FOLDER = tempfile.gettempdir()
PRELOADED = [
    *(f"_cli.{name}" for name in ("cancel", "doctor", "pause", "resume", "run", "status.text")),
    *(f"_devices.{name}.backend" for name in ("amd", "described", "nvidia", "opencl")),
    *(f"_devices.nvidia.{name}" for name in ("cards", "checkpoint", "topology")),
    "_supervisor.briefed",
]
ACTIONS = [
    (cuda, "call"),
    (stopping, "send_signal"),
    (transfer, "send_signal"),
    (notes, "write_pause_note"),
    (Folder, "rename"),
    (Folder, "touch"),
]


def sabotage(fatal_number):
    numbers = itertools.count(1)

    def wrap(action):
        def act(*arguments):
            if next(numbers) == fatal_number:
                os.kill(os.getpid(), signal.SIGKILL)
            return action(*arguments)

        return act

    for owner, name in ACTIONS:
        setattr(owner, name, wrap(getattr(owner, name)))


def run_command(arguments, environment, fatal_number, outputs):
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
        os.dup2(descriptor, number)
    os.environ.clear()
    os.environ.update(environment)
    sabotage(fatal_number)
    exit_status = main(arguments)
    sys.stdout.flush()
    os._exit(exit_status)


cuda.driver()
# Each fork would otherwise import these again, or copy their memory to collect garbage.
for name in ("pynvml", *(f"gpuselect.{each}" for each in PRELOADED)):
    importlib.import_module(name)
gc.freeze()
for line in sys.stdin:
    outputs = [os.open(FOLDER, os.O_RDWR | os.O_TMPFILE) for _ in ("stdout", "stderr")]
    if (child := os.fork()) == 0:
        run_command(*json.loads(line), outputs)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print(json.dumps([code, *(os.pread(each, 2**20, 0).decode() for each in outputs)]), flush=True)
    for descriptor in outputs:
        os.close(descriptor)
