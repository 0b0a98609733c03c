"""The calling thread's NUMA memory policy. New threads and programs that it starts inherit it.

libnuma is often not installed, so this makes the two system calls itself.
"""

import ctypes
import errno
import os
from collections.abc import Collection

# set_mempolicy and get_mempolicy, by processor.
_SYSTEM_CALLS = {"x86_64": (238, 239), "aarch64": (237, 236), "ppc64le": (261, 260)}
_DEFAULT, _PREFERRED, _PREFERRED_MANY = 0, 1, 5
_MOST_NODES = 1024
_NodeMask = ctypes.c_ulong * (_MOST_NODES // 64)


def nodes_in_force() -> frozenset[int] | None:
    """The nodes that the present policy names, or None under the default policy."""
    mode, mask = ctypes.c_int(), _NodeMask()
    _call(1, ctypes.byref(mode), mask, _MOST_NODES, 0, 0)
    if mode.value == _DEFAULT:
        return None
    return frozenset(node for node in range(_MOST_NODES) if mask[node // 64] >> node % 64 & 1)


def prefer(nodes: Collection[int]) -> None:
    """Take memory from these nodes while they have some, and from the others after that."""
    if max(nodes) >= _MOST_NODES:
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    mask = _NodeMask()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    # The kernel reads one bit fewer than it is told to.
    _call(0, _PREFERRED if len(nodes) == 1 else _PREFERRED_MANY, mask, _MOST_NODES + 1)


def reset() -> None:
    _call(0, _DEFAULT, 0, 0)


def _call(which: int, *arguments: object) -> None:
    numbers = _SYSTEM_CALLS.get(os.uname().machine)
    if numbers is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    words = [ctypes.c_long(n) if isinstance(n, int) else n for n in (numbers[which], *arguments)]
    if ctypes.CDLL(None, use_errno=True).syscall(*words) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
