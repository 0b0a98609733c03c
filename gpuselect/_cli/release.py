"""End this shell's claim and print the exports that undo it, or end any claim of yours by its ID.

No process is signalled: a job that still runs goes on without a claim.

examples:
  eval "$(gpuselect release)"
  gpuselect release 3fa91c07
"""

import argparse
import os
from collections.abc import Sequence

from gpuselect._claims.acquire import finish
from gpuselect._claims.look import visit
from gpuselect._claims.wording import name_holder
from gpuselect._cli.shell_flags import add_shell_flags, read_shell
from gpuselect._config import load_settings
from gpuselect._devices.backend import find_backend
from gpuselect._errors import UsageError
from gpuselect._jobs import hook
from gpuselect._jobs.shell import assignments
from gpuselect._messages import say
from gpuselect._store.lease import remove_files
from gpuselect._store.record import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="as `gpuselect status` shows it")
    add_shell_flags(parser)


def main(options: argparse.Namespace) -> int:
    shell, syntax = read_shell(options)
    undo = hook.read_undo(shell)
    settings = load_settings(options.machine)
    with visit(find_backend(None, settings.machine).read(), settings) as (folder, found):
        if options.id is None:
            entered = (each for each in found.claims if undo and each.id == undo.claim_id)
            claim = hook.hook_of(shell, undo, found.claims) or next(entered, None)
        else:
            claim = _named(options.id.strip().lower(), found.claims)
        if claim and claim.uid != os.geteuid():
            raise UsageError(
                f"claim {claim.id} is held by {name_holder(claim)}; only they can end it"
            )
        if claim and folder:
            ranks = [
                each for each in found.claims if each.seat is not None and each.outer[0] == claim.id
            ]
            for each in (*ranks, claim):
                finish(folder, each)
            if claim.kind in ("reservation", "gang"):
                remove_files(folder, claim)
    if undo and (options.id is None or (claim and claim.id == undo.claim_id)):
        hook.restore_cpus(undo, shell)
        print(assignments(undo.variables, syntax), end="")
    elif claim is None:
        say("this shell holds no claim; to end another, give its ID from `gpuselect status`")
    return 0


def _named(claim_id: str, claims: Sequence[Record]) -> Record:
    for claim in claims:
        if claim.id == claim_id:
            return claim
    raise UsageError(f"there is no claim {claim_id!r}; it may have ended, see `gpuselect status`")
