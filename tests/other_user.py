"""Turning a process of root into another user's. As a program: other_user.py UID ARGUMENTS."""

import contextlib
import ctypes
import importlib
import io
import os
import pkgutil
import sys

# These need large libraries, and no test uses them under another account.
_SKIPPED = ("__main__", ".dask", "_hosts.agents", "_hosts.cluster")
_SKIPPED += ("_hosts.dispatcher", "_hosts.scheduler", "_hosts.tasks", "_hosts.turns")
_IMPORTED_LATE = ("difflib", "hashlib", "pwd", "tomllib", "encodings.utf_8_sig")


def import_package():
    import gpuselect

    modules = (module.name for module in pkgutil.walk_packages(gpuselect.__path__, "gpuselect."))
    for name in (*modules, *_IMPORTED_LATE):
        if not any(part in name for part in _SKIPPED):
            importlib.import_module(name)


def load_everything():
    """The interpreter's files may be root's alone, so nothing can be imported after the change."""
    import pynvml

    from gpuselect._cli.tables import Column, print_table

    import_package()
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    print_table([Column("é")], [], file=io.StringIO())


def become_user(uid):
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    # A change of user without an exec would leave /proc/self to root.
    ctypes.CDLL(None).prctl(4, 1)


if __name__ == "__main__":
    load_everything()
    become_user(int(sys.argv[1]))
    sys.exit(importlib.import_module("gpuselect._cli.main").main(sys.argv[2:]))
