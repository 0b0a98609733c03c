"""Recognising the processes that somebody types in: shells, notebooks and Python's prompt."""

import itertools
import os
import re
from collections.abc import Iterable

from gpuselect import _processes
from gpuselect._claims.job_processes import Membership
from gpuselect._processes import Process
from gpuselect._records import ClaimRecord

_KERNEL = re.compile(r"ipykernel(_launcher)?|ipython3?|marimo")


def has_prompt_in(claim: ClaimRecord, processes: Iterable[Process]) -> bool:
    """Whether a notebook or a prompt is among these processes, or above them in the claim."""
    membership = Membership([claim])
    above = (
        itertools.takewhile(
            lambda p: claim.id in membership.claims_of(p.pid), _processes.lineage(each.pid)
        )
        for each in processes
    )
    return any(map(_has_prompt, {each.pid for each in itertools.chain(*above)}))


def is_interactive_shell(pid: int) -> bool:
    return _processes.is_shell(pid) and _processes.has_job_control(pid)


def _has_prompt(pid: int) -> bool:
    if _processes.is_shell(pid):
        return is_interactive_shell(pid)
    words = [os.path.basename(each) for each in _processes.read(pid, "cmdline").split("\0")[:-1]]
    options = list(itertools.takewhile(lambda word: word.startswith("-"), words[1:]))
    if any(map(_KERNEL.fullmatch, words)):
        return True
    is_at_terminal = _processes.link(pid, "fd/0").startswith(("/dev/pts/", "/dev/tty"))
    has_no_script = len(options) + 1 == len(words) and is_at_terminal
    return "".join(words[:1]).startswith("python") and ("-i" in options or has_no_script)
