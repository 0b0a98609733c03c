"""The command under other accounts."""

import os
import sys
from pathlib import Path

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can take another account")

_PROGRAM = "\n" + Path(__file__).with_name("other_user.py").read_text()


def as_user(uid, *arguments, prelude=""):
    return [sys.executable, "-c", prelude + _PROGRAM, str(uid), *map(str, arguments)]
