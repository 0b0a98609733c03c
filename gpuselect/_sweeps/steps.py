"""Jobs that wait for other jobs.

All jobs of a submission wait for the same others, which are always older. So one event in its
journal lets all of them go, or cancels them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import islice

from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.job import Dependencies, Job, id_of
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.selection import Chosen, by_submission

# By name. One that is missing or None has been deleted.
Upstream = Mapping[str, Submission | None]

_ENDINGS = {"failed": "failed", "lost": "was lost", "cancelled": "was cancelled"}
# Other dispatchers' journals are read in turn, this many in each round.
_MOST_POLLED = 200


def as_dependencies(chosen: Iterable[Chosen]) -> Dependencies:
    """A whole sweep is stored as its name, however its jobs were named."""
    ids: dict[str, dict[str, None]] = {}
    sizes: dict[str, int] = {}
    for submission, job in chosen:
        ids.setdefault(submission.name, {})[job.id] = None
        sizes[submission.name] = len(submission.jobs)
    return {name: None if len(each) == sizes[name] else list(each) for name, each in ids.items()}


def awaited_ids(step: Submission) -> list[str]:
    named = (*step.order.after.items(), *step.order.after_any.items())
    return list(dict.fromkeys(each for name, ids in named for each in ids or [id_of(name)]))


def why_blocked(step: Submission, upstream: Upstream, retried: Collection[str] = ()) -> str | None:
    """Why its jobs can never start. The `retried` jobs are about to be queued again."""
    reasons = (
        _why_blocked_by(step, name, upstream.get(name), retried) for name in step.order.after
    )
    return next(filter(None, reasons), None)


def _why_blocked_by(
    step: Submission, name: str, earlier: Submission | None, retried: Collection[str] = ()
) -> str | None:
    if name not in step.order.after:
        return None
    if earlier is None:
        reason = f"it had to wait for {id_of(name)}, whose record has been deleted"
        return None if step.was_ready else reason
    with earlier.lock:
        if failed := earlier.unsuccessful:
            for job in filter(None, map(failed.get, step.order.after[name] or failed)):
                if job.id not in retried and not _may_succeed(job):
                    return f"it had to wait for job {job.id}, which {_ENDINGS[job.state]}"
    return None


def _may_succeed(job: Job) -> bool:
    return job.state == "lost" and job.is_in_doubt()


def _must_wait_for(step: Submission, earlier: Submission | None) -> bool:
    if earlier is None:
        return False
    name, order = earlier.name, step.order
    with earlier.lock:
        for ids in (each[name] for each in (order.after, order.after_any) if name in each):
            for group in (earlier.running, earlier.queued, earlier.in_doubt):
                if group and (ids is None or not group.keys().isdisjoint(ids)):
                    return True
    return False


def with_dependents(
    submissions: Sequence[Submission], chosen: Iterable[Chosen]
) -> tuple[dict[Submission, list[Job]], dict[Submission, str]]:
    """What `retry` queues again: these jobs, and those that were cancelled because of them.

    The second result has the submissions that stay cancelled, each with the reason.
    """
    named, upstream = by_submission(chosen), {each.name: each for each in submissions}
    again: dict[Submission, list[Job]] = {}
    blocked: dict[Submission, str] = {}
    retried: set[str] = set()
    # Each step comes after those that it waits for.
    graph = {name: each.order.after.keys() & upstream.keys() for name, each in upstream.items()}
    for step in (upstream[name] for name in TopologicalSorter(graph).static_order()):
        jobs = {job.id: job for job in named.get(step, ())}
        if any(upstream.get(name) in again for name in step.order.after):
            jobs |= {job.id: job for job in step.unsuccessful.values() if job.is_blocked}
        if jobs and (reason := why_blocked(step, upstream, retried)):
            blocked[step] = reason
        elif jobs:
            again[step] = sorted(jobs.values(), key=lambda job: job.index)
            retried.update(jobs)
    return again, blocked


def hold_back_steps(
    submissions: Iterable[Submission], again: Mapping[Submission, Sequence[Job]]
) -> list[Submission]:
    """Have the steps wait once more that were free to start, since these jobs will run again.

    Call it under the folder's lock, before the jobs are queued. Returns those steps.
    """
    retried = {each.name: {job.id for job in jobs} for each, jobs in again.items()}
    steps = []
    for step in (each for each in submissions if not each.is_finished()):
        awaited = (*step.order.after.items(), *step.order.after_any.items())
        if any(name in retried and (not ids or retried[name] & {*ids}) for name, ids in awaited):
            # A step's job waits again whenever it is queued anew.
            ids, held = [*step.queued], [job.id for job in step.queued.values() if job.is_held]
            step.record_together(
                [
                    {"event": "withdraw", "jobs": ids, "by_owner": False},
                    {"event": "retry", "jobs": ids, "waits_again": True},
                    {"event": "update", "jobs": held, "words": {}, "hold": True},
                ]
            )
            steps.append(step)
    return steps


class Steps:
    """The dispatcher's part: it lets waiting jobs go, or cancels them.

    A step may wait for thousands of submissions. So all of those are looked at only when the step
    has changed, or when news of one of them may have ended its wait. `own` finds the dispatcher's
    unfinished submissions by name.
    """

    def __init__(self, folder: JobsFolder, own: Callable[[str], Submission | None]) -> None:
        self._folder = folder
        self._own = own
        # By a submission's name, the names of the steps that wait for it.
        self._dependents: dict[str, set[str]] = {}
        # By a step's name, the names of those that it still has to wait for.
        self._awaited: dict[str, set[str]] = {}
        self._versions_seen: dict[str, int] = {}
        # Those that are waited for, but are finished or have another dispatcher.
        self._others: dict[str, Submission] = {}
        # The names of the unfinished ones among those, in turn. No news of them comes by itself.
        self.polled: dict[str, None] = {}

    def forget(self) -> None:
        """Have the next `advance` look at every step that it is given."""
        self._others = {
            name: each for name, each in self._others.items() if name in self._dependents
        }
        for known in (self._dependents, self._awaited, self._versions_seen, self.polled):
            known.clear()

    def advance(self, submissions: Iterable[Submission]) -> list[Submission]:
        """Act on what has changed in these. Returns the steps that were let go or cancelled."""
        due: dict[str, None] = {}
        for each in submissions:
            if self._is_news(each):
                due |= dict.fromkeys([each.name, *self._due_after(each.name, each)])
        for name in list(islice(self.polled, _MOST_POLLED)):
            del self.polled[name]
            if not (other := self._read(name)) or self._is_news(other):
                due |= dict.fromkeys(self._due_after(name, other))
        decided = []
        while due:
            step = self._own(due.popitem()[0])
            if step and step.waiting and self._look_at(step):
                decided.append(step)
                due |= dict.fromkeys(self._due_after(step.name, step))
        return decided

    def note_retired(self, name: str) -> None:
        """The dispatcher has let go of this one, perhaps before `advance` has seen its end."""
        self._versions_seen.pop(name, None)
        self._others.pop(name, None)
        if name in self._dependents:
            self.polled[name] = None

    def _is_news(self, submission: Submission) -> bool:
        seen, version = self._versions_seen.get(submission.name), submission.version
        self._versions_seen[submission.name] = version
        return version != seen

    def _due_after(self, name: str, earlier: Submission | None) -> Iterator[str]:
        """The names of the steps whose wait may be over, now that this submission has changed."""
        for step in filter(None, map(self._own, self._dependents.get(name, ()))):
            if not _must_wait_for(step, earlier):
                self._awaited[step.name].discard(name)
            if not self._awaited[step.name] or _why_blocked_by(step, name, earlier):
                yield step.name

    def _look_at(self, step: Submission) -> bool:
        """Returns whether it waits no longer."""
        upstream = {name: self._own(name) or self._read(name) for name in step.order.upstream()}
        awaited = {name for name, each in upstream.items() if _must_wait_for(step, each)}
        self._awaited[step.name] = awaited
        if not awaited or why_blocked(step, upstream):
            self._decide(step, upstream)
        for name in upstream:
            dependents = self._dependents.setdefault(name, set())
            (dependents.add if step.waiting else dependents.discard)(step.name)
            if not dependents:
                del self._dependents[name]
                self._others.pop(name, None)
                self.polled.pop(name, None)
        return not step.waiting

    def _read(self, name: str) -> Submission | None:
        """None if it has been deleted."""
        if (other := self._others.pop(name, None) or self._folder.open(name)) is None:
            return None
        try:
            other.refresh()
        except FileNotFoundError:
            return None
        self._others[name] = other
        if not other.is_finished():
            self.polled[name] = None
        return other

    def _decide(self, step: Submission, upstream: Upstream) -> None:
        # `retry` holds this lock while it queues jobs again together with their dependents.
        with self._folder.lock():
            for earlier in filter(None, upstream.values()):
                earlier.refresh()
            # A job that ends between these two questions must not pass for a success.
            must_wait = any(_must_wait_for(step, each) for each in upstream.values())
            if reason := why_blocked(step, upstream):
                held = [job.id for job in step.waiting.values() if job.is_held]
                step.record("blocked", reason=reason)
                if held:
                    # A job's end clears its hold, but `retry` of the other job brings these back.
                    step.record("update", jobs=held, words={}, hold=True)
            elif not must_wait:
                step.record("ready")
