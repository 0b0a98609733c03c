"""Other accounts: their names and groups, and acting as one of them."""

import contextlib
import functools
import grp
import os
import pwd
import time
from collections.abc import Iterator
from typing import Any

# Asking a directory server takes time, and a long-lived process must still notice changes.
_SECONDS_REMEMBERED = 60


def names_of(uid: int) -> tuple[set[str], set[str]]:
    """The user's name and number, and those of the user's groups.

    The system's database decides, not a process's own groups, so that everyone agrees on them.
    """
    return _look_up(uid, time.monotonic() // _SECONDS_REMEMBERED)


@functools.lru_cache(maxsize=1024)
def _look_up(uid: int, _period: float) -> tuple[set[str], set[str]]:
    user, groups = {str(uid)}, set()
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(uid)
        user.add(account.pw_name)
        for gid in os.getgrouplist(account.pw_name, account.pw_gid):
            groups.add(str(gid))
            with contextlib.suppress(KeyError):
                groups.add(grp.getgrgid(gid).gr_name)
    return user, groups


@contextlib.contextmanager
def acting_as(uid: int) -> Iterator[None]:
    """Root must not write where a user points it, and on NFS it cannot read their home folder."""
    if uid == os.geteuid():
        yield
        return
    groups, gid = os.getgroups(), os.getegid()
    try:
        os.setgroups([])
        os.setegid(primary_group(uid))
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def as_user(uid: int) -> dict[str, Any]:
    """The keywords with which `subprocess` runs a program as this user."""
    if uid == os.geteuid():
        return {}
    return {"user": uid, "group": primary_group(uid), "extra_groups": []}


def primary_group(uid: int) -> int:
    try:
        return pwd.getpwuid(uid).pw_gid
    except KeyError:
        return uid
