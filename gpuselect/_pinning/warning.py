"""Warnings that point at the user's own line of code."""

import sys
import warnings

_OURS = ("gpuselect.", "contextlib")


def warn_caller(message: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
