"""Killing a command that pauses or resumes a job before its Nth action."""

import itertools
import os
import signal

from gpuselect._cli.main import main
from gpuselect._devices.nvidia import cuda
from gpuselect._pausing import job, transfer
from gpuselect._store.folder import Folder

ACTIONS = [
    (cuda, "call"),
    (transfer, "send_signal"),
    (job, "write_pause_note"),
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
