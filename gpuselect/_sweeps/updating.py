"""Changing submitted jobs, in their journals and their claims, and queueing ended ones again."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gpuselect._base.config import MACHINE_VARIABLE, load_settings
from gpuselect._base.errors import UsageError
from gpuselect._base.interrupts import uninterrupted
from gpuselect._base.messages import plural, say
from gpuselect._base.records import ClaimRecord, Command
from gpuselect._base.settings import Settings
from gpuselect._claims.changes import change_running
from gpuselect._claims.claimant import Claimant
from gpuselect._claims.site import Site, matching_id
from gpuselect._scheduling.request import Request
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.job import AUTO, Attempt, Job, Order
from gpuselect._sweeps.journal import Submission
from gpuselect._sweeps.selection import Chosen, JobIndex, by_submission, refuse_archived
from gpuselect._sweeps.steps import hold_back_steps, with_dependents
from gpuselect._sweeps.submitting import (
    Spell,
    is_auto,
    nobody,
    read_request,
    refuse_gpu_words,
    refuse_impossible,
    refuse_words_of_one_host,
)
from gpuselect._sweeps.wake import wake


def update(
    folder: JobsFolder,
    chosen: Sequence[Chosen],
    words: Mapping[str, Any],
    hold: bool | None,
    most_at_once: int | None,
    spell: Spell,
) -> None:
    """If any part of the change fails, no job is changed."""
    request = read_request(None, words, Settings(), spell)
    _refuse_impossible(chosen, words, spell)
    priority = request.priority if "priority" in words else None
    _change_claims(chosen, request, priority, is_trial=True)
    stored = {**words, **({"memory": AUTO} if is_auto(words.get("memory")) else {})}
    groups = by_submission(chosen)
    contexts = {submission.order.context for submission in groups}
    try:
        with uninterrupted(), folder.lock(), contextlib.ExitStack() as undo:
            for submission, jobs in groups.items():
                if not submission.is_finished():
                    # Release 0.2 stored a submission as finished if all its jobs were held.
                    folder.mark_unfinished(submission.order.context, submission.name)
                _record(submission, jobs, stored, hold, most_at_once, undo)
            # This comes last, since a job may have started with its old words until now.
            _change_claims(chosen, request, priority)
            undo.pop_all()
    finally:
        for context in contexts:
            # A dispatcher that cannot be told reads the journals every few seconds anyway.
            with contextlib.suppress(OSError):
                wake(folder, context)
    _tell_what_stays(chosen, words, hold)


def _record(
    submission: Submission,
    jobs: Sequence[Job],
    words: Mapping[str, Any],
    hold: bool | None,
    most_at_once: int | None,
    undo: contextlib.ExitStack,
) -> None:
    """Write the change, and give `undo` the events that take it back."""

    def take_back(event: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            submission.record(event, **fields)

    if words or hold is not None:
        alike: dict[tuple[int, bool], list[Job]] = {}
        for job in jobs:
            alike.setdefault((id(job.words), job.is_held), []).append(job)
        for group in alike.values():
            before = {key: group[0].words.get(key) for key in words}
            ids, was_held = [job.id for job in group], None if hold is None else group[0].is_held
            undo.callback(take_back, "update", jobs=ids, words=before, hold=was_held)
        submission.record("update", jobs=[job.id for job in jobs], words=words, hold=hold)
    if most_at_once:
        undo.callback(take_back, "limit", most_at_once=submission.most_at_once)
        submission.record("limit", most_at_once=most_at_once)
    submission.sync()


def _has_claim_here(attempt: Attempt) -> bool:
    return bool(attempt.claims_folder) and not attempt.host


def _settings_of(order: Order) -> Settings:
    return load_settings(order.environment.get(MACHINE_VARIABLE))


def _refuse_impossible(chosen: Sequence[Chosen], words: Mapping[str, Any], spell: Spell) -> None:
    if not words.keys() & {"time", "memory"}:
        return
    # Jobs mostly share their words, and each check reads the driver.
    for submission, job in {id(each.job.words): each for each in chosen}.values():
        order = submission.order
        if not order.needs_gpus:
            refuse_gpu_words(words, spell)
        elif order.hosts:
            refuse_words_of_one_host(words, spell)
        else:
            settings = _settings_of(order)
            request = read_request(order.gpus, job.words | dict(words), settings, spell)
            claimant = Claimant(Command, nobody(), order.environment, may_requeue=order.requeue)
            refuse_impossible(request, claimant, settings)


def _change_claims(
    chosen: Sequence[Chosen], request: Request, priority: int | None, is_trial: bool = False
) -> None:
    if request.time is None and priority is None:
        return
    # By claims folder and back end, the first job's order and the claims of all the jobs.
    groups: dict[tuple[str, str | None], tuple[Order, list[ClaimRecord]]] = {}
    for submission, job in chosen:
        if job.state == "running" and job.attempt and _has_claim_here(job.attempt):
            key = job.attempt.claims_folder, submission.order.backend
            _, claims = groups.setdefault(key, (submission.order, []))
            claims.append(job.attempt.as_claim(job.id, os.geteuid()))
    for (path, backend_name), (order, claims) in groups.items():
        site = Site.of(_settings_of(order), backend_name)
        change_running(path, site, claims, request.time, priority, is_trial)


def _tell_what_stays(chosen: Sequence[Chosen], words: Mapping[str, Any], hold: bool | None) -> None:
    running = [job.attempt for _, job in chosen if job.state == "running" and job.attempt]
    on_gpus = [each for each in running if each.gpus and _has_claim_here(each)]
    if "memory" in words and (count := len(on_gpus)):
        say(f"for {plural(count, 'running job')}, the new budget applies from the next attempt")
    if words and (count := sum(bool(each.host) for each in running)):
        say(f"for {plural(count, 'job')} on other hosts, the change applies from the next attempt")
    if hold and (count := len(running)):
        say(f"for {plural(count, 'running job')}, the hold applies only to a further attempt")


# Queueing ended jobs again.


def may_retry(job: Job) -> bool:
    return job.has_ended() or job.is_in_doubt()


def submissions_for_retry(folder: JobsFolder, ids: Sequence[str]) -> list[Submission]:
    """The recent ones, and the old ones that those depend on or that may have these IDs."""
    submissions = folder.submissions()
    known = JobIndex(submissions).ids
    if any(matching_id(each, known) is None for each in ids):
        return folder.submissions(with_old=True)
    earlier = {name for each in submissions for name in each.order.upstream()}
    earlier.difference_update(each.name for each in submissions)
    return [*filter(None, map(folder.open, earlier)), *submissions]


def retry(
    folder: JobsFolder,
    submissions: Sequence[Submission],
    chosen: Sequence[Chosen],
    assume_ended: bool = False,
) -> tuple[dict[Submission, list[Job]], dict[Submission, str]]:
    """`chosen` are jobs of these `submissions`. The results are those of `with_dependents`."""
    for job in (each.job for each in chosen if not may_retry(each.job)):
        raise UsageError(f"job {job.id} is still {job.state}", "wait for it, or cancel it first")
    refuse_archived(chosen)
    # No dispatcher cancels or releases a dependent job while this lock is held.
    with folder.lock():
        for submission in submissions:
            submission.refresh()
        again, blocked = with_dependents(submissions, chosen)
        steps = hold_back_steps(submissions, again)
        for submission, jobs in again.items():
            folder.mark_unfinished(submission.order.context, submission.name)
            for event in ["retry"] + ["gone"] * assume_ended:
                submission.record(event, jobs=[job.id for job in jobs])
    for context in {submission.order.context for submission in (*again, *steps)}:
        wake(folder, context)
    return again, blocked
