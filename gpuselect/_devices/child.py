"""Calling a function in a fresh Python, for questions that would start CUDA in the caller."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

from gpuselect._errors import DriverError, GpuSelectError

_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]);"
    "from gpuselect._devices.child import answer; answer(*sys.argv[2:])"
)


def ask(
    function: Callable[..., Any],
    *arguments: Any,
    environment: Mapping[str, str] | None = None,
    timeout: float = 60,
) -> Any:
    """Return function(*arguments) from a child, or raise DriverError. Values travel as JSON."""
    import subprocess

    search_path = json.dumps([str(entry) for entry in sys.path])
    call = [function.__module__, function.__name__, json.dumps(arguments)]
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, search_path, *call],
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


def answer(module: str, function: str, arguments: str) -> None:
    """The child's side of `ask`."""
    from importlib import import_module

    try:
        result = getattr(import_module(module), function)(*json.loads(arguments))
    except GpuSelectError as error:
        sys.exit(str(error))
    # Drivers print too, so the answer gets the last line to itself.
    sys.stdout.write("\n" + json.dumps(result))
    sys.stdout.flush()
