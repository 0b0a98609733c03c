"""Jobs that need no GPU. They take turns only on the processors."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping

from gpuselect._claims.fence import changed, values_in
from gpuselect._devices.no_gpu import HIDING
from gpuselect._sweeps.host_use import processor_quota
from gpuselect._sweeps.job_variables import HIDDEN_MASKS_VARIABLE, JOB_VARIABLE
from gpuselect._sweeps.submission import Submission


def hide_gpus(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that show a job no GPU."""
    return HIDING | {HIDDEN_MASKS_VARIABLE: json.dumps(values_in(environment, HIDING))}


def with_gpus_shown(environment: Mapping[str, str]) -> dict[str, str]:
    """What such a job submits may use all the GPUs that its own submitter could see."""
    before = json.loads(environment.get(HIDDEN_MASKS_VARIABLE, "{}"))
    # A mask that the job has set itself stays.
    hidden = [name for name in before if environment.get(name) == HIDING.get(name)]
    return changed(environment, values_in(before, hidden) | {HIDDEN_MASKS_VARIABLE: None})


class Processors:
    """Keeps a dispatcher's jobs without GPUs to one for each processor, unless they have --jobs."""

    def __init__(self, submissions: Callable[[], Iterable[Submission]]) -> None:
        self._submissions = submissions
        self._quota = max(1.0, processor_quota())
        # Held from `has_room` until the job has started.
        self.lock = threading.Lock()

    def has_room(self, submission: Submission) -> bool:
        if (group := group_of(submission)) is None:
            return True
        rivals = (each for each in self._submissions() if each.running and group_of(each) == group)
        most = min(len(submission.order.inheritance["cpus"]), self._quota)
        return sum(len(each.running) for each in rivals) < most


def group_of(submission: Submission) -> str | None:
    """Submissions of one group count their jobs together. None if this one is not counted.

    What a job submits is a group of its own, since that job may be waiting for it.
    """
    if submission.order.needs_gpus or submission.most_at_once:
        return None
    return submission.order.environment.get(JOB_VARIABLE, "")
