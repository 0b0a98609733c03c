"""Choosing among a user's submitted jobs by ID or label."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpuselect._claims.lookup import matching_id
from gpuselect._errors import UsageError
from gpuselect._sweeps.folder import RECENT_DAYS, JobsFolder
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


def with_label(submissions: Iterable[Submission], label: str) -> list[Chosen]:
    if chosen := all_jobs(submissions, label):
        return chosen
    raise UsageError(f"you have no job labelled {label!r}", "see `gpuselect jobs`")


def labelled(folder: JobsFolder, label: str) -> list[Chosen]:
    """The recent jobs with this label or, if there are none, the old ones."""
    recent = all_jobs(folder.submissions(), label)
    return recent or with_label(folder.submissions(with_old=True), label)


def refuse_archived(chosen: Iterable[Chosen]) -> None:
    for submission, job in chosen:
        if submission.order.is_archived:
            raise UsageError(
                f"job {job.id} ended more than {RECENT_DAYS} days ago, and its environment is no "
                "longer kept",
                "submit it again",
            )


def no_such_job(typed: str) -> str:
    return f"you have no submitted job {typed!r}; see `gpuselect jobs --all`"


class Index:
    """Finds jobs by the IDs that users type. A sweep's ID stands for all its jobs."""

    def __init__(self, submissions: Iterable[Submission]) -> None:
        self.ids = {each: one for one in submissions for each in (one.id, *one.jobs)}

    def jobs_with(self, whole_id: str | None) -> list[Chosen]:
        if whole_id is None or (submission := self.ids.get(whole_id)) is None:
            return []
        job = submission.jobs.get(whole_id)
        return [Chosen(submission, job)] if job else all_jobs([submission])

    def find(self, typed: str, why_not: Callable[[str], str] = no_such_job) -> list[Chosen]:
        if found := self.jobs_with(matching_id(typed, self.ids)):
            return found
        raise UsageError(why_not(typed))


def split_ids(texts: Iterable[str]) -> list[str]:
    """IDs are separated by commas or white space, as `submit` prints them."""
    ids = []
    for text in texts:
        if not (words := text.replace(",", " ").split()):
            raise UsageError(
                f"{text!r} holds no ID",
                "if it is the output of `gpuselect submit`, that has failed",
            )
        ids += words
    return list(dict.fromkeys(ids))


def find_jobs(
    folder: JobsFolder, texts: Iterable[str], why_not: Callable[[str], str] = no_such_job
) -> list[Chosen]:
    """The jobs that these IDs or prefixes stand for, each once."""
    typed = split_ids(texts)
    index = Index(folder.submissions_for(typed))
    return list({each.job.id: each for one in typed for each in index.find(one, why_not)}.values())


def by_submission(chosen: Iterable[Chosen]) -> dict[Submission, list[Job]]:
    groups: dict[Submission, list[Job]] = {}
    for submission, job in chosen:
        groups.setdefault(submission, []).append(job)
    return groups
