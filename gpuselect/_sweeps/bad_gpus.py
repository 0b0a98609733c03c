"""Keeping a sweep off a GPU on which its jobs fail at once.

Such a GPU is always the first to be free, so it would take the whole list and every retry.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gpuselect._sweeps.job import Attempt, Job

# A failure within this many seconds of the start may be the GPU's fault.
_AT_ONCE = 60.0
# So many jobs in a row must fail. More are needed where some have succeeded, since the jobs of
# many sweeps fail now and then by themselves.
_FAILURES, _FAILURES_AFTER_SUCCESS = 3, 10


@dataclass
class _Results:
    name: str
    # The latest jobs in a row that have failed here at once, and the exit status of them all.
    failed: set[str] = field(default_factory=set)
    exit_status: int | None = None
    has_succeeded: bool = False

    def is_suspect(self) -> bool:
        return len(self.failed) >= (_FAILURES_AFTER_SUCCESS if self.has_succeeded else _FAILURES)


class GpuResults:
    """How the jobs of one submission have fared on each GPU, by its UUID."""

    def __init__(self) -> None:
        self._gpus: dict[str, _Results] = {}

    def add(self, job: Job, attempt: Attempt) -> None:
        """For an attempt that has just ended."""
        assert attempt.outcome and attempt.ended is not None
        state, exit_status, reason, _ = attempt.outcome
        is_quick = attempt.ended - attempt.started < _AT_ONCE
        # An outcome with a reason has a known cause, which is not the GPU.
        has_failed_at_once = state == "failed" and is_quick and not reason
        if job.is_being_cancelled or not (has_failed_at_once or state == "done" or not is_quick):
            return
        for uuid in attempt.gpus:
            name = ":".join(filter(None, (attempt.host, attempt.gpu_names)))
            results = self._gpus.setdefault(uuid, _Results(name))
            results.has_succeeded |= state == "done"
            if not has_failed_at_once or exit_status != results.exit_status:
                results.failed.clear()
            results.exit_status = exit_status
            if has_failed_at_once:
                results.failed.add(job.id)
        if has_failed_at_once:
            job.failed_on = job.failed_on.union(attempt.gpus)
            # A job that fails on other GPUs too is itself at fault.
            for uuid in job.failed_on if len(job.failed_on) > len(attempt.gpus) else ():
                self._gpus[uuid].failed.discard(job.id)

    def suspects(self) -> dict[str, str]:
        """The name of each GPU that jobs take last, so that the others are tried too."""
        return {uuid: each.name for uuid, each in self._gpus.items() if each.is_suspect()}

    def set_aside(self, running: Iterable[Job]) -> dict[str, str]:
        """The name of each GPU that the sweep keeps off. None is while it runs well nowhere."""
        suspects = self.suspects()
        return suspects if suspects and self._is_well_outside(suspects, running) else {}

    def avoided_by(self, job: Job, running: Iterable[Job]) -> frozenset[str]:
        """The GPUs that a job keeps off: those set aside, and those where it has failed."""
        set_aside = frozenset(self.set_aside(running))
        avoided = job.failed_on | set_aside
        if job.failed_on and not self._is_well_outside(avoided, running):
            return set_aside
        return avoided

    def _is_well_outside(self, uuids: Iterable[str], running: Iterable[Job]) -> bool:
        busy = {uuid for job in running if job.attempt for uuid in job.attempt.gpus}
        proven = {uuid for uuid, each in self._gpus.items() if each.has_succeeded}
        return bool((busy | proven).difference(uuids))
