"""Submitting jobs from Python, and finding them again."""

import math
import numbers
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, Unpack

from gpuselect._base.config import MACHINE_VARIABLE, has_unfinished_jobs, load_usable_settings
from gpuselect._base.errors import UsageError
from gpuselect._base.interrupts import uninterrupted
from gpuselect._base.units import TimeDelta, parse_duration
from gpuselect._claims.site import Site
from gpuselect._scheduling.request import RequestOptions, whole_number
from gpuselect._sweeps.cancelling import cancel
from gpuselect._sweeps.context import refuse_if_too_large
from gpuselect._sweeps.failures import error_of
from gpuselect._sweeps.folder import own_folder
from gpuselect._sweeps.job import Dependencies
from gpuselect._sweeps.lines import check_commands
from gpuselect._sweeps.selection import (
    Chosen,
    JobIndex,
    all_jobs,
    find_jobs,
    follow,
    note_reported,
    shown_state,
    tell_of_trouble,
)
from gpuselect._sweeps.steps import as_dependencies
from gpuselect._sweeps.submitting import check_programs, make_order, queue
from gpuselect._sweeps.updating import retry, submissions_for_retry
from gpuselect._sweeps.wake import revive_dispatchers


class SubmittedJob:
    """A job that `submit` or `submit_all` has queued. It runs on if this process ends."""

    def __init__(self, chosen: Chosen) -> None:
        self._chosen = chosen

    def __repr__(self) -> str:
        return f"<SubmittedJob {self.id}>"

    @property
    def id(self) -> str:
        return self._chosen.job.id

    @property
    def command(self) -> str:
        """Its shell line, or its program and arguments as one."""
        return self._chosen.job.command_line()

    @property
    def error(self) -> str | None:
        """The last error in its log, or why it was ended. None while all is well."""
        self._refresh()
        return error_of(self._chosen)

    @property
    def log(self) -> str:
        """The path of its output. The file exists once the job has started."""
        return self._chosen.log()

    @property
    def state(self) -> str:
        """One of queued, running, paused, done, failed, cancelled and lost."""
        self._refresh()
        return shown_state(self._chosen.job)

    @property
    def exit_status(self) -> int | None:
        """None until it has ended, and if it was lost or never started."""
        self._refresh()
        return self._chosen.job.exit_status

    def wait(self, timeout: float | str | TimeDelta | None = None) -> int | None:
        """Return its exit status, 0 only if it is done. After `timeout`, raise TimeoutError."""
        deadline = math.inf if timeout is None else time.monotonic() + parse_duration(timeout)
        submission, job = self._chosen
        self._refresh()
        with own_folder():
            for _ in follow([submission]):
                if job.is_finished() or time.monotonic() >= deadline:
                    break
                tell_of_trouble([submission])
        if not job.is_finished():
            raise TimeoutError(f"job {job.id} is still {job.state}; wait again, or cancel it")
        note_reported([self._chosen])
        # A job that saved its work when it was ended has exited with 0, but has not succeeded.
        return 1 if job.exit_status == 0 and job.state != "done" else job.exit_status

    def cancel(self) -> None:
        """End or withdraw it, as `gpuselect cancel` does. A job that has ended stays as it is."""
        cancel_sweep([self])

    def retry(self) -> None:
        """Queue it again once it has ended, as `gpuselect retry` does."""
        with own_folder() as folder:
            submissions = submissions_for_retry(folder, [self.id])
            chosen = JobIndex(submissions).find(self.id)
            blocked = retry(folder, submissions, chosen)[1]
        if reason := blocked.get(chosen[0].submission):
            raise UsageError(f"job {self.id} is not queued again: {reason}", "retry that job")

    def _refresh(self) -> None:
        with own_folder():
            self._chosen.submission.refresh()


def cancel_sweep(handles: Sequence[SubmittedJob]) -> None:
    """Cancel jobs of one submission together, so that none starts on the GPU of another."""
    order = handles[0]._chosen.submission.order
    handles[0]._refresh()
    if unfinished := [each._chosen for each in handles if not each._chosen.job.is_finished()]:
        settings = load_usable_settings(order.environment.get(MACHINE_VARIABLE))
        site = Site.of(settings, order.request["backend"])
        with site.visit() as (folder, _):
            cancel(unfinished, [], folder, site)


def jobs(*ids: str, label: str | None = None) -> list[SubmittedJob]:
    """Your submitted jobs that match, as `gpuselect jobs` lists them."""
    if wrong := [each for each in ids if not isinstance(each, str)]:
        raise UsageError(f"{wrong[0]!r} is not an ID", "give each ID as text, as in jobs(*ids)")
    if has_unfinished_jobs():
        revive_dispatchers()
    with own_folder() as folder:
        chosen = find_jobs(folder, ids) if ids else all_jobs(folder.submissions())
    return [SubmittedJob(each) for each in chosen if label in (None, each.submission.label)]


# A shell line, or a program and its arguments.
CommandLike: TypeAlias = "str | Sequence[str | os.PathLike[str] | float]"
JobsLike: TypeAlias = "SubmittedJob | str | Iterable[SubmittedJob | str] | None"


class SubmitOptions(RequestOptions, total=False):
    """The flags of `gpuselect submit`, as keywords. docs/sweeps.md says what each means."""

    gpus: int | None
    after: JobsLike
    after_any: JobsLike
    retries: int | None
    jobs: int | None
    requeue: bool
    mps: bool
    wait: bool
    machine: str | None
    hosts: str | Iterable[str] | None


def submit(command: CommandLike, **options: Unpack[SubmitOptions]) -> SubmittedJob:
    """Queue one job. A string is a shell line, and a list is a program with its arguments."""
    return submit_all([command], **options)[0]


def submit_all(
    commands: Iterable[CommandLike], **options: Unpack[SubmitOptions]
) -> list[SubmittedJob]:
    """Queue a job for each command, as one sweep."""
    if isinstance(commands, str | bytes) or not isinstance(commands, Iterable):
        raise UsageError("submit_all takes a list of commands", "for one command, call submit")
    checked = check_commands(map(_as_command, commands), whole_number(options.get("gpus")) != 0)
    words: dict[str, Any] = dict(options)
    waits, machine = words.pop("wait", False), words.pop("machine", None)
    own = {key: words.pop(key, None) for key in ("gpus", "retries", "jobs", "hosts")}
    own |= {key: _dependencies(words.pop(key, None)) for key in ("after", "after_any")}
    own |= {key: bool(words.pop(key, False)) for key in ("requeue", "mps")}
    order = make_order(words, str, **own, machine=machine and str(machine))
    check_programs(
        [each for each in checked if isinstance(each, list)], order, "gpuselect.submit({})"
    )
    refuse_if_too_large(order, checked)
    if has_unfinished_jobs():
        revive_dispatchers()
    with uninterrupted():
        handles = list(map(SubmittedJob, all_jobs([queue(order, checked)])))
    for handle in handles if waits else ():
        handle.wait()
    return handles


def _as_command(command: object) -> str | list[str]:
    if isinstance(command, str):
        return command
    if isinstance(command, os.PathLike):
        command = [command]
    if isinstance(command, bytes) or not isinstance(command, Iterable):
        raise UsageError(
            f"{command!r} is not a command", "give a shell line, or a list of arguments"
        )
    return list(map(_as_argument, command))


def _as_argument(argument: object) -> str:
    if isinstance(argument, str | bytes | os.PathLike):
        return os.fsdecode(argument)
    if isinstance(argument, numbers.Number):
        return str(argument)
    raise UsageError(
        f"{argument!r} cannot be a program's argument", "give text, a path or a number"
    )


def _dependencies(jobs: object) -> Dependencies:
    if jobs is None:
        return {}
    items = list(jobs) if isinstance(jobs, Iterable) and not isinstance(jobs, str) else [jobs]
    if wrong := [each for each in items if not isinstance(each, SubmittedJob | str)]:
        raise UsageError(f"a job cannot wait for {wrong[0]!r}", "give a SubmittedJob or an ID")
    chosen = [each._chosen for each in items if isinstance(each, SubmittedJob)]
    if typed := [each for each in items if isinstance(each, str)]:
        with own_folder() as folder:
            chosen += find_jobs(folder, typed)
    return as_dependencies(chosen)
