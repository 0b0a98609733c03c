"""Cancelling submitted jobs, and requests of every other kind."""

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuselect import _processes
from gpuselect._claims.job_processes import is_kept_by_spared
from gpuselect._claims.planning import read_waiters
from gpuselect._claims.release import release, withdraw_request
from gpuselect._devices.backend import Backend
from gpuselect._errors import GpuSelectError
from gpuselect._messages import say
from gpuselect._records import ClaimRecord, Command, Gang, Reservation, Shell, Waiter
from gpuselect._settings import Settings
from gpuselect._store.folder import Folder
from gpuselect._store.scan import Contents, scan
from gpuselect._supervisor.ending import CANCEL_GRACE, as_job, end_jobs
from gpuselect._supervisor.paused import ready_to_end
from gpuselect._sweeps.deferred import defer_cancellation
from gpuselect._sweeps.folder import JobsFolder
from gpuselect._sweeps.job import Attempt
from gpuselect._sweeps.other_users import acting_as
from gpuselect._sweeps.selection import Chosen, by_submission
from gpuselect._sweeps.submission import Submission
from gpuselect._sweeps.wake import wake

_PATIENCE = 3.0


def cancel(
    jobs: Sequence[Chosen],
    requests: Sequence[ClaimRecord | Waiter],
    folder: Folder | None,
    backend: Backend,
    settings: Settings,
) -> None:
    """Waiters go first, so that none of them starts on the GPUs that the others set free."""
    failure = _record_cancellation(jobs)
    # A submitted job is known by its attempt, since `retry` may give its ID to a later one.
    running = [
        (submission, job.id, job.attempt)
        for submission, job in jobs
        if job.attempt and job.state == "running" and (failure or job.is_being_cancelled)
    ]
    targets = {key: attempt.as_claim(key, submission.uid) for submission, key, attempt in running}
    ids = {request.id for request in requests} - {each.job.id for each in jobs}
    if folder:
        _withdraw(folder, ids)
    contents = scan(folder) if folder else Contents()
    claims = [*contents.claims, *contents.paused]
    named = [
        c for c in claims if c.id in ids or (c.id in targets and c.process == targets[c.id].process)
    ]
    targets |= {claim.id: claim for claim in named if not _is_only_released(claim)}
    with ready_to_end([each for each in named if each.id in targets], claims, backend, settings):
        survivors = end_jobs(list(targets.values()), CANCEL_GRACE, claims)
    if survivors:
        pids = ", ".join(str(each.pid) for each in survivors[:10])
        raise GpuSelectError(
            f"these processes could not be ended: {pids}; they may be another user's, as under "
            "sudo, or stuck in a driver or a file system, see `ps -o pid,user,stat,wchan`"
        )
    if folder:
        _end_claims(folder, named)
    # The end of a job that was filling the disk may have made room.
    if failure and (failure := _record_cancellation(jobs)):
        if not failure.is_deferred:
            raise GpuSelectError(
                f"the running jobs were ended, but {failure.cause}; {failure.remedy} and cancel "
                "again, or the queued jobs will still run"
            )
        _tell_of_deferral(failure)
    else:
        _wait_until(
            lambda: all(_has_ended(submission, attempt) for submission, _, attempt in running)
        )


def withdraw(
    jobs: Sequence[Chosen], requests: Sequence[ClaimRecord | Waiter], folder: Folder | None
) -> int:
    """Cancel only what has not started, and return how many that were. Nothing is signalled."""
    queued = [each for each in jobs if each.job.state == "queued"]
    if failure := _record_cancellation(queued, "withdraw"):
        if not failure.is_deferred:
            raise GpuSelectError(f"{failure.cause}; {failure.remedy} and cancel again")
        _tell_of_deferral(failure)
    count = sum(each.job.state != "running" for each in queued)
    if folder:
        contents = scan(folder)
        commands = {each.id for each in contents.claims if isinstance(each.holder, Command)}
        ids = {
            each.id
            for each in requests
            # A paused job has started, and so has one that asks for a claim inside its own.
            if isinstance(each, Waiter)
            and not each.terms.resumes
            and commands.isdisjoint(each.outer)
        }.difference(each.job.id for each in jobs)
        for waiter in read_waiters(folder, contents):
            if waiter.id in ids and waiter.is_fifo_only:
                say(f"{waiter.id} is of release 0.1, so only a plain `cancel` can withdraw it")
                ids.remove(waiter.id)
        _withdraw(folder, ids)
        count += len(ids.difference(each.id for each in scan(folder).claims))
    return count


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


def _record_cancellation(jobs: Sequence[Chosen], event: str = "cancel") -> _Failure | None:
    """A journal that cannot be written must not keep the running jobs from being ended."""
    dispatchers, failures = set(), []
    for submission, group in by_submission(jobs).items():
        ids, by_owner = [job.id for job in group], submission.uid == os.geteuid()
        cancellation: dict[str, Any] = {"event": event, "jobs": ids, "by_owner": by_owner}
        with acting_as(submission.uid):
            try:
                submission.record(**cancellation)
            except OSError as error:
                failures.append(_defer(submission, cancellation, error))
        path = os.path.dirname(submission.path)
        dispatchers.add((submission.uid, path, submission.order.context))
    for uid, path, context in dispatchers:
        may_start = uid == os.geteuid() and not failures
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


def _withdraw(folder: Folder, ids: set[str]) -> None:
    """A waiter may get its GPUs in this very instant. Its claim then has the same ID."""
    contents = scan(folder)
    waiters = [each for each in read_waiters(folder, contents) if each.id in ids]
    for waiter in waiters:
        if waiter.is_fifo_only and waiter.process:
            # A waiter of release 0.1 does not listen for a withdrawal.
            end_jobs([as_job(waiter.process)._replace(uid=waiter.uid)], 1)
        else:
            withdraw_request(folder, contents, waiter)
    awake = {each.id for each in waiters if not each.is_stopped}
    _wait_until(lambda: not any(each.id in awake for each in read_waiters(folder, scan(folder))))


def _end_claims(folder: Folder, claims: Sequence[ClaimRecord]) -> None:
    """Release the claims that do not end with a process, and check that the others have ended."""
    named = {(claim.id, claim.started) for claim in claims}
    contents = scan(folder)
    for claim in (each for each in contents.claims if (each.id, each.started) in named):
        if _is_only_released(claim):
            say(f"{claim.id} was released; what was started under it goes on")
            release(folder, contents, claim)
        elif isinstance(claim.holder, Gang) or is_kept_by_spared(claim):
            release(folder, contents, claim)

    def left() -> list[str]:
        return [each.id for each in scan(folder).claims if (each.id, each.started) in named]

    if not _wait_until(lambda: not left()) and (names := ", ".join(left())):
        raise GpuSelectError(
            f"{names} is held by processes that cannot be seen from here; "
            "cancel it from inside its container"
        )


def _is_only_released(claim: ClaimRecord) -> bool:
    """A shell that somebody types in is not a job, and neither is all that they started there."""
    if isinstance(claim.holder, Shell):
        shell = claim.holder.process
        return shell in _processes.lineage(os.getpid()) or _is_interactive(shell.pid)
    return isinstance(claim.holder, Reservation)


def _is_interactive(pid: int) -> bool:
    """A shell with job control ignores Ctrl-Z itself."""
    return _processes.has_signal(pid, signal.SIGTSTP, "SigIgn")


def _has_ended(submission: Submission, attempt: Attempt) -> bool:
    with acting_as(submission.uid):
        submission.refresh()
    return attempt.ended is not None


def _wait_until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
