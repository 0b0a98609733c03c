"""Choosing among a user's submitted jobs by ID or label."""

from collections.abc import Collection, Iterable, Sequence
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


def submitted_ids(submissions: Sequence[Submission]) -> list[Collection[str]]:
    """The IDs of the sweeps and of their jobs, in groups as `matching_id` takes them."""
    return [{each.id for each in submissions}, *(each.jobs for each in submissions)]


def jobs_with_id(submissions: Sequence[Submission], whole_id: str | None) -> list[Chosen]:
    """A sweep's ID stands for all its jobs."""
    for submission in submissions:
        if whole_id in submission.jobs:
            return [Chosen(submission, submission.jobs[whole_id])]
        if whole_id == submission.id:
            return all_jobs([submission])
    return []


def by_submission(chosen: Iterable[Chosen]) -> dict[Submission, list[Job]]:
    groups: dict[Submission, list[Job]] = {}
    for submission, job in chosen:
        groups.setdefault(submission, []).append(job)
    return groups
