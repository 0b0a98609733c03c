"""Jobs that wait for other jobs.

All jobs of a submission wait for the same others, which are always older. So one event in its
journal lets all of them go, or cancels them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from graphlib import TopologicalSorter

from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.job import Dependencies, Job, id_of
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.selection import Chosen, by_submission

# By name. One that is missing or None has been deleted.
Upstream = Mapping[str, Submission | None]

_ENDINGS = {"failed": "failed", "lost": "was lost", "cancelled": "was cancelled"}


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
    for name, ids in step.order.after.items():
        if earlier := upstream.get(name):
            with earlier.lock:
                failed = earlier.unsuccessful
                found = (
                    each
                    for each in ids or failed
                    if each in failed and each not in retried and not _may_succeed(failed[each])
                )
                if job_id := next(found, None) if failed else None:
                    return (
                        f"it had to wait for job {job_id}, which {_ENDINGS[failed[job_id].state]}"
                    )
        elif not step.was_ready:
            return f"it had to wait for {id_of(name)}, whose record has been deleted"
    return None


def _may_succeed(job: Job) -> bool:
    return job.state == "lost" and job.is_in_doubt()


def _must_wait(step: Submission, upstream: Upstream) -> bool:
    for name, ids in (*step.order.after.items(), *step.order.after_any.items()):
        if earlier := upstream.get(name):
            with earlier.lock:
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

    A step is looked at only when it has changed, or a submission that it waits for has. `own`
    finds the dispatcher's unfinished submissions by name.
    """

    def __init__(self, folder: JobsFolder, own: Callable[[str], Submission | None]) -> None:
        self._folder = folder
        self._own = own
        # By a submission's name, the names of the steps that wait for it.
        self._dependents: dict[str, set[str]] = {}
        self._versions_seen: dict[str, int] = {}
        # Those that are waited for, but are finished or have another dispatcher.
        self._others: dict[str, Submission] = {}
        # The names of the unfinished ones among those. This dispatcher gets no news of them.
        self.polled: set[str] = set()

    def forget(self) -> None:
        """Have the next `advance` look at every step that it is given."""
        self._others = {
            name: each for name, each in self._others.items() if name in self._dependents
        }
        for known in (self._dependents, self._versions_seen, self.polled):
            known.clear()

    def advance(self, submissions: Iterable[Submission]) -> list[Submission]:
        """Act on what has changed in these. Returns the steps that were let go or cancelled."""
        due: dict[str, None] = {}
        for each in submissions:
            if self._is_news(each):
                due |= dict.fromkeys([each.name, *self._dependents.get(each.name, ())])
        for name in list(self.polled):
            if not (other := self._read(name)) or self._is_news(other):
                due |= dict.fromkeys(self._dependents.get(name, ()))
        decided = []
        while due:
            step = self._own(due.popitem()[0])
            if step and step.waiting and self._look_at(step):
                decided.append(step)
                due |= dict.fromkeys(self._dependents.get(step.name, ()))
        return decided

    def note_retired(self, name: str) -> None:
        """The dispatcher has let go of this one, perhaps before `advance` has seen its end."""
        self._versions_seen.pop(name, None)
        self._others.pop(name, None)
        if name in self._dependents:
            self.polled.add(name)

    def _is_news(self, submission: Submission) -> bool:
        seen, version = self._versions_seen.get(submission.name), submission.version
        self._versions_seen[submission.name] = version
        return version != seen

    def _look_at(self, step: Submission) -> bool:
        """Returns whether it waits no longer."""
        upstream = {name: self._own(name) or self._read(name) for name in step.order.upstream()}
        if why_blocked(step, upstream) or not _must_wait(step, upstream):
            self._decide(step, upstream)
        for name in upstream:
            dependents = self._dependents.setdefault(name, set())
            (dependents.add if step.waiting else dependents.discard)(step.name)
            if not dependents:
                del self._dependents[name]
                self._others.pop(name, None)
                self.polled.discard(name)
        return not step.waiting

    def _read(self, name: str) -> Submission | None:
        """None if it has been deleted."""
        self.polled.discard(name)
        if (other := self._others.pop(name, None) or self._folder.open(name)) is None:
            return None
        try:
            other.refresh()
        except FileNotFoundError:
            return None
        self._others[name] = other
        if not other.is_finished():
            self.polled.add(name)
        return other

    def _decide(self, step: Submission, upstream: Upstream) -> None:
        # `retry` holds this lock while it queues jobs again together with their dependents.
        with self._folder.lock():
            for earlier in filter(None, map(upstream.get, step.order.upstream())):
                earlier.refresh()
            # A job that ends between these two questions must not pass for a success.
            must_wait = _must_wait(step, upstream)
            if reason := why_blocked(step, upstream):
                held = [job.id for job in step.waiting.values() if job.is_held]
                step.record("blocked", reason=reason)
                if held:
                    # A job's end clears its hold, but `retry` of the other job brings these back.
                    step.record("update", jobs=held, words={}, hold=True)
            elif not must_wait:
                step.record("ready")
