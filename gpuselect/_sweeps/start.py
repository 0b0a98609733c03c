"""Starting a submitted job that has been granted its GPUs."""

import contextlib
import os
from typing import NamedTuple

from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.commit import change_claim
from gpuselect._claims.job_processes import tag_process
from gpuselect._devices.gpu import capacity, name_gpus
from gpuselect._jobs.preemptible import wrap_command
from gpuselect._messages import say
from gpuselect._pinning.pin import pin_variables
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._records import Command
from gpuselect._scheduling.request import Request
from gpuselect._sweeps import host_lock
from gpuselect._sweeps.auto_memory import framework_variables
from gpuselect._sweeps.context import pass_on, take_cpus
from gpuselect._sweeps.deferred import record_deferred_cancellation
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.lines import command_for
from gpuselect._sweeps.parent_shell import ParentShell
from gpuselect._sweeps.submission import Submission

# gpuselect may be missing for a moment, as during an upgrade. This program then tells the journal,
# which is descriptor 3, that the job has not begun, so that the dispatcher tries it again later.
_PREEMPTIBLE_START = """\
import importlib, json, os, sys
sys.path[:] = json.loads(sys.argv[1])
os.set_inheritable(3, False)
try:
    sys.exit(importlib.import_module(sys.argv[2]).main(sys.argv[3:]))
except (ImportError, SyntaxError, OSError) as error:
    text = f"a preemptible job could not be set up ({error}); it will be tried again"
    event = {"event": "not begun", "job": sys.argv[3], "shell": os.getppid(), "text": text}
    os.write(3, ("\\n" + json.dumps(event) + "\\n").encode())
    sys.exit(75)
"""


class Started(NamedTuple):
    grant: Grant
    shell: ParentShell


def start_job(
    submission: Submission, job: Job, grant: Grant, request: Request, claimant: Claimant
) -> Started | None:
    """None if the job was cancelled meanwhile. Unless it has started, the claim is released.

    The start is in the journal before the command is let go, so no job can ever run twice.
    """
    order = submission.order
    command = command_for(job.command, order.shell) if isinstance(job.command, str) else job.command
    with contextlib.ExitStack() as undo:
        undo.callback(grant.files.release)
        record_deferred_cancellation(submission)
        # Python would keep what the job prints from its log, and lose it if the job is ended.
        environment = {"PYTHONUNBUFFERED": "1", **grant.environment}
        if order.auto_memory:
            is_last_resort = bool(job.outgrown) and request.memory is None
            environment |= framework_variables(environment, is_last_resort)
        environment |= pin_variables(grant, request, claimant, command)
        if request.preemptible:
            command = wrap_command(command, grant, _PREEMPTIBLE_START)
        # The job inherits its CPUs and its memory policy from this thread.
        take_cpus(order.inheritance)
        placement = placement_of(grant, request, tell=say)
        environment |= placement.variables
        kept_open = [*grant.files.descriptors(), *host_lock.held]
        with contextlib.ExitStack() as unbind:
            unbind.callback(bind_caller(placement, tell=say))
            shell = ParentShell(submission, job, command, environment, kept_open)
        undo.callback(shell.abandon)
        pass_on(order.inheritance, shell.process.pid)
        tag_process(shell.process.pid, job.id)
        holder = Command(shell.process)
        grant.files.record = grant.record._replace(holder=holder)
        change_claim(grant.files.folder, job.id, holder=holder, is_measured=order.auto_memory)
        submission.record(
            "start",
            job=job.id,
            process=shell.process,
            parent=shell.shell,
            claims_folder=grant.files.folder.path,
            gpus=grant.record.gpus,
            gpu_names=name_gpus(grant.gpus),
            budget=grant.record.largest_budget(),
            capacity=min(filter(None, map(capacity, grant.gpus)), default=None),
            log_offset=os.path.getsize(submission.log(job)),
        )
        if job.attempt is None or job.attempt.shell != shell.shell:
            return None
        undo.pop_all()
    if job.attempts > 1:
        say(f"attempt {job.attempts} begins")
    shell.run()
    return Started(grant, shell)
