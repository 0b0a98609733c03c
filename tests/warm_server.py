"""A Python that has imported gpuselect, and whose forks run programs for `warm_commands`."""

import atexit
import ctypes
import gc
import importlib
import io
import json
import os
import resource
import socket
import sys
import types
from pathlib import Path

import gpuselect
from tests.other_user import import_package

_PRELOADED = ("asyncio", "cuda.bindings.driver", "pynvml", "rich.console", "rich.table")
# Python has no name for some of the kernel's limits, such as the one that marks a job's processes.
_LIMITS = range(16)
_TEST = os.getppid()
_STAT = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
# Where the arguments and the variables begin and end in memory.
_BOUNDS = [int(each) for each in _STAT[45:49]]

_command_status = []


def serve():
    """Answer requests until stdin ends. This returns only in a fork, with what it is to run."""
    requests = socket.socket(fileno=os.dup(0))
    while True:
        text, descriptors, *_ = socket.recv_fds(requests, 2**17, 4)
        if not text:
            sys.exit()
        request, (answer, *streams) = json.loads(text), descriptors
        if "pid" in request:
            found = os.waitid(os.P_PID, request["pid"], request["options"])
            os.write(answer, json.dumps(found and [found.si_code, found.si_status]).encode())
        elif os.fork() == 0:
            requests.close()
            inherit(request)
            show_in_proc(request)
            take_streams(streams, request["is_unbuffered"])
            os.write(answer, b"%d" % os.getpid())
            os.close(answer)
            return request
        for each in descriptors:
            os.close(each)


def inherit(request):
    """Take on what a child of the test would have."""
    if request["has_own_session"]:
        os.setsid()
    os.chdir(request["folder"])
    os.umask(request["umask"])
    os.sched_setaffinity(0, request["cpus"])
    for limit in _LIMITS:
        resource.setrlimit(limit, resource.prlimit(_TEST, limit))
    os.environ.clear()
    os.environ.update(request["environment"])


def show_in_proc(request):
    """Write over the arguments and the variables of the server, which has spare room in both."""
    variables = [f"{name}={value}" for name, value in request["environment"].items()]
    for words, start, end in ((request["command"], *_BOUNDS[:2]), (variables, *_BOUNDS[2:])):
        ctypes.memmove(start, os.fsencode("\0".join(words)).ljust(end - start, b"\0"), end - start)
    with open("/proc/self/comm", "w") as comm:
        comm.write(request["name"])


def take_streams(descriptors, is_unbuffered):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, buffering = getattr(sys, name), 0 if is_unbuffered and number else -1
        buffer = open(number, "wb" if number else "rb", buffering, closefd=False)  # noqa: SIM115
        new = io.TextIOWrapper(buffer, old.encoding, old.errors, "\n", number == 2, is_unbuffered)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def run(program):
    # Importing it sets a variable.
    importlib.reload(gpuselect)
    sys.argv, sys.orig_argv = program["argv"], program["command"]
    sys.path[0] = program["search_first"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        exec(compile(program["code"], "<string>", "exec"), vars(main))
    except SystemExit as exit:
        if program["name"] == "gpuselect" and isinstance(exit.code, int):
            _command_status.append(exit.code)
        raise


@atexit.register
def end_command():
    """This runs last. Taking all the modules apart would cost more than most commands do."""
    for status in _command_status:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    gc.disable()
    import_package()
    for name in _PRELOADED:
        importlib.import_module(name)
    # Each fork would otherwise copy all of this memory to collect its garbage.
    gc.freeze()
    gc.enable()
    run(serve())
