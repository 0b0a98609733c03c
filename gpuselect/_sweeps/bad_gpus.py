"""Keeping a sweep off a GPU, or off a whole host, on which its jobs fail at once.

Such a place is always the first to be free, so it would take the whole list and every retry.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from gpuselect._sweeps.job import Attempt, Job

# A failure within this many seconds of the start may be the fault of the place.
_AT_ONCE = 60.0
# So many jobs in a row must fail. More are needed where some have succeeded, since the jobs of
# many sweeps fail now and then by themselves.
_FAILURES, _FAILURES_AFTER_SUCCESS = 3, 10


def gpus_of(attempt: Attempt) -> dict[str, str]:
    return dict.fromkeys(attempt.gpus, ":".join(filter(None, (attempt.host, attempt.gpu_names))))


def host_of(attempt: Attempt) -> dict[str, str]:
    return {attempt.host: attempt.host} if attempt.host else {}


@dataclass
class _OfPlace:
    name: str
    # The latest jobs in a row that have failed here at once, each with the GPUs that it had.
    failed: dict[str, frozenset[str]] = field(default_factory=dict)
    # The exit status of them all.
    exit_status: int | None = None
    has_succeeded: bool = False

    def is_suspect(self) -> bool:
        return len(self.failed) >= (_FAILURES_AFTER_SUCCESS if self.has_succeeded else _FAILURES)


class Results:
    """How the jobs of one submission have fared in each place.

    `places_of` gives the places of an attempt, each with its name for messages.
    """

    def __init__(self, places_of: Callable[[Attempt], dict[str, str]]) -> None:
        self._places_of = places_of
        self._places: dict[str, _OfPlace] = {}
        # By job ID, where the job has failed at once.
        self._failed_on: dict[str, frozenset[str]] = {}

    def add(self, job: Job, attempt: Attempt) -> None:
        """For an attempt that has just ended."""
        assert attempt.outcome and attempt.ended is not None
        state, exit_status, reason, _ = attempt.outcome
        is_quick = attempt.ended - attempt.started < _AT_ONCE
        # An outcome with a reason has a known cause, which is not the place.
        has_failed_at_once = state == "failed" and is_quick and not reason
        if job.is_being_cancelled or not (has_failed_at_once or state == "done" or not is_quick):
            return
        places = self._places_of(attempt)
        for key, name in places.items():
            results = self._places.setdefault(key, _OfPlace(name))
            results.has_succeeded |= state == "done"
            if not has_failed_at_once or exit_status != results.exit_status:
                results.failed.clear()
            results.exit_status = exit_status
            if has_failed_at_once:
                results.failed[job.id] = frozenset(attempt.gpus)
        if has_failed_at_once and places:
            failed_on = self._failed_on[job.id] = self._where_failed(job).union(places)
            # A job that fails in other places too is itself at fault.
            for key in failed_on if len(failed_on) > len(places) else ():
                self._places[key].failed.pop(job.id, None)

    def last_choice(self, job: Job) -> frozenset[str]:
        """The places that a job takes last, so that the others are tried too."""
        suspects = (key for key, each in self._places.items() if each.is_suspect())
        return self._where_failed(job).union(suspects)

    def set_aside(self, running: Collection[Job]) -> dict[str, str]:
        """The name of each place that the sweep keeps off. None is while it runs well nowhere."""
        suspects = {
            key: each.name
            for key, each in self._places.items()
            if each.is_suspect() and not self._has_one_bad_gpu(key, running)
        }
        return suspects if suspects and self._is_well_outside(suspects, running) else {}

    def avoided_by(self, job: Job, running: Collection[Job]) -> frozenset[str]:
        """The places that a job keeps off: those set aside, and those where it has failed."""
        set_aside = frozenset(self.set_aside(running))
        avoided = self._where_failed(job) | set_aside
        if avoided != set_aside and not self._is_well_outside(avoided, running):
            return set_aside
        return avoided

    def _where_failed(self, job: Job) -> frozenset[str]:
        return self._failed_on.get(job.id, frozenset())

    def _has_one_bad_gpu(self, key: str, running: Iterable[Job]) -> bool:
        """A host is not at fault if all failures were on one GPU, while jobs run on its others."""
        common = frozenset.intersection(*self._places[key].failed.values())
        attempts = (job.attempt for job in running if job.attempt)
        here = (each for each in attempts if key in self._places_of(each))
        return bool(common) and any(common.isdisjoint(each.gpus) for each in here)

    def _is_well_outside(self, keys: Iterable[str], running: Iterable[Job]) -> bool:
        busy = {key for job in running if job.attempt for key in self._places_of(job.attempt)}
        proven = {key for key, each in self._places.items() if each.has_succeeded}
        return bool((busy | proven).difference(keys))
