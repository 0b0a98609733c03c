"""A server of warm commands that has CUDA loaded, and can kill a command before its Nth action."""

import itertools
import os
import signal

from gpuselect._cli.main import main
from gpuselect._devices.nvidia import cuda
from gpuselect._pausing import transfer
from gpuselect._store import notes
from gpuselect._store.folder import Folder
from tests.warm_commands import serve

PRELOADED = [
    *(f"_cli.{name}" for name in ("cancel", "doctor", "pause", "resume", "run", "status.text")),
    *(f"_devices.{name}.backend" for name in ("amd", "described", "nvidia", "opencl")),
    *(f"_devices.nvidia.{name}" for name in ("cards", "topology")),
    "_supervisor.briefed",
]
ACTIONS = [
    (cuda, "call"),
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


def run_command(arguments, fatal_number):
    sabotage(fatal_number)
    return main(arguments)


cuda.driver()
serve(run_command, ["pynvml", *(f"gpuselect.{each}" for each in PRELOADED)])
