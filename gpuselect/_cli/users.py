"""The --user flag."""

import argparse
import pwd

from gpuselect._errors import UsageError
from gpuselect._messages import nearest


def add_user_flag(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("-u", "--user", metavar="NAME|UID", help=f"show only this user's {what}")


def read_user(options: argparse.Namespace) -> int | None:
    """The ID of the user that --user names."""
    if options.user is None:
        return None
    name = options.user.strip()
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        if name.isdecimal() and len(name) <= 10:
            return int(name)
    meant = nearest(name, (account.pw_name for account in pwd.getpwall()))
    remedy = f"did you mean {meant!r}?" if meant else "give an account's name or number"
    raise UsageError(f"--user: there is no user {name!r}", remedy)
