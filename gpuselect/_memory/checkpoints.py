"""One-line memory reports that can stay in a program, since they cost nothing while off."""

import logging
import os
import sys
import threading
from typing import TextIO

from gpuselect._errors import DriverError, NoSuchGpuError, UsageError
from gpuselect._memory.readings import MemoryReading, read_memory
from gpuselect._messages import printable, say, say_once
from gpuselect._ranks.launchers import detect_rank
from gpuselect._units import format_size

VARIABLE = "GPUSELECT_CHECKPOINTS"

Destination = logging.Logger | logging.LoggerAdapter | TextIO | None  # type: ignore[type-arg]

# None means that the environment variable decides.
_enabled: bool | None = None
_destination: Destination = None
_last_used: dict[str, int | None] = {}
_lock = threading.Lock()


def enable_memory_checkpoints(enabled: bool = True, *, to: Destination = None) -> None:
    """Turn checkpoints on or off. They go to a logger at INFO, a text stream, or stderr."""
    global _enabled, _destination
    if not isinstance(enabled, int):
        raise UsageError(f"{enabled!r} is not True or False", "give a logger or stream as to=...")
    _check(to)
    _enabled, _destination = bool(enabled), to


def memory_checkpoint(
    label: str = "", *, force: bool = False, to: Destination = None
) -> MemoryReading | None:
    """Log the current GPU's memory, and its change since the last checkpoint.

    Returns the reading, or None if checkpoints are off or there is no GPU.
    """
    if not (force or _is_enabled()):
        return None
    _check(to)
    try:
        reading = read_memory()
    except NoSuchGpuError:
        return None
    except DriverError as error:
        # A failed log line must not end the job.
        say_once(f"memory checkpoints are skipped: {error}")
        return None
    with _lock:
        before = _last_used.get(reading.gpu.uuid)
        _last_used[reading.gpu.uuid] = reading.used

    caller = sys._getframe(1)
    place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    if rank := detect_rank(os.environ):
        place += f", rank {rank.rank}"
    line = f"{label or 'checkpoint'} ({place}) {reading}"
    if before is not None and reading.used is not None:
        change = reading.used - before
        line += f"; change {'-' if change < 0 else '+'}{format_size(abs(change))}"
    _write(printable(line), _destination if to is None else to)
    return reading


def _is_enabled() -> bool:
    if _enabled is not None:
        return _enabled
    return os.environ.get(VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


def _check(to: object) -> None:
    is_logger = isinstance(to, logging.Logger | logging.LoggerAdapter)
    if not (to is None or is_logger or hasattr(to, "write")):
        raise UsageError(f"checkpoints cannot go to {to!r}", "give a logger or an open text file")


def _write(line: str, to: Destination) -> None:
    if to is None:
        say(line)
    elif isinstance(to, logging.Logger | logging.LoggerAdapter):
        # stacklevel makes the log record name the file and line of the checkpoint.
        to.info("%s", line, stacklevel=3)
    else:
        to.write(line + "\n")
        # Flush at once, so that the last line before a crash is not lost.
        to.flush()
