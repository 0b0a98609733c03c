"""Choosing among a user's submitted jobs by ID or label."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuselect._sweeps.job import Job
from gpuselect._sweeps.submission import Submission


class Chosen(NamedTuple):
    submission: Submission
    job: Job

    def log(self) -> str:
        return self.submission.log(self.job)


def all_jobs(submissions: Iterable[Submission], label: str | None = None) -> list[Chosen]:
    return [
        Chosen(submission, job)
        for submission in submissions
        if label is None or submission.label == label
        for job in submission.jobs.values()
    ]


def matching(submissions: Sequence[Submission], typed: str) -> dict[str, list[Chosen]]:
    """For each ID with this prefix, the jobs that it stands for. A sweep's ID means them all."""
    if not (prefix := typed.strip().lower()):
        return {}
    found = {each.id: all_jobs([each]) for each in submissions if each.id.startswith(prefix)}
    for submission in submissions:
        ids = submission.jobs.keys()
        # A whole ID is looked up, since a command line may give thousands of them.
        for job_id in ids & {prefix} if len(prefix) == len(submission.id) else ids:
            if job_id.startswith(prefix):
                found[job_id] = [Chosen(submission, submission.jobs[job_id])]
    return found


def by_submission(chosen: Iterable[Chosen]) -> dict[Submission, list[Job]]:
    groups: dict[Submission, list[Job]] = {}
    for submission, job in chosen:
        groups.setdefault(submission, []).append(job)
    return groups
