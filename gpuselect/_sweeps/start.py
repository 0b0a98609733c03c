"""Starting a submitted job that has been granted its GPUs."""

import contextlib
import os
from typing import NamedTuple

from gpuselect._claims.claimant import Claimant, Grant
from gpuselect._claims.commit import change_claim
from gpuselect._claims.job_processes import tag_process
from gpuselect._devices.gpu import capacity, name_gpus
from gpuselect._messages import say
from gpuselect._pinning.pin import pin_variables
from gpuselect._pinning.placement import bind_caller, placement_of
from gpuselect._records import Command
from gpuselect._scheduling.request import Request
from gpuselect._sweeps.auto_memory import framework_variables
from gpuselect._sweeps.context import pass_on, take_cpus
from gpuselect._sweeps.job import Job
from gpuselect._sweeps.parent_shell import ParentShell
from gpuselect._sweeps.submission import Submission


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
    command = [order.shell, "-c", job.command] if isinstance(job.command, str) else job.command
    with contextlib.ExitStack() as undo:
        undo.callback(grant.files.release)
        environment = dict(grant.environment)
        if order.auto_memory:
            is_last_resort = bool(job.outgrown) and request.memory is None
            environment |= framework_variables(environment, is_last_resort)
        environment |= pin_variables(grant, request, claimant, command)
        if request.preemptible:
            from gpuselect._jobs.preemptible import wrap_command

            command = wrap_command(command, grant)
        # The job inherits its CPUs and its memory policy from this thread.
        take_cpus(order.inheritance)
        placement = placement_of(grant, request, tell=say)
        environment |= placement.variables
        with contextlib.ExitStack() as unbind:
            unbind.callback(bind_caller(placement, tell=say))
            shell = ParentShell(submission, job, grant.files.descriptors())
        undo.callback(shell.abandon)
        pass_on(order.inheritance, shell.process.pid)
        tag_process(shell.process.pid, job.id)
        grant.files.record = grant.record._replace(holder=Command(shell.process))
        change_claim(grant.files.folder, grant.record)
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
    shell.run(command, environment)
    return Started(grant, shell)
