"""Warnings that point at the user's own line of code."""

import functools
import sys
import warnings
from collections.abc import Callable

_OURS = ("gpuselect.", "contextlib")


def warn_caller(message: str) -> None:
    warning_for_caller()(message)


def warning_for_caller() -> Callable[[str], None]:
    """A function that warns about the present line, even later and from another thread."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame = frame.f_back
    return functools.partial(
        warnings.warn_explicit,
        category=RuntimeWarning,
        filename=frame.f_code.co_filename,
        lineno=frame.f_lineno,
        module=frame.f_globals.get("__name__", "<string>"),
        registry=frame.f_globals.setdefault("__warningregistry__", {}),
    )
