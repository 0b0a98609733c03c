"""Where messages go in a dispatcher: each thread's to the log of the job that it works for."""

import contextlib
import io
import os
import sys
import threading
import traceback
from collections.abc import Iterator

from gpuselect._errors import GpuSelectError
from gpuselect._sweeps.folder import append_to_log

_of_thread = threading.local()


class _Router(io.TextIOBase):
    def write(self, text: str) -> int:
        if log := getattr(_of_thread, "log", None):
            append_to_log(log, text.encode(errors="backslashreplace"))
        return len(text)


def route_messages() -> None:
    """From now on stderr goes nowhere, except inside `messages_to`."""
    sys.stderr = _Router()
    sys.excepthook = lambda _kind, error, _trace: report_bug(error)


@contextlib.contextmanager
def messages_to(log: str | None) -> Iterator[None]:
    before, _of_thread.log = getattr(_of_thread, "log", None), log
    try:
        yield
    finally:
        _of_thread.log = before


def report_if_bug(error: BaseException) -> None:
    if not isinstance(error, OSError | GpuSelectError | ImportError):
        report_bug(error)


def report_bug(error: BaseException) -> None:
    """Write the traceback to the dispatcher's own log."""
    with contextlib.suppress(OSError):
        os.write(2, "".join(traceback.format_exception(error)).encode(errors="backslashreplace"))
