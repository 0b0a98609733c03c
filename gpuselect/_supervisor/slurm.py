"""Reaching the tasks of `srun` that are not among a job's processes, such as those on other nodes.

`srun` answers SIGTERM by killing its tasks, so they could not save their work.
"""

import contextlib
import os
import re
from collections.abc import Collection, Sequence

from gpuselect import _processes
from gpuselect._accounts import as_user
from gpuselect._processes import Process

LAUNCHER, TASKS = "srun", "SLURM_STEP_NUM_TASKS"
_PATIENCE = 3.0


def signal_distant_tasks(processes: Sequence[Process], ranks: Collection[Process]) -> list[Process]:
    """Have Slurm send SIGTERM to such tasks. Returns their launchers, which are to be waited for.

    `ranks` are those of the launches that are wholly here.
    """
    launchers = [each for each in processes if _processes.program_name(each.pid) == LAUNCHER]
    if not launchers:
        return []
    environments = (_processes.environment(each.pid) for each in ranks)
    here = {f"{each.get('SLURM_JOB_ID')}.{each.get('SLURM_STEP_ID')}" for each in environments}
    host, signalled = re.escape(os.uname().nodename.partition(".")[0]), []
    for launcher in launchers:
        steps = _ask(launcher, "scontrol", "--oneliner", "show", "step") or ""
        step = re.search(rf"StepId=(\S+) .*SrunHost:Pid={host}(\.\S*)?:{launcher.pid}\b", steps)
        is_distant = step and step[1] not in here
        if step and is_distant and _ask(launcher, "scancel", "--signal=TERM", step[1]) is not None:
            signalled.append(launcher)
    return signalled


def _ask(launcher: Process, *command: str) -> str | None:
    """Run one of Slurm's commands as the launcher itself would. None if it fails."""
    import subprocess

    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if (uid := _processes.owner(launcher.pid)) is not None:
            output: str = subprocess.check_output(
                command,
                env=_processes.environment(launcher.pid),
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                errors="replace",
                timeout=_PATIENCE,
                **as_user(uid),
            )
            return output
    return None
