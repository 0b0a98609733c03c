"""The command under other accounts."""

import os
import sys

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can take another account")

# The interpreter's files may be root's alone, so everything is loaded before the change of user.
_PROGRAM = """
import contextlib, difflib, importlib, io, os, pkgutil, pwd, sys, tomllib
import gpuselect, pynvml
from gpuselect._cli.main import main
from gpuselect._tables import Column, print_table

for module in pkgutil.walk_packages(gpuselect.__path__, "gpuselect."):
    if not module.name.endswith(("__main__", ".dask")):
        importlib.import_module(module.name)
with contextlib.suppress(pynvml.NVMLError):
    pynvml.nvmlInit()
print_table([Column("é")], [], file=io.StringIO())
b"".decode("utf-8-sig")

uid = int(sys.argv[1])
os.setgroups([])
os.setgid(uid)
os.setuid(uid)
# A change of user without an exec would leave /proc/self to root.
importlib.import_module("ctypes").CDLL(None).prctl(4, 1)
sys.exit(main(sys.argv[2:]))
"""


def as_user(uid, *arguments, prelude=""):
    return [sys.executable, "-c", prelude + _PROGRAM, str(uid), *map(str, arguments)]
