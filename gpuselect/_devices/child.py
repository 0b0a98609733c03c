"""Calling a function in a fresh Python, for questions that would start CUDA in the caller."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from gpuselect._detaching import python_command
from gpuselect._errors import DriverError, GpuSelectError


def ask(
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
    """The child's side of `ask`."""
    module, function, arguments = call

    try:
        result = getattr(import_module(module), function)(*json.loads(arguments))
    except GpuSelectError as error:
        sys.exit(error.cause)
    # Drivers print too, so the answer gets the last line to itself.
    sys.stdout.write("\n" + json.dumps(result))
    sys.stdout.flush()
