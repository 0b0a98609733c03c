"""End this shell's claim and print the exports that undo it, or end a claim by its ID.

No process is signalled. This shell's background jobs keep its claim, unless you give the ID. A
request that is still waiting is withdrawn. Root may end anyone's, and ends a drain this way.

examples:
  eval "$(gpuselect release)"
  gpuselect release 3fa91c07
"""

import argparse
import os
import sys

from gpuselect._claims.lookup import find_by_id, refuse_if_not_own
from gpuselect._claims.planning import read_waiters
from gpuselect._claims.release import release, withdraw_request
from gpuselect._cli.flags import read_site
from gpuselect._cli.shell_flags import add_shell_flags, read_shell
from gpuselect._errors import UsageError
from gpuselect._jobs import hook
from gpuselect._jobs.shell import assignments, how_to_evaluate
from gpuselect._messages import say
from gpuselect._processes import user_name
from gpuselect._records import ClaimRecord, Ending, Unknown, Waiter
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents
from gpuselect._supervisor.telling import announce, released_message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "id", nargs="?", metavar="ID", help="as `gpuselect status` shows it, or its beginning"
    )
    add_shell_flags(parser)


def main(options: argparse.Namespace) -> int:
    shell, syntax = read_shell(options)
    undo = hook.read_undo(shell)
    with read_site(options).visit() as (folder, contents):
        found: ClaimRecord | Waiter | None
        if options.id is None:
            entered = (each for each in contents.claims if undo and each.id == undo.claim_id)
            found = hook.hook_of(shell, undo, contents) or next(entered, None)
        else:
            found = _named(options.id, folder, contents)
        if found and folder:
            refuse_if_not_own(found, "end")
            if isinstance(found, Waiter):
                withdraw_request(folder, contents, found)
            elif found.pause and found.pause.step:
                raise UsageError(
                    f"claim {found.id} is paused, and without it the job could never go on",
                    f"use `gpuselect resume {found.id}` first, or `gpuselect cancel {found.id}`",
                )
            elif options.id is None and hook.leave_to_background_jobs(folder, contents, found):
                say(f"this shell's background jobs keep claim {found.id} until they end")
            else:
                _release(folder, contents, found)
    if undo and (options.id is None or (found and found.id == undo.claim_id)):
        hook.restore_cpus(undo, shell)
        if sys.stdout.isatty():
            say(
                "this shell has left its claim, but still has its mask, and would use those GPUs "
                f"without a claim; to undo that, run {how_to_evaluate(['release'], syntax)}"
            )
        else:
            print(assignments(undo.variables, syntax), end="")
    elif found is None:
        say("this shell holds no claim; to end another, give its ID from `gpuselect status`")
    return 0


def _release(folder: Folder, contents: Contents, claim: ClaimRecord) -> None:
    reason = "released"
    if claim.uid not in (None, os.geteuid()):
        reason += f" by {user_name(os.geteuid())}"
        announce(folder, [claim], (), Ending(reason, released_message(claim, reason)))
    release(folder, contents, claim, reason)


def _named(typed: str, folder: Folder | None, contents: Contents) -> ClaimRecord | Waiter:
    live: list[ClaimRecord | Waiter] = [*contents.claims, *contents.paused, *contents.drains]
    live += read_waiters(folder, contents)
    found = find_by_id(typed, live)
    if found is None and typed.strip().lower() in contents.unrecorded:
        return ClaimRecord(typed.strip().lower(), None, Unknown(), ())
    if found is None:
        from gpuselect._cli.submitted import refuse_if_submitted

        refuse_if_submitted(typed, live, "a live claim")
        raise UsageError(
            f"there is no claim {typed!r}, and no such request waits",
            "it may have ended, see `gpuselect status`",
        )
    return found
