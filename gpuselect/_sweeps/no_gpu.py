"""Jobs that need no GPU. They have no claim, and take turns only on the processors."""

import contextlib
import json
import math
import os
import select
import threading
from collections.abc import Callable, Iterable, Mapping

from gpuselect import _processes
from gpuselect._claims.fence import changed, values_in
from gpuselect._devices.backend import NO_GPU_MASKS
from gpuselect._messages import say
from gpuselect._records import TimeLimit
from gpuselect._settings import Settings
from gpuselect._supervisor.ending import end_jobs
from gpuselect._supervisor.limits import Limits
from gpuselect._sweeps.attempts import RunningAttempt
from gpuselect._sweeps.job_variables import HIDDEN_MASKS_VARIABLE, JOB_VARIABLE
from gpuselect._sweeps.submission import Submission
from gpuselect._units import parse_duration


def hide_gpus(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that show a job no GPU."""
    return NO_GPU_MASKS | {HIDDEN_MASKS_VARIABLE: json.dumps(values_in(environment, NO_GPU_MASKS))}


def with_gpus_shown(environment: Mapping[str, str]) -> dict[str, str]:
    """What such a job submits may use all the GPUs that its own submitter could see."""
    before = json.loads(environment.get(HIDDEN_MASKS_VARIABLE, "{}"))
    # A mask that the job has set itself stays.
    hidden = [name for name in before if environment.get(name) == NO_GPU_MASKS.get(name)]
    return changed(environment, values_in(before, hidden) | {HIDDEN_MASKS_VARIABLE: None})


class Processors:
    """Keeps a dispatcher's jobs without GPUs to one for each processor, unless they have --jobs."""

    def __init__(self, submissions: Callable[[], Iterable[Submission]]) -> None:
        self._submissions = submissions
        # Held from `has_room` until the job has started.
        self.lock = threading.Lock()

    def has_room(self, submission: Submission) -> bool:
        if (group := group_of(submission)) is None:
            return True
        rivals = (each for each in self._submissions() if each.running and group_of(each) == group)
        return sum(len(each.running) for each in rivals) < len(submission.order.inheritance["cpus"])


def group_of(submission: Submission) -> str | None:
    """Submissions of one group count their jobs together. None if this one is not counted.

    What a job submits is a group of its own, since that job may be waiting for it.
    """
    if submission.order.needs_gpus or submission.most_at_once:
        return None
    return submission.order.environment.get(JOB_VARIABLE, "")


class NoGpuSupervisor:
    """All there is to enforce is the job's own time limit, which `update` may change."""

    def __init__(self, attempt: RunningAttempt) -> None:
        self._attempt = attempt
        self._limits = Limits(Settings(), say)

    def run(self) -> None:
        attempt, poller = self._attempt, select.poll()
        with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as files:
            descriptor = _processes.open_pidfd(attempt.stored.process.pid)
            files.callback(os.close, descriptor)
            poller.register(descriptor, select.POLLIN)
            while attempt.runs():
                poller.poll(1000 * min(attempt.keep_up(), self._enforce_time()))

    def _enforce_time(self) -> float:
        """Returns the seconds until the time is up."""
        attempt = self._attempt
        began, time = attempt.stored.began, attempt.job.words.get("time")
        if began is None or time is None or attempt.stored.ended_for:
            return math.inf
        limit = TimeLimit(began.plus(parse_duration(time)), is_enforced=True)
        job = attempt.stored.as_claim(attempt.job.id, os.geteuid())
        job = job._replace(started=began.wall, began=began, time_limit=limit)
        if breach := self._limits.check(job, None):
            say(attempt.note_ending(breach).message)
            end_jobs([job], breach.grace)
        return self._limits.seconds_to_next_check(job)
