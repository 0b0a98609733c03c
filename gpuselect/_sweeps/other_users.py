"""Acting as another user, which root does in order to cancel their submitted jobs."""

import contextlib
import os
from collections.abc import Iterator


@contextlib.contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """Root must not write where a user points it, and on NFS it cannot read their home folder."""
    if uid == os.geteuid():
        yield
        return
    groups, gid = os.getgroups(), os.getegid()
    try:
        os.setgroups([])
        os.setegid(_primary_group(uid))
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def _primary_group(uid: int) -> int:
    import pwd

    try:
        return pwd.getpwuid(uid).pw_gid
    except KeyError:
        return uid
