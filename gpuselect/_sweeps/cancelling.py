"""Cancelling submitted jobs, and requests of every other kind."""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuselect._base import proc
from gpuselect._base.errors import GpuSelectError
from gpuselect._base.messages import say
from gpuselect._base.proc import acting_as
from gpuselect._base.records import ClaimRecord, Ending, Waiter
from gpuselect._claims.changes import release, withdraw_request
from gpuselect._claims.job_processes import kept_by_spared, processes_of
from gpuselect._claims.site import Site, read_waiters
from gpuselect._pausing.steps import ready_to_end
from gpuselect._store.folder import Folder
from gpuselect._store.notes import write_ending
from gpuselect._store.scan import Contents, scan
from gpuselect._supervisor.ending import CANCEL_GRACE, end_jobs, is_only_released
from gpuselect._supervisor.job_stderr import announce, released_message, tell_process
from gpuselect._sweeps.context import enclosing_scripts
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.job import Attempt
from gpuselect._sweeps.journal import Submission, defer_cancellation
from gpuselect._sweeps.selection import Chosen, by_submission
from gpuselect._sweeps.wake import ask_hosts_again, wake

_PATIENCE = 3.0


def cancellable(contents: Contents) -> list[ClaimRecord]:
    """A job whose holder has ended may have left processes, and may have lost its supervisor."""
    over = {each.id: each for each in (*contents.former, *contents.ended) if not each.is_submitted}
    ended = (c for c in over.values() if c.process and proc.is_running(c.process) is False)
    return [*contents.claims, *contents.paused, *filter(processes_of, ended)]


def cancel(
    jobs: Sequence[Chosen],
    requests: Sequence[ClaimRecord | Waiter],
    folder: Folder | None,
    site: Site,
    reason: str | None = None,
    assume_ended: bool = False,
) -> None:
    """Waiters go first, so that none of them starts on the GPUs that the others set free."""
    failure = _record_cancellation(jobs, reason)
    # A submitted job is known by its attempt, since `retry` may give its ID to a later one.
    running = [
        (submission, job.id, job.attempt)
        for submission, job in jobs
        if job.attempt and job.state == "running" and (failure or job.is_being_cancelled)
    ]
    # The dispatcher has a job on another host ended there.
    here = [each for each in running if each[2].host is None]
    targets = {key: attempt.as_claim(key, submission.uid) for submission, key, attempt in here}
    ids = {request.id for request in requests} - {each.job.id for each in jobs}
    if folder:
        _withdraw(folder, ids, reason)
    contents = scan(folder) if folder else Contents()
    claims = cancellable(contents)
    named = [
        c for c in claims if c.id in ids or (c.id in targets and c.process == targets[c.id].process)
    ]
    targets |= {claim.id: claim for claim in named if not is_only_released(claim)}
    if folder:
        _announce(folder, named, claims, reason)
    for submission, job in jobs:
        is_without_gpus = job.id in targets and not submission.order.needs_gpus
        if is_without_gpus and job.attempt and _is_news(submission.uid, reason):
            tell_process(job.attempt.process, submission.uid, f"this job was {_in_words(reason)}")
    with ready_to_end([each for each in named if each.id in targets], claims, site):
        survivors = end_jobs(list(targets.values()), CANCEL_GRACE, claims)
    if survivors:
        pids = ", ".join(str(each.pid) for each in survivors[:10])
        raise GpuSelectError(
            f"these processes could not be ended: {pids}",
            "they may be another user's, as under sudo, or stuck in a driver or a file system, "
            "see `ps -o pid,user,stat,wchan`",
        )
    if folder:
        _end_claims(folder, named, reason)
    # The end of a job that was filling the disk may have made room.
    if failure and (failure := _record_cancellation(jobs, reason)):
        if not failure.is_deferred:
            raise GpuSelectError(
                f"the running jobs were ended, but {failure.cause}",
                f"{failure.remedy} and cancel again, or the queued jobs will still run",
            )
        _tell_of_deferral(failure)
    else:
        _wait_until(
            lambda: all(_has_ended(submission, attempt) for submission, _, attempt in running),
            _PATIENCE if here == running else _PATIENCE + CANCEL_GRACE,
        )
    for submission, group in by_submission(jobs).items():
        if assume_ended and submission.in_doubt:
            with acting_as(submission.uid):
                submission.record("gone", jobs=[job.id for job in group])
    for _, job in jobs:
        if job.attempt and job.attempt.host and (job.state == "running" or job.is_in_doubt()):
            say(
                f"{job.id} may still be running on {job.attempt.host}, until that host has ended it"
            )


def withdraw(
    jobs: Sequence[Chosen],
    requests: Sequence[ClaimRecord | Waiter],
    folder: Folder | None,
    reason: str | None = None,
) -> int:
    """Cancel only what has not started, and return how many that were. Nothing is signalled."""
    queued = [each for each in jobs if each.job.state == "queued" and not each.job.is_in_doubt()]
    if failure := _record_cancellation(queued, reason, "withdraw"):
        if not failure.is_deferred:
            raise GpuSelectError(failure.cause, f"{failure.remedy} and cancel again")
        _tell_of_deferral(failure)
    count = sum(each.job.state != "running" for each in queued)
    if folder:
        contents = scan(folder)
        commands = {each.id for each in contents.claims if each.is_command}
        ids = {
            each.id
            for each in requests
            # A paused job has started, and so has one that asks for a claim inside its own.
            if isinstance(each, Waiter)
            and not each.terms.resumes
            and commands.isdisjoint(each.outer)
        }.difference(each.job.id for each in jobs)
        _withdraw(folder, ids, reason)
        count += len(ids.difference(each.id for each in scan(folder).claims))
    return count


def _in_words(reason: str | None) -> str:
    who = proc.user_name(os.geteuid())
    if os.geteuid() == 0 and os.environ.get("SUDO_USER", who) != who:
        who += f" ({os.environ['SUDO_USER']})"
    return f"cancelled by {who}" + (f": {reason}" if reason else "")


def _is_news(owner: int | None, reason: str | None) -> bool:
    """Owners need not be told that they have cancelled their own jobs."""
    return bool(reason) or owner != os.geteuid()


def _announce(
    folder: Folder, named: Sequence[ClaimRecord], claims: Sequence[ClaimRecord], reason: str | None
) -> None:
    words = _in_words(reason)
    ranks = [c for c in claims if c.seat is not None and c.outer[0] in {each.id for each in named}]
    by_message: dict[str | None, list[ClaimRecord]] = {}
    for claim in {each.id: each for each in (*named, *ranks)}.values():
        is_released = is_only_released(claim)
        message = released_message(claim, words) if is_released else f"this job was {words}"
        untold = message if _is_news(claim.uid, reason) else None
        if is_released:
            # What runs inside it goes on.
            announce(folder, [claim], (), Ending(words, untold))
        else:
            by_message.setdefault(untold, []).append(claim)
    for each, jobs in by_message.items():
        announce(folder, jobs, claims, Ending(words, each, "cancel"))


class _Failure(NamedTuple):
    cause: str
    remedy: str
    # Whether the cancellation waits in the claims folder instead.
    is_deferred: bool


def _tell_of_deferral(failure: _Failure) -> None:
    say(
        f"{failure.cause}, so `gpuselect jobs` shows the cancellation only later; if this "
        f"machine restarts before then, {failure.remedy} and cancel again"
    )


def _record_cancellation(
    jobs: Sequence[Chosen], reason: str | None, event: str = "cancel"
) -> _Failure | None:
    """A journal that cannot be written must not keep the running jobs from being ended."""
    dispatchers, failures = set(), []
    for submission, group in by_submission(jobs).items():
        ids, by_owner = [job.id for job in group], submission.uid == os.geteuid()
        cancellation: dict[str, Any] = {"event": event, "jobs": ids, "by_owner": by_owner}
        cancellation |= {"by": proc.this_process(), "scripts": enclosing_scripts()}
        if _is_news(submission.uid, reason):
            cancellation["reason"] = _in_words(reason)
        with acting_as(submission.uid):
            try:
                submission.record(**cancellation)
            except OSError as error:
                failures.append(_defer(submission, cancellation, error))
        ask_hosts_again(submission)
        path, order = os.path.dirname(submission.path), submission.order
        dispatchers.add((submission.uid, path, order.context, bool(order.hosts)))
    for uid, path, context, has_hosts in dispatchers:
        # Only a dispatcher can end the jobs on other hosts, so it is needed even on a full disk.
        may_start = uid == os.geteuid() and (has_hosts or not failures)
        # A dispatcher that cannot be told reads the journals every few seconds anyway.
        with contextlib.suppress(OSError), acting_as(uid):
            wake(JobsFolder(path), context, may_start)
    return min(failures, key=lambda each: each.is_deferred, default=None)


def _defer(submission: Submission, cancellation: dict[str, Any], error: OSError) -> _Failure:
    cause = f"{submission.journal} cannot be written ({error.strerror})"
    remedy = "free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "mend that"
    try:
        defer_cancellation(submission, cancellation)
    except OSError:
        return _Failure(cause, remedy, is_deferred=False)
    return _Failure(cause, remedy, is_deferred=True)


def _withdraw(folder: Folder, ids: set[str], reason: str | None) -> None:
    """A waiter may get its GPUs in this very instant. Its claim then has the same ID."""
    contents = scan(folder)
    waiters = [each for each in read_waiters(folder, contents) if each.id in ids]
    for waiter in waiters:
        if _is_news(waiter.uid, reason):
            write_ending(folder, waiter, Ending(_in_words(reason)))
        withdraw_request(folder, contents, waiter)
    awake = {each.id for each in waiters if not each.is_stopped}
    _wait_until(lambda: not any(each.id in awake for each in read_waiters(folder, scan(folder))))


def _end_claims(folder: Folder, claims: Sequence[ClaimRecord], reason: str | None) -> None:
    """Release the claims that do not end with a process, and check that the others have ended."""
    named = {(claim.id, claim.started) for claim in claims}
    contents = scan(folder)
    still_there = [each for each in contents.claims if (each.id, each.started) in named]
    kept = kept_by_spared(still_there)
    for claim in still_there:
        if is_only_released(claim):
            say(f"{claim.id} was released; what was started under it goes on")
            release(folder, contents, claim, _in_words(reason))
        elif claim.is_gang or claim.id in kept:
            release(folder, contents, claim, _in_words(reason))

    def left() -> list[str]:
        return [each.id for each in scan(folder).claims if (each.id, each.started) in named]

    if not _wait_until(lambda: not left()) and (names := ", ".join(left())):
        raise GpuSelectError(
            f"{names} is held by processes that cannot be seen from here",
            "cancel it from inside its container",
        )


def _has_ended(submission: Submission, attempt: Attempt) -> bool:
    with acting_as(submission.uid):
        submission.refresh()
    return attempt.ended is not None


def _wait_until(condition: Callable[[], bool], seconds: float = _PATIENCE) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
