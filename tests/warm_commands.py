"""Running gpuselect's commands in forks of one Python, which saves most of the cost of each.

A fork keeps its parent's environment in /proc, and has files in place of pipes. So it never becomes
a job that a test goes on to look at.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import re
import select
import subprocess
import sys
import tempfile
import traceback

COMMANDS = (
    "status",
    "pick",
    "history",
    "submit",
    "jobs",
    "logs",
    "wait",
    "retry",
    "update",
    "cancel",
    "clean",
    "metrics",
)
_PRELOADED = [
    *(f"gpuselect._cli.{name}" for name in COMMANDS),
    *(f"gpuselect._devices.{name}.backend" for name in ("described", "nvidia")),
    *(f"gpuselect._cli.{name}" for name in ("run", "status.document", "wait_display")),
    *(f"gpuselect._devices.nvidia.{name}" for name in ("cards", "topology")),
    *(
        "gpuselect._supervisor.loop",
        "filelock",
        "pynvml",
        "rich.console",
        "rich.table",
        "tomllib",
    ),
]
# Python and the dynamic linker read these only as they start.
_READ_AT_START = re.compile(r"(PYTHON|LD_|LC_).*|LANG|TZ")


def suits(environment):
    """Whether these changes to the environment leave the warm Python as good as a new one."""
    return bool(COMMANDS) and not any(map(_READ_AT_START.fullmatch, environment))


def run(arguments, input, environment, patience):
    at_start = {
        name: value for name, value in environment.items() if _READ_AT_START.fullmatch(name)
    }
    server = _server(tuple(sorted(at_start.items())))
    try:
        return ask(server, arguments, input, environment, patience)
    except subprocess.TimeoutExpired:
        _server.cache_clear()
        server.kill()
        raise


def ask(server, arguments, input, environment, patience, *extras):
    """Have a process that is in `serve` run a command. Its `main` also gets the extras."""
    request = [arguments, input, environment, os.getcwd(), extras]
    print(json.dumps(request), file=server.stdin, flush=True)
    if not select.select([server.stdout], [], [], patience)[0]:
        raise subprocess.TimeoutExpired(arguments, patience)
    return subprocess.CompletedProcess(arguments, *json.loads(server.stdout.readline()))


@functools.cache
def _server(variables):
    server = subprocess.Popen(
        [sys.executable, "-P", __file__],
        env=dict(variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def serve(main, preloaded):
    """Answer `ask` until stdin ends, each time with a fork that calls `main`."""
    for name in preloaded:
        importlib.import_module(name)
    # Each fork would otherwise copy all of this memory to collect its garbage.
    gc.freeze()
    for line in sys.stdin:
        arguments, input, environment, directory, extras = json.loads(line)
        files = [os.open(tempfile.gettempdir(), os.O_RDWR | os.O_TMPFILE) for _ in range(3)]
        os.pwrite(files[0], os.fsencode(input), 0)
        if (child := os.fork()) == 0:
            _run_command(functools.partial(main, arguments, *extras), environment, directory, files)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        outputs = (os.pread(each, os.fstat(each).st_size, 0).decode() for each in files[1:])
        print(json.dumps([status, *outputs]), flush=True)
        for each in files:
            os.close(each)


def _run_command(command, environment, directory, files):
    status = 1
    try:
        for number, descriptor in enumerate(files):
            os.dup2(descriptor, number)
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        status = command()
    except SystemExit as exit:
        status = exit.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    from gpuselect._base.features import preload
    from gpuselect._cli.main import main

    preload()
    serve(main, _PRELOADED)
