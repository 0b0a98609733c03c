"""Helper processes: those that outlive their caller, and those that answer one question."""

import contextlib
import ctypes
import gc
import json
import os
import signal
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from typing import Any

from gpuselect._base import proc
from gpuselect._base.errors import DriverError, GpuSelectError

_PROGRAM = (
    "import importlib, json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "sys.exit(importlib.import_module(sys.argv[2]).main(sys.argv[3:]))"
)


def detach(
    name: str, serve: Callable[[], object], keep: Collection[int], as_child: bool = False
) -> int:
    """Call `serve` in a fork that has this name in `ps`, and only these descriptors.

    Returns the child to `reap`. Unless `as_child`, that child only forks again and ends, so that a
    job which the caller becomes does not find a child that it never started.
    """
    if child := os.fork():
        return child
    try:
        os.setsid()
        if as_child or os.fork() == 0:
            _leave_caller(keep)
            take_name(name)
            serve()
    finally:
        os._exit(0)


def reap(child: int) -> None:
    # SIGCHLD may be ignored, and then there is nothing to wait for.
    with contextlib.suppress(ChildProcessError):
        os.waitpid(child, 0)


def _leave_caller(keep: Collection[int]) -> None:
    # The caller's garbage would close its files again, whatever has their numbers by then.
    gc.freeze()
    _forget_unfinished_imports()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.chdir("/")
    for descriptor, target in proc.open_files("self").items():
        # NVML closes what it has inherited when it is started again.
        if target and descriptor not in keep and not target.startswith("/dev/nvidia"):
            os.close(descriptor)
    # This fills the places of stdin, stdout and stderr.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.close(null)


def _forget_unfinished_imports() -> None:
    """A fork lacks the threads that began them, so importing those modules would wait for ever."""
    locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    for name in list(locks):
        if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
            del sys.modules[name]
    locks.clear()


def take_name(name: str) -> None:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as comm:
        comm.write(name)


def show_command_line(text: str) -> None:
    """A fork has its parent's command line, so a `pkill -f` for the parent would end it too."""
    # These two fields say where the arguments lie in memory. Python has its own copy of them.
    bounds = proc.read("self", "stat").rpartition(")")[2].split()[45:47]
    if len(bounds) == 2 and (size := int(bounds[1]) - int(bounds[0])) > 0:
        ctypes.memmove(int(bounds[0]), text.encode()[: size - 1].ljust(size, b"\0"), size)


def python_command(module: str, arguments: Sequence[str]) -> list[str]:
    """The command that calls `main(arguments)` of this module, in a Python like this one."""
    search_path = json.dumps([os.path.abspath(entry) for entry in sys.path])
    return [sys.executable, "-P", "-c", _PROGRAM, search_path, module, *arguments]


# Calling a function in a fresh Python, for questions that would start CUDA in the caller.


def ask_child(
    function: Callable[..., Any],
    *arguments: Any,
    environment: Mapping[str, str] | None = None,
    timeout: float = 60,
) -> Any:
    """Return function(*arguments) from a child, or raise DriverError. Values travel as JSON."""
    import subprocess

    call = [function.__module__, function.__name__, json.dumps(arguments)]
    child = subprocess.Popen(
        python_command(__name__, call),
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        output, complaints = child.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise DriverError(f"the driver did not answer within {timeout:g} s") from None
    finally:
        if child.returncode is None:
            child.kill()
            # A child that is stuck inside the driver may never die.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=2)
    if child.returncode != 0:
        complaint = complaints.strip().rpartition("\n")[2]
        raise DriverError(
            complaint or f"the process that called it ended with status {child.returncode}"
        )
    return json.loads(output.rpartition("\n")[2])


def main(call: list[str]) -> None:
    """The child's side of `ask_child`."""
    module, function, arguments = call

    try:
        result = getattr(import_module(module), function)(*json.loads(arguments))
    except GpuSelectError as error:
        sys.exit(error.cause)
    # Drivers print too, so the answer gets the last line to itself.
    sys.stdout.write("\n" + json.dumps(result))
    sys.stdout.flush()
