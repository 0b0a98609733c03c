"""Runs the commands that it reads from stdin, each in a fork that is killed before its Nth action.

A line is "N ARGUMENTS". The answer is "killed", or the command's exit status. Forking makes this
many times cheaper than starting gpuselect each time.
"""

import contextlib
import io
import itertools
import os
import signal
import sys

from gpuselect._cli import doctor, pause, resume, status  # noqa: F401
from gpuselect._cli.main import main
from gpuselect._devices.nvidia import checkpoint, cuda  # noqa: F401
from gpuselect._pausing import stopping, transfer
from gpuselect._store import notes
from gpuselect._store.folder import Folder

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


cuda.driver()
for line in sys.stdin:
    number, *arguments = line.split()
    if (child := os.fork()) == 0:
        sabotage(int(number))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            os._exit(main(arguments))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print("killed" if code == -signal.SIGKILL else code, flush=True)
