"""Guarding other claims against a Python claim, from the thread that samples it."""

import json
import subprocess
import sys

from gpuselect._claims.claimant import Grant
from gpuselect._claims.harm import END_REASONS, Guard, Harm
from gpuselect._detaching import python_command
from gpuselect._messages import say
from gpuselect._records import Ending
from gpuselect._settings import Settings
from gpuselect._store.format import encode_claim
from gpuselect._store.notes import mark_ending
from gpuselect._store.scan import scan


def make_guard(grant: Grant, settings: Settings) -> Guard:
    claim, folder, machine = grant.record, grant.files.folder, grant.machine

    def end(harm: Harm) -> None:
        say(harm.ending_message())
        ending = Ending(END_REASONS[harm.kind], cause=harm.kind)
        mark_ending(folder, [claim], scan(folder).claims, ending)
        # A process cannot see its own ending through, so another one does that.
        job = [claim.id, encode_claim(claim).decode(), json.dumps(harm.processes)]
        command = python_command("gpuselect._supervisor.python_ending", job)
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
        )

    # A command around it has a supervisor, which looks at the other GPUs for both.
    gpus = () if grant.outer and grant.outer.is_command else machine.gpus
    return Guard(
        claim, gpus, machine.backend, folder, settings, say, None if _has_prompt() else end
    )


def _has_prompt() -> bool:
    find_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return bool(sys.flags.interactive or hasattr(sys, "ps1") or (find_shell and find_shell()))
